"""Loading a checkpoint onto aoquant's kernels."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from aoquant.apply import apply_quant


def load(
    name: str,
    *,
    torchao_config: Any = None,
    quantization: str | None = None,
    kernel: str | None = None,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> PreTrainedModel:
    """Load a float model, and quantize it."""
    options = {key: value for key, value in options.items() if value is not None}
    return apply_quant(model_class.from_pretrained(name, **options), torchao_config, kernel=kernel)
