"""Loading, saving and converting transformers checkpoints. Saving does not import loading."""
