"""Quantized weights apart from any kernel or file format: schemes, budgets, `Weight` and plain rounding."""
