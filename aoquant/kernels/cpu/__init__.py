"""The CPU kernel, on aten's packed matmuls."""
