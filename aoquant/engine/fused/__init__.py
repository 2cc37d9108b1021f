"""The fused step: a Llama-like model's weights, run by our own launches in place of its forward pass."""
