"""vLLM's `QuantizationConfig` for aoquant. It imports the kernels only once a model is built with it."""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from aoquant.integrations.engines import NAME, VLLM


class AoQuantVllmConfig(QuantizationConfig):
    """It holds nothing: the config string is in vLLM's `additional_config`, and a checkpoint's layout in its files."""

    def __init__(self) -> None:
        super().__init__()
        VLLM.check_version(vllm.__version__)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AoQuantVllmConfig:
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any) -> str | None:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with VLLM.hooks():
            from aoquant.integrations.vllm import methods

            return methods.choose(layer, prefix)
