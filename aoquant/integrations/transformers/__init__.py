"""The methods of transformers' models that are wrapped for quantized weights.

`torchao.quantize_` and unpickling see single layers and never the model, so each method is wrapped on its class.
"""

from __future__ import annotations

from aoquant.integrations.transformers.generate import wrap_generate
from aoquant.integrations.transformers.save_pretrained import wrap_save_pretrained


def install() -> None:
    """Wrap the methods. Calling it again changes nothing."""
    wrap_save_pretrained()
    wrap_generate()
