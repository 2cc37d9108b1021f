"""Quantized weights apart from any kernel or format: schemes, element types, `Weight` and round-to-nearest."""
