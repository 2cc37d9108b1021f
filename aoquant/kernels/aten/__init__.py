"""Kernels that call aten's own GPU matmuls, and the operand handling that they share with the CPU kernel."""
