"""Generating tokens: the steps, the sampler, and the `Decoder` that drives them."""
