"""Files, names and models of the Hugging Face world. No other package imports transformers."""

from __future__ import annotations

import sys


def extend_save_pretrained() -> None:
    """Let `save_pretrained` write quantized models, if transformers' models are in use at all.

    `torchao.quantize_` and unpickling see single layers and never the model, so the method is wrapped on its class.
    It is unchanged for any model that holds nothing of ours.
    """
    if "transformers.modeling_utils" in sys.modules:
        from aoquant.checkpoint.save.saver import wrap_save_pretrained

        wrap_save_pretrained()
