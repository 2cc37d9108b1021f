"""vLLM's `QuantizationConfig` for aoquant. It imports the kernels only once a model is built with it."""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from aoquant.integrations.engines import VLLM, Config


class AoQuantVllmConfig(Config, QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        VLLM.check_version(vllm.__version__)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with VLLM.hooks():
            from aoquant.integrations.vllm import methods

            return methods.choose(layer, prefix)
