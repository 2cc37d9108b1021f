"""Quantized matmuls: the packed layout, the GEMV and the GEMM, and the plan that chooses between them."""
