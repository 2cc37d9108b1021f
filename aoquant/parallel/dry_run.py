"""The dry run, which checks a sharding plan on the model's own code, with no weights and no other rank.

A `tp_plan` does not say what a forward does between its layers: a norm over all heads, say, would be wrong on a shard.
So a copy of the model runs with each matrix replaced by a stub that returns fixed random numbers: once unsharded,
and once as a rank, whose stubs return their shards of those numbers. If every stub then gets the input that it got
before, or its shard of that, all the code between the matrices is right for that rank.
"""

from __future__ import annotations

import copy
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.models.structure import float_class, own_sites
from aoquant.nn import moe
from aoquant.parallel.candidates import Block, Experts, ParallelConfig, is_plain_linear
from aoquant.parallel.cuts import Cut
from aoquant.utils.compat.torch import own_buffers, own_modules, own_parameters
from aoquant.utils.compat.transformers import ACCELERATE_FORWARD, ATTENTION, STORED_ATTENTION

_TOKENS = 5
_PARTIAL = -2.0  # a rank's partial sum is this times the total, which only linear code lets through unchanged
_MAX_ELEMENTS = 1 << 24  # of a parameter that has no stub, and so is computed with


class ShardingError(Exception):
    """A wrong result or an exception on one rank, in the block or all-reduce at `path`, or after it."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path


class DryRun:
    """A run of the unsharded model to check ranks against, or a `ValueError`. `ran` is the layers that it called."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._seen: dict[tuple[str, int], Tensor] = {}
        self._drawn: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._unsharded = True
        try:
            self._run(self._copy(model, "", {}), {}, {})
        except Exception as error:
            raise ValueError(
                f"a {type(model).__name__} cannot be split across ranks: its code does not run on dummy weights, so "
                f"the sharding cannot be checked ({_describe(error)}). Use device_map to spread its layers instead."
            ) from error
        self._unsharded = False
        self.ran = {path for path, _ in self._seen}

    def check(self, blocks: Sequence[Block], reduced: Mapping[str, Block], parallel: ParallelConfig) -> None:
        """Run as one rank, with an all-reduce after each module in `reduced`, or raise a `ShardingError`."""
        twin, cuts = self._copy(self._model, "", {}), dict[str, Cut]()
        self._scope = blocks[0].path
        try:
            for block in blocks:
                self._scope = block.path
                cuts |= (own := block.cuts(parallel))
                for name, cut in own.items():
                    path, _, parameter = name.rpartition(".")
                    parameters = own_parameters(twin.get_submodule(path))
                    parameters[parameter] = _cut(parameters[parameter], cut)
                block.resize(twin.get_submodule(block.path), parallel)
            for path in reduced:
                twin.get_submodule(path).register_forward_hook(_undo_partial, prepend=True)
            for path in {block.path for block in blocks} | {p for p, b in reduced.items() if not p.startswith(b.path)}:
                module = twin.get_submodule(path)
                module.register_forward_pre_hook(partial(self._enter, path))
                module.register_forward_hook(partial(self._leave, path))
            self._run(twin, cuts, {block.path: block for block in blocks})
        except Exception as error:
            reason = str(error) if isinstance(error, _Mismatch) else f"its code fails on a shard ({_describe(error)})"
            raise ShardingError(self._scope, reason) from error

    def _run(self, twin: Any, cuts: Mapping[str, Cut], blocks: Mapping[str, Block]) -> None:
        self._cuts, self._blocks, self._calls, self._scopes = cuts, blocks, Counter[str](), list[str]()
        ids = torch.arange(3, 3 + _TOKENS, device="cpu")[None]
        more = {"decoder_input_ids": ids} if twin.config.is_encoder_decoder else {}
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            self._check_input("", twin(input_ids=ids, use_cache=False, **more)[0])
        if not self._unsharded and self._calls.total() != len(self._seen):
            raise _Mismatch

    def _enter(self, path: str, *_: Any) -> None:
        self._scopes.append(path)
        self._scope = path

    def _leave(self, path: str, *_: Any) -> None:
        self._scopes.pop()
        self._scope = self._scopes[-1] if self._scopes else path

    def _check_moe(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        self._check_input(path, output[0] if isinstance(output, tuple) else output)

    def _check_input(self, path: str, value: Tensor, cut: Cut | None = None) -> None:
        key = path, self._calls[path]
        self._calls[path] += 1
        if self._unsharded:
            if not value.isfinite().all():
                raise ArithmeticError(f"the input of {path or 'the last layer'} is not finite")
            self._seen[key] = value.clone()
            return
        expected = _last_axis(self._seen[key], cut).float()
        if value.shape != expected.shape or not (value - expected).norm() <= 1e-4 * expected.norm():
            raise _Mismatch

    def _random(self, name: str, *shape: int) -> Tensor:
        if (name, shape) not in self._drawn:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            self._drawn[name, shape] = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return self._drawn[name, shape].clone()

    def _linear(self, path: str, features: int, input: Tensor) -> Tensor:
        cut = self._cuts.get(f"{path}.weight")
        row_parallel = cut is not None and cut.axis == "columns"
        self._check_input(path, input, cut if row_parallel else None)
        out = self._random(path, *input.shape[:-1], features)
        return out * _PARTIAL if row_parallel else _last_axis(out, cut)

    def _embedding(self, path: str, features: int, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._random(path, *ids.shape, features)

    def _experts(self, path: str, module: Any, features: int, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, *routing = (*args, *kwargs.values())
        for value in (x, *routing):
            self._check_input(path, value)
        block = self._blocks.get(path)
        first, last = (
            (self._cuts[f"{path}.{name}"] for name in (*block.inputs, block.output)) if block else (None, None)
        )
        hidden = _last_axis(self._random(f"{path}.hidden", _TOKENS, features), first)
        self._check_input(path, moe.activate(module, hidden), last)
        if block and kwargs and len(block.module.down_proj) > module.num_experts:
            raise TypeError("the experts are called with keyword arguments, which expert parallelism does not support")
        return self._random(path, *x.shape) * (_PARTIAL if isinstance(block, Experts) else 1)

    def _copy(self, module: Any, path: str, configs: dict[int, Any]) -> Any:
        """The module with stubs, small random parameters and no hooks, in float32 on the CPU."""
        twin = object.__new__(float_class(module))
        nn.Module.__init__(twin)
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, twin)
            if name != "forward" or not hasattr(module, ACCELERATE_FORWARD):  # accelerate's would call the original
                vars(twin).setdefault(name, value)
        twin.training, prefix = False, path and f"{path}."
        if hasattr(twin, "chunk_size") and hasattr(twin, "A_log"):  # Mamba pads to a chunk, and would take gigabytes
            twin.chunk_size = _TOKENS  # type: ignore[assignment]
        if hasattr(config := vars(module).get("config"), ATTENTION):
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                setattr(configs[id(config)], STORED_ATTENTION, "eager")
            twin.config = configs[id(config)]

        stub = None
        if is_plain_linear(module):
            stub = partial(self._linear, path, module.out_features)
        elif isinstance(module, nn.Embedding):
            stub = partial(self._embedding, path, module.embedding_dim)
        elif moe.follows_convention(float_class(module)):
            first = getattr(module, moe.first_name(module))
            stub = partial(self._experts, path, twin, first.shape[1 + module.is_transposed])
        if stub:
            twin.forward = stub
        elif any(not site.unsupported_reason and not isinstance(module, nn.Linear) for site in own_sites(module)):
            raise TypeError(f"{path} holds weight matrices outside nn.Linear and transformers' experts interface")
        for name, tensor in own_parameters(module).items():
            if stub and tensor is not None and tensor.ndim > 1 and not name.endswith("bias"):
                own_parameters(twin)[name] = torch.ones((), dtype=torch.float32, device="cpu").expand(tensor.shape)
            else:
                own_parameters(twin)[name] = self._small(prefix + name, tensor)
        for name, tensor in own_buffers(module).items():
            known = tensor is not None and not tensor.is_meta and not tensor.is_floating_point()
            own_buffers(twin)[name] = tensor.to("cpu", copy=True) if known else self._small(prefix + name, tensor)
        for name, child in own_modules(module).items():
            own_modules(twin)[name] = None if child is None else self._copy(child, prefix + name, configs)
        if any(moe.follows_convention(float_class(child)) for child in module.children()):
            twin.register_forward_hook(partial(self._check_moe, path))  # or the next block would take the blame
        return twin

    def _small(self, name: str, like: Tensor | None) -> Tensor | None:
        if like is None or not like.is_floating_point():
            return None if like is None else torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        if like.numel() > _MAX_ELEMENTS:
            raise TypeError(f"{name} is a large weight of no known kind")
        # A model's layers share their draws, which keeps a deep model's routers from adding up.
        shared = self._drawn.get(("", tuple(like.shape)))
        if shared is None:
            shared = self._drawn["", tuple(like.shape)] = self._random("small", *like.shape).sigmoid_() + 0.5
        return shared


class _Mismatch(Exception):
    def __str__(self) -> str:
        return "its code gives other values on a shard"


def _last_axis(value: Tensor, cut: Cut | None) -> Tensor:
    return value if cut is None else value.index_select(-1, torch.cat(cut.indices([], 0)))


def _cut(whole: Tensor, cut: Cut) -> Tensor:
    if any(whole.stride()):
        return cut.floats(whole, [])
    # Code that reads a sharded matrix itself gets NaN, which equals nothing.
    shape = list(whole.shape)
    shape[-2 + ((cut.axis == "columns") != cut.transposed)] = cut.width
    return whole.new_full((), torch.nan).expand(shape if cut.experts is None else [len(cut.experts), *shape[1:]])


def _undo_partial(module: nn.Module, args: Any, output: Any) -> Any:
    return (output[0] / _PARTIAL, *output[1:]) if isinstance(output, tuple) else output / _PARTIAL


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
