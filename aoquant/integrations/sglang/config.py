"""SGLang's `QuantizationConfig` for aoquant. It imports the kernels only once a model is built with it."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.version import __version__

from aoquant.integrations.engines import SGLANG, Config


class AoQuantSglangConfig(Config, QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        SGLANG.check_version(__version__)

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        """No, since a checkpoint may give the shared expert another scheme than the rest."""
        return False

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with SGLANG.hooks():
            from aoquant.integrations.sglang import methods

            return methods.choose(layer, prefix)
