"""A model on the meta device, from its config alone."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers

from aoquant import formats
from aoquant.hub import limits, model_classes, repo, thread_safety
from aoquant.hub.model_config import read_config
from aoquant.models import shapes


def empty_model(
    name: str, dtype: torch.dtype | None = None, *, revision: str | None = None, trust_remote_code: bool = False
) -> tuple[Any, bool]:
    """The float model that `load` would build, and whether its checkpoint is quantized. No weights are fetched.

    `name` is a folder, a hub name, or the name of a built-in shape.
    """
    if name in shapes.SHAPES and not os.path.isdir(name):
        config = transformers.AutoConfig.for_model(**shapes.SHAPES[name])
        return from_config(config, transformers.AutoModelForCausalLM, dtype), False
    folder = repo.locate(name, code=trust_remote_code, revision=revision)
    repo.require_config(name, folder)
    config, _ = read_config(folder, trust_remote_code, {})
    with thread_safety.BUILDING, limits.naming_fields(folder / "config.json", limits.read_json(folder / "config.json")):
        model_class = model_classes.model_class(config, folder, trust_remote_code)
        model = from_config(config, model_class, dtype, trust_remote_code)
    return model, formats.detect(folder) is not None


def from_config(config: Any, model_class: Any, dtype: torch.dtype | None = None, trusted: bool = False) -> Any:
    """The dtype defaults to the config's, and then to bfloat16."""
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.bfloat16
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config, dtype=dtype, trust_remote_code=trusted).eval()
        return model_class(config).to(dtype).eval()
