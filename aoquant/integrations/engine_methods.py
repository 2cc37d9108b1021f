"""The linear and MoE methods that both plug-ins derive theirs from, since SGLang's interface mirrors vLLM's."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aoquant import hosting

Tensors = Iterable[tuple[str, Tensor]]


def _gelu_and_mul(x: Tensor, approximate: str) -> Tensor:
    gate, up = x.chunk(2, -1)
    return nn.functional.gelu(gate, approximate=approximate) * up


# The experts' activations by vLLM's names, as `hosting.moe` takes them
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "silu": None,
    "gelu": partial(_gelu_and_mul, approximate="none"),
    "gelu_tanh": partial(_gelu_and_mul, approximate="tanh"),
    "relu2_no_mul": lambda x: x.relu().square(),
}


class Settings(NamedTuple):
    config: str | None
    dummy: bool  # the engine loads no weights
    max_tokens: int  # of a step
    captured: Sequence[int]  # the sizes of the engine's CUDA graphs
    logger: logging.Logger

    @property
    def token_counts(self) -> list[int]:
        """The sizes of steps whose kernels are compiled at the start: the captured ones, and a sample of the rest."""
        sample = 1, 2, 4, 8, 16, 32, 64, *range(128, min(self.max_tokens, 2048), 128), self.max_tokens
        return [count for count in (*sample, *self.captured) if count <= self.max_tokens]

    def log(self, name: str, text: str) -> None:
        """One line for all layers of a kind."""
        _log_once(self.logger, re.sub(r"\.\d+(?=\.|$)", ".*", name), text)


@cache
def _log_once(logger: logging.Logger, name: str, text: str) -> None:
    logger.info("aoquant: %s %s", name, text)


class _Method:
    def __init__(self, name: str, settings: Settings) -> None:
        if settings.dummy and not settings.config:
            raise ValueError("aoquant needs a config string for dummy weights, as in --torchao-config int4wo-128")
        self.name, self.settings = name, settings
        self._loaders: list[hosting.ShardLoader] = []

    def _register(self, layer: nn.Module, parameter: str, shape: Sequence[int], dtype: torch.dtype, more: Any) -> None:
        config, dummy = self.settings.config, self.settings.dummy
        self._loaders.append(hosting.ShardLoader(f"{self.name}.{parameter}", shape, dtype, config, dummy=dummy, **more))
        layer.register_parameter(parameter, self._loaders[-1].parameter)

    def _finish(self) -> list[hosting.PackedWeight]:
        weights = [loader.finish() for loader in self._loaders]
        self.settings.log(self.name, "is " + " and ".join(dict.fromkeys(each.description for each in weights)))
        return weights


class LinearMethod(_Method):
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
        self._register(layer, "weight", shape, params_dtype, attributes | {"input_dim": 1, "output_dim": 0})

    def process_weights_after_loading(self, layer: Any) -> None:
        (layer.packed,) = self._finish()
        hosting.warm_up(self.settings.token_counts, layer.packed)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return hosting.linear(x, layer.packed, bias)


class ExpertsMethod(_Method):
    def __init__(self, name: str, settings: Settings, activation: str) -> None:
        _Method.__init__(self, name, settings)
        self._activation, self._is_gated = ACTIVATIONS[activation], not activation.endswith("_no_mul")

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        first = num_experts, inner * (1 + self._is_gated), hidden_size
        self._register(layer, "w13_weight", first, params_dtype, attributes)
        self._register(layer, "w2_weight", (num_experts, hidden_size, inner), params_dtype, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.packed_w13, layer.packed_w2 = self._finish()
        hosting.warm_up(
            self.settings.token_counts, layer.packed_w13, layer.packed_w2, layer.top_k or 1, self._activation
        )

    def run(self, layer: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return hosting.moe(x, topk_ids, topk_weights, layer.packed_w13, layer.packed_w2, self._activation)


def why_not_experts(activation: str, has_bias: bool, weights_input: bool, *clamps: float | None) -> str | None:
    if has_bias:
        return "its experts have biases"
    if weights_input:
        return "it applies the router's weights before the experts"
    if activation not in ACTIVATIONS:
        return f"its activation is {activation}"
    return "its activation is clamped or scaled" if any(each is not None for each in clamps) else None


def read(model: nn.Module, tensors: Tensors, name: str, dtype: torch.dtype, **hub: Any) -> Iterator[Any] | None:
    """The checkpoint's tensors as aoquant's methods take them, or None if the model has none of those."""
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), _Method):
            device = next(layer.parameters()).device
            return hosting.read_checkpoint(tensors, name, method.settings.config, dtype, device, **hub)
    return None
