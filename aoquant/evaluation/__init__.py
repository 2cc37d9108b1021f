"""Measuring a quantized model's quality, size and speed against the float model's."""
