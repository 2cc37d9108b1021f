"""Block-by-block execution of a model: the capture of each block's inputs, and a float32 working copy of a block."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aoquant.models import running
from aoquant.models.structure import Site
from aoquant.utils.compat.torch import grouped_mm, own_modules, tree_leaves, tree_map_only
from aoquant.utils.compat.transformers import STORED_ATTENTION, STORED_EXPERTS

_MATMULS = (
    "linear",
    "addmm",
    "matmul",
    "bmm",
    "baddbmm",
    "grouped_mm",
    grouped_mm.__name__,
    "scaled_dot_product_attention",
)
_USE_GPU = ContextVar("use_gpu", default=True)
_ADVICE = "Leave out method= to use round-to-nearest."


class StopForward(Exception):
    """Raised in a hook to end a forward pass early."""


@dataclass(frozen=True)
class Batch:
    """One batch's hidden states at the current block, with the other arguments of the remaining blocks."""

    states: Tensor
    calls: Sequence[tuple[tuple[object, ...], dict[str, object]]]  # args and kwargs of this block and later ones

    def run(self, block: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> Tensor:
        """The output of a working copy, in which `parameters` stand in for its own."""
        device = next(block.parameters()).device
        states, (args, kwargs) = tree_map_only(Tensor, partial(_to_float32, device), (self.states, self.calls[0]))
        args = (states.clone(), *args)  # some blocks add to their input in place
        if parameters is None:
            return first(block(*args, **kwargs))
        return first(torch.func.functional_call(block, dict(parameters), args, kwargs))

    def after(self, block: nn.Module) -> Batch:
        return replace(self, states=self.run(block).to(self.states.device), calls=self.calls[1:])


class Float32Matmuls(TorchFunctionMode):
    """A mode that runs CPU matmuls in float32, since on many processors the 16-bit ones are fifty times slower."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _MATMULS or not args or not args[0].is_cpu:
            return func(*args, **kwargs)
        if kwargs.keys() & {"out", "out_dtype"} or any(hasattr(value, "__tensor_flatten__") for value in args):
            return func(*args, **kwargs)
        wide, options = tree_map_only(Tensor, partial(_to_float32, self.device), (args, kwargs))
        return func(*wide, **options).to("cpu", args[0].dtype)


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def work_device(module: nn.Module) -> torch.device:
    """The device to calibrate on: the module's own GPU, or else any."""
    device = next(module.parameters()).device
    return torch.device("cuda") if device.type == "cpu" and _USE_GPU.get() and torch.cuda.is_available() else device


@contextmanager
def using_gpu(allowed: bool) -> Iterator[None]:
    """A context that sets whether a model on the CPU may be calibrated on the GPU."""
    token = _USE_GPU.set(allowed)
    try:
        yield
    finally:
        _USE_GPU.reset(token)


def find(model: nn.Module, sites: Sequence[Site]) -> dict[str, nn.Module]:
    """The decoder blocks by path: the members of the module list that holds most of these weights."""
    lists = {
        path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    sizes = {path: sum(site.elements for site in sites if site.name.startswith(f"{path}.")) for path in lists}
    if not any(sizes.values()):
        raise ValueError(f"calibration goes through a list of blocks, and none holds the chosen weights. {_ADVICE}")
    path = max(sizes, key=sizes.__getitem__)
    return {f"{path}.{name}": block for name, block in own_modules(lists[path]).items() if block is not None}


def capture(model: nn.Module, blocks: Sequence[nn.Module], batches: Sequence[Tensor]) -> list[Batch]:
    """The blocks' inputs for each batch of token ids. The blocks run only for the first, which should be small."""
    outputs = _check_chain(model, blocks, batches[0])
    calls: list[Any] = []

    def record(output: Any, /, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else kwargs.pop(next(iter(kwargs)))
        calls.append((states, (args[1:], kwargs)))
        if len(calls) == len(blocks):
            raise StopForward
        return states if isinstance(output, Tensor) else (states, *output[1:])

    found = []
    with ExitStack() as stack:
        for block, output in zip(blocks, outputs, strict=True):
            stack.enter_context(_forward_replaced(block, partial(record, output)))
        for ids in batches:
            calls.clear()
            with suppress(StopForward):
                running.forward(model, ids)
            found.append(Batch(calls[0][0], [call for _, call in calls]))
    return found


def working_copy(block: nn.Module, device: torch.device) -> nn.Module:
    """The block in float32, with float values for whatever is quantized already."""
    memo: dict[int, Any] = {}
    for parameter in block.parameters():
        values = parameter.dequantize() if hasattr(parameter, "__tensor_flatten__") else parameter.detach()
        wide = values.to(device, torch.float32 if values.is_floating_point() else None, copy=True)
        memo[id(parameter)] = nn.Parameter(wide, requires_grad=False)
    clone = copy.deepcopy(block, memo).to(device).float()
    for module in clone.modules():
        # The copy has configs of its own. transformers' faster paths take only 16-bit numbers.
        settings = getattr(getattr(module, "config", None), "__dict__", {})
        if "flash" in str(settings.get(STORED_ATTENTION)):
            settings[STORED_ATTENTION] = "sdpa"
        if STORED_EXPERTS in settings:
            settings[STORED_EXPERTS] = "eager"
    return clone


@contextmanager
def hooked(
    modules: Mapping[Any, nn.Module],
    *,
    before: Callable[[Any, list[Any]], None] | None = None,
    after: Callable[[Any, list[Any], Any], None] | None = None,
) -> Iterator[None]:
    """A context that calls `before(key, args)` and `after(key, args, output)` for modules. It ends at `StopForward`."""

    def hook(show: Any, key: Any, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        show(key, [*args, *kwargs.values()], *output)

    with ExitStack() as stack, suppress(StopForward):
        for key, module in modules.items():
            if before:
                stack.enter_context(module.register_forward_pre_hook(partial(hook, before, key), with_kwargs=True))
            if after:
                stack.enter_context(module.register_forward_hook(partial(hook, after, key), with_kwargs=True))
        yield


def _to_float32(device: torch.device, tensor: Tensor) -> Tensor:
    tensor = tensor.to(device)
    return tensor.float() if tensor.is_floating_point() else tensor


def _check_chain(model: nn.Module, blocks: Sequence[nn.Module], ids: Tensor) -> list[Any]:
    """Each block's output, after checking that a block passes only hidden states to the next."""
    seen: list[tuple[int, list[Any], Any]] = []
    with hooked(dict(enumerate(blocks)), after=lambda *call: seen.append(call)), Float32Matmuls(work_device(model)):
        running.forward(model, ids)
    chained = [index for index, _, _ in seen] == list(range(len(blocks)))
    previous_outputs: list[Any] = []
    for _, (states, *rest), output in seen:
        chained &= isinstance(states, Tensor) and isinstance(first(output), Tensor)
        chained &= not any(isinstance(value, Mapping) for value in rest)
        if chained and previous_outputs:
            chained &= states.shape == previous_outputs[0].shape and bool(
                states.isclose(previous_outputs[0].to(states), 0, 0, equal_nan=True).all()
            )
            chained &= not any(value is other for value in tree_leaves(rest) for other in previous_outputs)
        previous_outputs = [value for value in tree_leaves(output) if isinstance(value, Tensor)]
    if not chained:
        raise ValueError(
            f"a {type(model).__name__} cannot be calibrated one block at a time: its blocks do not run once each, "
            f"on the last one's output alone. {_ADVICE}"
        )
    return [output for _, _, output in seen]


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    try:
        vars(module)["forward"] = forward
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own
