"""Quantized modules: putting a `QuantTensor` into a module, and taking it out again.

While it holds one, a module belongs to a subclass of its own class, with the same name. That touches no config, which
other models may share and `generate` may change, and unlike a method bound to the instance it makes no reference cycle.
The subclass looks at the parameters on each call, so it stays right whatever replaces them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

from torch import Tensor, nn

from aoquant import stored
from aoquant.nn import ddp, functional, moe
from aoquant.nn.tensor import QuantTensor
from aoquant.utils import callbacks
from aoquant.utils.compat.torch import own_parameters
from aoquant.utils.compat.transformers import ACCELERATE_FORWARD


def install(module: nn.Module, parameter_name: str, weight: QuantTensor) -> None:
    """Make `weight` the module's parameter, and give the module what it needs to run and to show it."""
    parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
    setattr(module, parameter_name, parameter)
    if not isinstance(module, _Quantized):
        _change_class(module, quantized_class(type(module)))


def restore(module: nn.Module, parameter_name: str) -> None:
    """Replace a quantized parameter by its float values. With the last of them the module gets its own class back."""
    weight = getattr(module, parameter_name)
    if isinstance(weight, QuantTensor):
        setattr(module, parameter_name, nn.Parameter(weight.dequantize(), requires_grad=False))
    if "float_class" in vars(type(module)) and not _quantized_parameters(module):
        _change_class(module, vars(type(module))["float_class"])


def quantized_class(cls: type) -> type[nn.Module]:
    callbacks.model_quantized()
    ddp.extend_ddp()
    return _subclass(cls)


@cache
def _subclass(cls: type[nn.Module]) -> type[nn.Module]:
    body: dict[str, Any] = {"float_class": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    mixin: type = _Quantized
    if cls.forward is nn.Linear.forward:
        mixin = _Linear
    elif moe.follows_convention(cls):
        mixin = _Experts
        body["argument_names"] = tuple(inspect.signature(cls.forward).parameters)[1:]
    return type(cls.__name__, (mixin, cls), body)


def _change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    # accelerate's hooks keep the forward that they found, bound to the module, and leave it there when removed.
    for name in ("forward", ACCELERATE_FORWARD):
        if vars(module).get(name) == MethodType(type(module).forward, module):
            vars(module)[name] = MethodType(cls.forward, module)
    module.__class__ = cls


def _quantized_parameters(module: nn.Module) -> dict[str, QuantTensor]:
    return {name: value for name, value in own_parameters(module).items() if isinstance(value, QuantTensor)}


class _Quantized:
    float_class: type[nn.Module]

    def __repr__(self: Any) -> str:
        text = super().__repr__()
        schemes = ", ".join(f"{name}={value.spec.scheme}" for name, value in _quantized_parameters(self).items())
        if not schemes or not text.endswith(")"):
            return f"{text} {schemes}".rstrip()
        if text.endswith("\n)"):
            return f"{text[:-1]}  {schemes}\n)"
        return f"{text[:-1]}{'' if text.endswith('()') else ', '}{schemes})"

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`Module.to` and the like, treating quantized parameters as it treats float ones.

        torch would swap them instead, which it refuses while a view or a compiled graph refers to one.
        """
        quantized: dict[str, Any] = _quantized_parameters(self)
        for name, weight in quantized.items():
            if (converted := fn(weight)) is weight:
                continue
            if isinstance(converted, QuantTensor) and converted.is_meta == weight.is_meta:
                weight.data = converted
            else:
                quantized[name] = own_parameters(self)[name] = nn.Parameter(converted, requires_grad=False)
        try:
            own_parameters(self).update(dict.fromkeys(quantized))
            return super()._apply(fn, recurse)  # type: ignore[misc]
        finally:
            own_parameters(self).update(quantized)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return stored.rebuild_layer, (self.float_class,), self.__getstate__()


class _Linear(_Quantized):
    def forward(self, input: Tensor) -> Tensor:
        # The same call as `F.linear` makes, less the microseconds of `Module.__getattr__` and `__torch_function__`.
        parameters = own_parameters(self)
        weight = parameters.get("weight")
        if type(weight) is QuantTensor and "bias" in parameters and not weight.transposed and weight.experts is None:
            return functional.linear(input, weight, parameters["bias"])
        return super().forward(input)  # type: ignore[misc]


class _Experts(_Quantized):
    argument_names: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        rest = self.argument_names[len(args) : 3]
        if len(args) + len(kwargs) == 3 and all(name in kwargs for name in rest) and moe.is_quantized(self):
            return moe.forward(self, *args, *(kwargs[name] for name in rest))
        return super().forward(*args, **kwargs)  # type: ignore[misc]
