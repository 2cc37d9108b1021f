"""One string makes a loaded PyTorch model smaller and faster."""
