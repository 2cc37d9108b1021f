"""vLLM's linear and MoE methods on aoquant's kernels. Importing this lets vLLM's loader read aoquant's formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from aoquant import hosting
from aoquant.integrations import engines

logger = init_logger("vllm.aoquant")


class _Settings(NamedTuple):
    config: str | None
    dummy: bool
    token_counts: list[int]

    @staticmethod
    def current() -> _Settings:
        own = get_current_vllm_config()
        config = own.additional_config.get(engines.OPTION) if isinstance(own.additional_config, dict) else None
        dummy, captured = own.load_config.load_format == "dummy", own.compilation_config.cudagraph_capture_sizes
        if dummy and not config:
            raise ValueError("aoquant needs a config string for dummy weights, as in --torchao-config int4wo-128")
        return _Settings(config, dummy, engines.token_counts(own.scheduler_config.max_num_batched_tokens, captured))


def choose(layer: nn.Module, name: str) -> Any:
    """The layer's method. None is vLLM's own, in float."""
    if isinstance(layer, LinearBase):
        if reason := hosting.skip_reason(name):
            logger.info_once("aoquant: %s stays float: %s", engines.kind_of(name), reason)
            return UnquantizedLinearMethod()
        return AoQuantLinearMethod(name, _Settings.current())
    if isinstance(layer, RoutedExperts):
        if not (reason := _why_not_experts(layer)):
            return AoQuantMoEMethod(layer.moe_config, name, _Settings.current())
        logger.warning_once("aoquant: %s stays float: %s", engines.kind_of(name), reason)
    return None


def _why_not_experts(layer: Any) -> str | None:
    if layer.moe_config.has_bias:
        return "its experts have biases"
    if layer.apply_router_weight_on_input:
        return "it applies the router's weights before the experts"
    try:
        engines.activation(layer.activation.value)
    except KeyError:
        return f"its activation is {layer.activation.value}"
    options = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    return "its activation is clamped or scaled" if any(each is not None for each in options) else None


def _register(
    layer: nn.Module, own: Any, parameter: str, shape: Sequence[int], dtype: torch.dtype, attributes: dict[str, Any]
) -> hosting.ShardLoader:
    name, settings = f"{own.name}.{parameter}", own.settings
    loader = hosting.ShardLoader(name, shape, dtype, settings.config, dummy=settings.dummy, **attributes)
    layer.register_parameter(parameter, loader.parameter)
    return loader


class AoQuantLinearMethod(LinearMethodBase):
    def __init__(self, name: str, settings: _Settings) -> None:
        self.name, self.settings = name, settings

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        attributes |= {"input_dim": 1, "output_dim": 0}
        self._loader = _register(layer, self, "weight", shape, params_dtype, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.packed = self._loader.finish()
        logger.info_once("aoquant: %s is %s", engines.kind_of(self.name), layer.packed.description)
        hosting.warm_up(self.settings.token_counts, layer.packed)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return hosting.linear(x, layer.packed, bias)


class AoQuantMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, name: str, settings: _Settings) -> None:
        super().__init__(moe)
        self.name, self.settings, self._activation = name, settings, engines.activation(moe.activation.value)

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner, projections = intermediate_size_per_partition, 2 if self.moe.is_act_and_mul else 1
        shapes = {"w13_weight": (projections * inner, hidden_size), "w2_weight": (hidden_size, inner)}
        self._loaders = [
            _register(layer, self, name, (num_experts, *shape), params_dtype, attributes)
            for name, shape in shapes.items()
        ]

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.packed_w13, layer.packed_w2 = first, second = [loader.finish() for loader in self._loaders]
        descriptions = " and ".join(dict.fromkeys([first.description, second.description]))
        logger.info_once("aoquant: %s is %s", engines.kind_of(self.name), descriptions)
        hosting.warm_up(self.settings.token_counts, first, second, layer.top_k, self._activation)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """vLLM itself runs the shared experts, and sums over the ranks."""
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return hosting.moe(x, topk_ids, topk_weights, layer.packed_w13, layer.packed_w2, self._activation)


def _reading_our_formats(get_all_weights: Any) -> Any:
    @wraps(get_all_weights)
    def wrapper(loader: Any, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        tensors, methods = get_all_weights(loader, model_config, model), AoQuantLinearMethod | AoQuantMoEMethod
        ours = (each for each in model.modules() if isinstance(getattr(each, "quant_method", None), methods))
        if (layer := next(ours, None)) is None:
            return tensors
        config, device = layer.quant_method.settings.config, next(layer.parameters()).device  # type: ignore[union-attr]
        options = {"revision": model_config.revision, "cache_dir": loader.load_config.download_dir}
        return hosting.read_checkpoint(tensors, model_config.model, config, model_config.dtype, device, **options)

    return wrapper


DefaultModelLoader.get_all_weights = _reading_our_formats(DefaultModelLoader.get_all_weights)
