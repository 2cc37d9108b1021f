"""From a checkpoint's files to a transformers model with quantized weights."""
