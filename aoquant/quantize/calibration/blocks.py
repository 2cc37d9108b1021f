"""Block-by-block execution of a model: the capture of each block's inputs, and a float32 working copy of a block."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aoquant.models import running
from aoquant.models.structure import Site
from aoquant.quantize.calibration import carried
from aoquant.quantize.calibration.carried import Call, Carried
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
    calls: Sequence[Call]  # of this block and later ones
    carried: Carried = field(default_factory=dict)  # what earlier blocks have handed on
    streams_first: bool = False  # whether several residual streams are `[streams, batch, length, hidden_size]`

    def by_token(self) -> Tensor:
        """The hidden states as `[batch, length, features]`, with several residual streams side by side."""
        if self.states.ndim != 4:
            return self.states
        return (self.states.movedim(0, 2) if self.streams_first else self.states).flatten(2)

    def outputs(self, block: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> tuple[Tensor, Carried]:
        """The output of a working copy, in which `parameters` stand in for its own, and what later blocks get."""
        inputs = (self.states, self.calls[0], self.carried)
        states, call, given = tree_map_only(Tensor, partial(_to_float32, next(block.parameters()).device), inputs)
        (args, kwargs), mappings = carried.filled(call, given)
        args = (states.clone(), *args)  # some blocks add to their input in place
        if parameters is None:
            output = block(*args, **kwargs)
        else:
            output = torch.func.functional_call(block, dict(parameters), args, kwargs)
        return first(output), carried.handed_on(given, mappings, output, list(self.calls[1:]))

    def run(self, block: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> Tensor:
        return self.outputs(block, parameters)[0]

    def after(self, block: nn.Module) -> Batch:
        return self.advanced(1, *self.outputs(block))

    def advanced(self, count: int, states: Tensor, handed: Carried) -> Batch:
        """The batch after `count` blocks that gave these outputs."""
        states, handed = tree_map_only(Tensor, lambda tensor: tensor.to(self.states.device), (states, handed))
        return replace(self, states=states, calls=self.calls[count:], carried=handed)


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
    mappings: dict[int, Any] = {}

    def record(output: Any, /, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else kwargs.pop(next(iter(kwargs)))
        previous = outputs[len(calls) - 1] if calls else None
        calls.append((states, carried.with_placeholders((args[1:], kwargs), previous, mappings)))
        if len(calls) == len(blocks):
            raise StopForward
        return states if isinstance(output, Tensor) else (states, *output[1:])

    found: list[Batch] = []
    with ExitStack() as stack:
        for block, output in zip(blocks, outputs, strict=True):
            stack.enter_context(_forward_replaced(block, partial(record, output)))
        for ids in batches:
            calls.clear()
            mappings.clear()
            with suppress(StopForward):
                running.forward(model, ids)
            states = calls[0][0]
            streams_first = found[0].streams_first if found else states.ndim == 4 and states.shape[:2] != ids.shape
            found.append(Batch(states, [call for _, call in calls], streams_first=streams_first))
    return found


@contextmanager
def bypassed(model: nn.Module, blocks: Sequence[nn.Module], ids: Tensor) -> Iterator[list[Tensor]]:
    """A context in which no block runs, and the last gives the states that are put in the list. `ids` are a probe."""
    last: list[Tensor] = []

    def skip(output: Any, is_last: bool, /, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else next(iter(kwargs.values()))
        states = last.pop().to(states.device, first(output).dtype, copy=True) if is_last else states
        return states if isinstance(output, Tensor) else (states, *output[1:])

    with ExitStack() as stack:
        for block, output in zip(blocks, _check_chain(model, blocks, ids), strict=True):
            stack.enter_context(_forward_replaced(block, partial(skip, output, block is blocks[-1])))
        yield last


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
    """Each block's output, after checking that blocks hand on only hidden states and what `carried` can follow."""
    seen: list[tuple[int, list[Any], Any]] = []
    mappings: dict[int, tuple[Mapping[Any, Any], list[Any]]] = {}  # with the contents that each first had

    def note(_: int, arguments: list[Any]) -> None:
        for value in arguments:
            if isinstance(value, Mapping):
                mappings.setdefault(id(value), (value, tree_leaves(dict(value))))

    watching = hooked(dict(enumerate(blocks)), before=note, after=lambda *call: seen.append(call))
    with watching, Float32Matmuls(work_device(model)):
        running.forward(model, ids)
    chained = [index for index, _, _ in seen] == list(range(len(blocks)))
    for mapping, before in mappings.values():
        now = tree_leaves(dict(mapping))
        if before:  # it is only read, as masks by type of layer are
            chained &= isinstance(mapping, dict) and list(map(id, now)) == list(map(id, before))
        else:
            chained &= all(isinstance(value, Tensor) for value in now)
    previous: Any = None
    for _, (states, *rest), output in seen:
        chained &= isinstance(states, Tensor) and isinstance(first(output), Tensor)
        if chained and previous is not None:
            chained &= states.shape == first(previous).shape and bool(
                states.isclose(first(previous).to(states), 0, 0, equal_nan=True).all()
            )
            followed = {id(value) for value in carried.returned(previous).values()}
            others = tree_leaves([value for value in rest if id(value) not in followed])
            made = {id(value) for value in tree_leaves(previous) if isinstance(value, Tensor)}
            chained &= made.isdisjoint(map(id, others))
        previous = output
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
