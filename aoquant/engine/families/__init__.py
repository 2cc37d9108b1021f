"""Adapters from transformers' modules to a `ModelSpec`, one module for each kind of decoder layer."""
