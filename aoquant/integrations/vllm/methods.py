"""vLLM's linear and MoE methods on aoquant's kernels. Importing this lets vLLM's loader read aoquant's formats."""

from __future__ import annotations

import re
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from aoquant import hosting
from aoquant.integrations import engine_methods
from aoquant.integrations.engine_methods import ExpertsMethod, LinearMethod, Settings, Tensors
from aoquant.integrations.engines import OPTION


class AoQuantLinearMethod(LinearMethod, LinearMethodBase):
    pass


class AoQuantMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    def __init__(self, name: str, settings: Settings, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        ExpertsMethod.__init__(self, name, settings, moe.activation.value)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """vLLM itself runs the shared experts, and sums over the ranks."""
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return self.run(layer, x, topk_ids, topk_weights)


def choose(layer: Any, name: str) -> Any:
    """The layer's method. None is vLLM's own, in float."""
    if not isinstance(layer, LinearBase | RoutedExperts):
        return None
    settings = _settings()
    if isinstance(layer, LinearBase):
        if not (reason := hosting.skip_reason(name)):
            return AoQuantLinearMethod(name, settings)
    else:
        moe, clamps = layer.moe_config, (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        reason = engine_methods.why_not_experts(
            moe.activation.value, moe.has_bias, layer.apply_router_weight_on_input, *clamps
        )
        if not reason:
            return AoQuantMoEMethod(name, settings, moe)
    settings.log(name, f"stays float: {reason}")
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _settings() -> Settings:
    own = get_current_vllm_config()
    config = own.additional_config.get(OPTION) if isinstance(own.additional_config, dict) else None
    sizes = own.scheduler_config.max_num_batched_tokens, own.compilation_config.cudagraph_capture_sizes or ()
    return Settings(config, own.load_config.load_format == "dummy", *sizes, init_logger("vllm.aoquant"))


def _reading_our_formats(get_all_weights: Any) -> Any:
    @wraps(get_all_weights)
    def wrapper(loader: Any, model_config: Any, model: nn.Module) -> Tensors:
        tensors = get_all_weights(loader, model_config, model)
        hub = {"revision": model_config.revision, "cache_dir": loader.load_config.download_dir}
        if (ours := engine_methods.read(model, tensors, model_config.model, model_config.dtype, **hub)) is None:
            return tensors
        return _with_granite_names(ours) if _renames_granite_stacks(model) else ours

    return wrapper


def _renames_granite_stacks(model: nn.Module) -> bool:
    mappers = filter(None, (getattr(each, "hf_to_vllm_mapper", None) for each in model.modules()))
    return any("gate_up_proj" in str(each.apply_list([".block_sparse_moe.input_linear.weight"])) for each in mappers)


def _with_granite_names(tensors: Tensors) -> Tensors:
    """Quantized Granite experts are stored as w1, w2 and w3, which vLLM 0.26 reads and later versions pass over."""
    names = {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}
    for key, tensor in tensors:
        yield re.sub(r"(experts\.\d+\.)w([123])\b", lambda found: found[1] + names[found[2]], key), tensor


DefaultModelLoader.get_all_weights = _reading_our_formats(DefaultModelLoader.get_all_weights)
