"""What is in a model: its weights and their uses, its family, its quantization state, and where it came from."""
