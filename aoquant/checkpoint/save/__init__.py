"""From a transformers model to a checkpoint that other engines load."""
