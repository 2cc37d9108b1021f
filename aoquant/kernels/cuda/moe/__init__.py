"""Mixture of experts: top-k routing, sorting tokens by expert, and the grouped matmuls."""
