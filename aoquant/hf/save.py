"""Saving a model as a checkpoint that other engines load."""


def wrap_save_pretrained() -> None:
    """Send `save_pretrained` of a quantized model to `save`."""
