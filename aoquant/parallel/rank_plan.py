"""`RankPlan`: one rank's shards of a transformers model. It reads no values, so it works before loading too."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aoquant.models.hooks import ShardHook
from aoquant.models.state import record_notes, update_state
from aoquant.models.structure import require_whole
from aoquant.nn import moe
from aoquant.nn.tensor import QuantTensor
from aoquant.parallel import candidates, collectives
from aoquant.parallel.candidates import Block, Experts, Mlp, ParallelConfig
from aoquant.parallel.cuts import HeadsCut
from aoquant.parallel.dry_run import DryRun, ShardingError


class RankPlan:
    """One rank's sharding plan. `cuts` has each parameter's shard; once they are in, `connect` joins the ranks."""

    def __init__(self, model: Any, group: Any, ep_size: int = 1) -> None:
        if not hasattr(model, "base_model_prefix"):
            raise TypeError(f"only a transformers model can be split, not a {type(model).__name__}")
        require_whole(model, "split again")
        self.model, self.group, self.parallel = model, group, ParallelConfig(group.rank(), group.size(), ep_size)
        self.blocks, self.replicated = candidates.find(model)
        self._reduced_apart: set[str] = set()  # modules whose experts and shared MLPs need an all-reduce each
        if self.blocks:
            self._dry_run()
        if not self.blocks:
            why = "; ".join(self._replication_notes()) or "it has no tp_plan, and no layers named like q_proj or o_proj"
            raise ValueError(
                f"a {type(model).__name__} cannot be split across ranks: {why}. Use device_map to spread its layers."
            )
        self._check_sizes()
        self.cuts = {name: cut for block in self.blocks for name, cut in block.cuts(self.parallel).items()}

    def _dry_run(self) -> None:
        """Keep only the blocks that are right when sharded. Every rank dry-runs the same ranks, and so agrees."""
        dry_run = DryRun(self.model)
        for block in list(self.blocks):
            if block.path not in dry_run.ran and _last_layer(block) not in dry_run.ran:
                self._replicate([block], "a forward pass on text does not call it")
        while self.blocks:
            self._check_sizes()
            try:
                for parallel in self._distinct_ranks():
                    dry_run.check(self.blocks, self._all_reduces(), parallel)
                return
            except ShardingError as error:
                kind = type(self.model.get_submodule(error.path))
                if error.path in self._all_reduces() and all(block.path != error.path for block in self.blocks):
                    self._reduced_apart |= {path for path, module in self.model.named_modules() if type(module) is kind}
                else:
                    alike = [block for block in self.blocks if type(block.module) is kind]
                    self._replicate(alike, str(error))

    def _distinct_ranks(self) -> list[ParallelConfig]:
        """The first rank, and of the others the last with each set of sizes: a rank's code knows nothing more."""
        ranks = [self.parallel._replace(rank=rank) for rank in range(self.parallel.tp_size)]
        kinds = {(type(block), block.limit()[0], block.elements): block for block in self.blocks}.values()

        def sizes(parallel: ParallelConfig) -> tuple[Any, ...]:
            cuts = [cut for block in kinds for cut in block.cuts(parallel).values()]
            return parallel.rank == 0, *((cut.width, len(cut.experts or ())) for cut in cuts)

        return list({sizes(parallel): parallel for parallel in ranks}.values())

    def _replicate(self, which: list[Block], reason: str) -> None:
        self.blocks = [block for block in self.blocks if block not in which]
        self.replicated |= {block.path: reason for block in which}

    def _replication_notes(self) -> list[str]:
        paths = defaultdict(set)
        for path, reason in self.replicated.items():
            paths[reason].add(re.sub(r"\.\d+\b", ".*", path))
        return [f"{', '.join(sorted(names))} must be replicated, as {reason}" for reason, names in paths.items()]

    def _all_reduces(self) -> dict[str, Block]:
        """The modules whose outputs are all-reduced, each with its last block. Experts and shared MLPs share one."""
        moes = {_parent(block) for block in self.blocks if isinstance(block, Experts)} - self._reduced_apart
        return {
            _parent(block) if isinstance(block, Experts | Mlp) and _parent(block) in moes else _last_layer(block): block
            for block in self.blocks
        }

    def _check_sizes(self) -> None:
        _, size, ep_size = self.parallel
        moes = [block for block in self.blocks if isinstance(block, Experts)]
        inner = [block.limit() for block in moes]
        dense = [block.limit() for block in self.blocks if not isinstance(block, Experts)]
        count = min((block.num_experts for block in moes), default=1)

        def ep_sizes(size: int) -> list[int]:
            return [ep for ep in range(1, count + 1) if size % ep == 0 and all(size // ep <= n for n, _ in inner)]

        most, why = min(dense, default=(size, ""), key=lambda limit: limit[0])
        if size > most or not ep_sizes(size):
            works = [each for each in range(1, most + 1) if ep_sizes(each)]
            sizes = f"1 to {most}" if len(works) == most else ", ".join(map(str, works))
            why = why if size > most else min(inner)[1]
            raise ValueError(f"{why}, too few for {size} ranks. The values of tp_size that work are {sizes}.")
        if type(ep_size) is not int or ep_size not in ep_sizes(size):
            why = min(inner)[1] if inner else "the model has no experts that can be split"
            raise ValueError(
                f"ep_size={ep_size!r:.60} does not work on {size} ranks: {why}. "
                f"The values of ep_size that work are {', '.join(map(str, ep_sizes(size)))}."
            )

    def connect(self) -> None:
        """Tell the modules their new sizes, and add the all-reduce hooks. All ranks must call it."""
        size = self.parallel.tp_size
        notes = [f"this is one of {size} ranks: the sizes are of its shards and of the replicated weights"]
        for block in self.blocks:
            block.resize(block.module, self.parallel)
            cut, tensor = self.cuts[f"{block.path}.{block.output}"], block.module.get_parameter(block.output)
            last = self.model.get_submodule(_last_layer(block))
            if cut.experts is not None:
                if self.parallel.ep_size > 1:
                    last.register_forward_pre_hook(_LocalExperts(cut.experts.start, cut.experts.stop))
            else:
                if isinstance(cut, HeadsCut) and cut.order is not None:
                    last.register_forward_pre_hook(_AllGather(self.group, [len(run) for run in cut.ranges]))
                    last.register_buffer("stored_inputs", cut.indices([cut.order], 0)[0].to(tensor.device), False)
                    notes.append("o_proj is in act-order, so the ranks all-gather its inputs first")
                if last.in_features > cut.width:
                    last.register_forward_pre_hook(_Pad())
            if isinstance(tensor, QuantTensor) and tensor.spec.scheme.activation is not None and size > 1:
                notes.append(
                    "each rank scales its own part of o_proj's and down_proj's inputs, so they round differently"
                )
        for path in self._all_reduces():
            # First, since other hooks must see the whole output.
            self.model.get_submodule(path).register_forward_hook(_AllReduce(self.group), prepend=True)

        record_notes(self.model, [*dict.fromkeys(notes), *self._replication_notes()])
        for part in (self.model, self.model.base_model):
            update_state(part, sharded=True)
            vars(part)["save_pretrained"] = _refuse_saving
        _sync_rng(self.group, self.model.device)
        for sentence in self._replication_notes():
            warnings.warn(f"under tensor parallelism, {sentence}.", stacklevel=3)


def _parent(block: Block) -> str:
    return block.path.rpartition(".")[0]


def _last_layer(block: Block) -> str:
    return f"{block.path}.{block.output}".rpartition(".")[0]


class _AllReduce(ShardHook):
    def __init__(self, group: Any) -> None:
        self.group = group

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):  # with the router's scores
            return collectives.all_reduce(output[0], self.group), *output[1:]
        return collectives.all_reduce(output, self.group)


class _Pad(ShardHook):
    def __call__(self, module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        return (collectives.padded(args[0], module.in_features),)


class _AllGather(ShardHook):
    """The pre-hook of an act-order o_proj: it all-gathers the heads' outputs, and selects this rank's columns."""

    def __init__(self, group: Any, sizes: list[int]) -> None:
        self.group, self.sizes = group, sizes

    def __call__(self, module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        whole = torch.cat(collectives.all_gather(args[0], self.sizes, self.group), -1)
        return (whole.index_select(-1, module.stored_inputs),)


class _LocalExperts(ShardHook):
    """The expert-parallel pre-hook: it renumbers a rank's experts from 0, and masks out the others."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop

    def __call__(self, module: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, topk_ids, topk_weights = args
        own = (topk_ids >= self.start) & (topk_ids < self.stop)
        # Our kernels skip an id that names no expert. Not all of transformers' float backends do.
        other = self.stop - self.start if moe.is_quantized(module) else 0
        return x, torch.where(own, topk_ids - self.start, other), topk_weights * own


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("this model holds one rank's shards, and cannot be saved. Start from the whole model.")


def _sync_rng(group: Any, device: torch.device) -> None:
    """Give every rank rank 0's RNG state. Ranks that sampled different tokens would all-reduce garbage silently."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator in generators:
        state = generator.get_state().to(device)
        dist.broadcast(state, dist.get_global_rank(group, 0), group=group)
        generator.set_state(state.cpu())
