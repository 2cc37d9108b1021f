"""Sampling the next tokens from logits."""
