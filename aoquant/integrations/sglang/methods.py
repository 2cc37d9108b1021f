"""SGLang's linear and MoE methods on aoquant's kernels. Importing this lets SGLang's loader read aoquant's formats."""

from __future__ import annotations

import json
import logging
from functools import wraps
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_model, get_schedule
from torch import nn

from aoquant import hosting
from aoquant.integrations import engine_methods
from aoquant.integrations.engine_methods import ExpertsMethod, LinearMethod, Settings, Tensors
from aoquant.integrations.engines import OPTION


class AoQuantLinearMethod(LinearMethod, LinearMethodBase):
    pass


class AoQuantMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    def create_moe_runner(self, layer: nn.Module, moe_runner_config: Any) -> None:
        self._scale = moe_runner_config.routed_scaling_factor

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        # On a GPU SGLang leaves this factor to the method. Elsewhere its models apply it themselves.
        weights = routing.topk_weights * self._scale if x.is_cuda and self._scale else routing.topk_weights
        return StandardCombineInput(hidden_states=self.run(layer, x, routing.topk_ids, weights))


def choose(layer: Any, name: str) -> Any:
    """The layer's method. None is SGLang's own, in float."""
    if not isinstance(layer, LinearBase | FusedMoE):
        return None
    settings = _settings()
    if isinstance(layer, LinearBase):
        if not (reason := hosting.skip_reason(name)):
            return AoQuantLinearMethod(name, settings)
    elif not (reason := _why_not_experts(layer)):
        return AoQuantMoEMethod(name, settings, _activation(layer.moe_runner_config))
    settings.log(name, f"stays float: {reason}")
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _activation(moe: Any) -> str:
    return moe.activation + "_no_mul" * (not moe.is_gated)


def _why_not_experts(layer: Any) -> str | None:
    runner, moe = get_moe_runner_backend(), layer.moe_runner_config
    if not get_moe_a2a_backend().is_none() or not (runner.is_auto() or runner.is_triton()):
        raise ValueError("aoquant runs the experts itself: leave out --moe-runner-backend and --moe-a2a-backend")
    if moe.no_combine:
        return "the model sums its experts itself"
    clamps = moe.gemm1_alpha, moe.gemm1_beta, moe.gemm1_clamp_limit, moe.swiglu_limit
    return engine_methods.why_not_experts(_activation(moe), layer.with_bias, moe.apply_router_weight_on_input, *clamps)


def _settings() -> Settings:
    model, schedule = get_model(), get_schedule()
    config = json.loads(model.json_model_override_args or "{}").get(OPTION)
    max_tokens = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
    return Settings(
        config, model.load_format == "dummy", max_tokens, range(8, 257, 8), logging.getLogger("sglang.aoquant")
    )


def _reading_our_formats(load_weights: Any) -> Any:
    @wraps(load_weights)
    def wrapper(loader: Any, *, model: Any, model_config: Any, **rest: Any) -> Any:
        own, hub = model.load_weights, {"revision": model_config.revision, "cache_dir": loader.load_config.download_dir}

        def load_ours(tensors: Tensors) -> Any:
            return own(
                engine_methods.read(model, tensors, model_config.model_path, model_config.dtype, **hub) or tensors
            )

        model.load_weights = load_ours
        try:
            return load_weights(loader, model=model, model_config=model_config, **rest)
        finally:
            del model.load_weights

    return wrapper


DefaultModelLoader.load_weights = _reading_our_formats(DefaultModelLoader.load_weights)
