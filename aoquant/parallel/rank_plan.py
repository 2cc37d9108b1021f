"""One rank's share of a transformers model. It reads no values, so it serves a model that is yet to be loaded."""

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
from aoquant.parallel.candidates import Block, Experts, Mlp, Place
from aoquant.parallel.cuts import Cut, HeadsCut
from aoquant.parallel.dry_run import Fault, Rehearsal


class RankPlan:
    """`cuts` says what to keep of each parameter that is split. Once they are in place, `connect` joins the ranks."""

    def __init__(self, model: Any, group: Any, ep_size: int = 1) -> None:
        if not hasattr(model, "base_model_prefix"):
            raise TypeError(f"only a transformers model can be split, not a {type(model).__name__}")
        require_whole(model, "split again")
        self.model, self.group, self.place = model, group, Place(group.rank(), group.size(), ep_size)
        self.blocks, self.whole = candidates.find(model)
        self._apart: set[str] = set()  # modules whose experts and shared MLPs need a sum each
        if self.blocks:
            self._rehearse()
        if not self.blocks:
            why = "; ".join(self._left_whole()) or "it has no tp_plan, and its layers have none of the usual names"
            raise ValueError(
                f"a {type(model).__name__} cannot be split across ranks: {why}. device_map spreads any model's layers."
            )
        self._check_sizes()
        self.cuts: dict[str, Cut] = {name: cut for block in self.blocks for name, cut in block.cuts(self.place).items()}

    def _rehearse(self) -> None:
        """Leave only the blocks that are right when split. Every rank rehearses the same ranks, and so agrees."""
        rehearsal = Rehearsal(self.model)
        for block in list(self.blocks):
            if block.path not in rehearsal.ran and _last_layer(block) not in rehearsal.ran:
                self._leave_whole([block], "text does not pass through it")
        while self.blocks:
            self._check_sizes()
            try:
                for place in self._unlike_places():
                    rehearsal.check(self.blocks, self._sums(), place)
                return
            except Fault as fault:
                kind = type(self.model.get_submodule(fault.path))
                if fault.path in self._sums() and all(block.path != fault.path for block in self.blocks):
                    self._apart |= {path for path, module in self.model.named_modules() if type(module) is kind}
                else:
                    alike = [block for block in self.blocks if type(block.module) is kind]
                    self._leave_whole(alike, str(fault))

    def _unlike_places(self) -> list[Place]:
        """The first rank, and of the others the last with each set of sizes: a rank's code knows nothing more."""
        places = [self.place._replace(rank=rank) for rank in range(self.place.size)]
        kinds = {(type(block), block.limit()[0], block.elements): block for block in self.blocks}.values()

        def sizes(place: Place) -> tuple[Any, ...]:
            cuts = [cut for block in kinds for cut in block.cuts(place).values()]
            return place.rank == 0, *((cut.width, len(cut.experts or ())) for cut in cuts)

        return list({sizes(place): place for place in places}.values())

    def _leave_whole(self, which: list[Block], reason: str) -> None:
        self.blocks = [block for block in self.blocks if block not in which]
        self.whole |= {block.path: reason for block in which}

    def _left_whole(self) -> list[str]:
        paths = defaultdict(set)
        for path, reason in self.whole.items():
            paths[reason].add(re.sub(r"\.\d+\b", ".*", path))
        return [f"{', '.join(sorted(names))} must stay whole, as {reason}" for reason, names in paths.items()]

    def _sums(self) -> dict[str, Block]:
        """The modules whose outputs are added up, each with its last block. Experts and shared MLPs have one sum."""
        mixtures = {_parent(block) for block in self.blocks if isinstance(block, Experts)} - self._apart
        return {
            _parent(block)
            if isinstance(block, Experts | Mlp) and _parent(block) in mixtures
            else _last_layer(block): block
            for block in self.blocks
        }

    def _check_sizes(self) -> None:
        _, size, ep_size = self.place
        mixtures = [block for block in self.blocks if isinstance(block, Experts)]
        inner = [block.limit() for block in mixtures]
        dense = [block.limit() for block in self.blocks if not isinstance(block, Experts)]
        count = min((block.count for block in mixtures), default=1)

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
        """Tell the modules their new sizes, and add the sums. All ranks must call it."""
        size = self.place.size
        notes = [f"this is one of {size} ranks: the sizes are of its slices and of what every rank holds whole"]
        for block in self.blocks:
            block.resize(block.module, self.place)
            cut, tensor = self.cuts[f"{block.path}.{block.output}"], block.module.get_parameter(block.output)
            last = self.model.get_submodule(_last_layer(block))
            if cut.experts is not None:
                if self.place.ep_size > 1:
                    last.register_forward_pre_hook(_OwnExperts(cut.experts.start, cut.experts.stop))
            else:
                if isinstance(cut, HeadsCut) and cut.order is not None:
                    last.register_forward_pre_hook(_Exchange(self.group, [len(run) for run in cut.shares]))
                    last.register_buffer("stored_inputs", cut.indices([cut.order], 0)[0].to(tensor.device), False)
                    notes.append("attention's last layer is in act-order, so the ranks exchange its inputs first")
                if last.in_features > cut.width:
                    last.register_forward_pre_hook(_Pad())
            if isinstance(tensor, QuantTensor) and tensor.spec.scheme.activation is not None and size > 1:
                notes.append(
                    "each rank scales its own part of o_proj's and down_proj's inputs, so they round differently"
                )
        for path in self._sums():
            # First, since other hooks must see the whole output.
            self.model.get_submodule(path).register_forward_hook(_Sum(self.group), prepend=True)

        record_notes(self.model, [*dict.fromkeys(notes), *self._left_whole()])
        for part in (self.model, self.model.base_model):
            update_state(part, sharded=True)
            vars(part)["save_pretrained"] = _refuse_saving
        _share_randomness(self.group, self.model.device)
        for sentence in self._left_whole():
            warnings.warn(f"on every rank, {sentence}.", stacklevel=3)


def _parent(block: Block) -> str:
    return block.path.rpartition(".")[0]


def _last_layer(block: Block) -> str:
    return f"{block.path}.{block.output}".rpartition(".")[0]


class _Sum(ShardHook):
    def __init__(self, group: Any) -> None:
        self.group = group

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):  # with the router's scores
            return collectives.summed(output[0], self.group), *output[1:]
        return collectives.summed(output, self.group)


class _Pad(ShardHook):
    def __call__(self, module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        return (collectives.padded(args[0], module.in_features),)


class _Exchange(ShardHook):
    """From the outputs of a rank's heads to the inputs that its columns multiply."""

    def __init__(self, group: Any, widths: list[int]) -> None:
        self.group, self.widths = group, widths

    def __call__(self, module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        whole = torch.cat(collectives.gathered(args[0], self.widths, self.group), -1)
        return (whole.index_select(-1, module.stored_inputs),)


class _OwnExperts(ShardHook):
    """Renumbers a rank's experts from 0, and leaves out the others."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop

    def __call__(self, module: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, ids, shares = args
        own = (ids >= self.start) & (ids < self.stop)
        # Our kernels skip an id that names no expert. Not all of transformers' float backends do.
        other = self.stop - self.start if moe.is_quantized(module) else 0
        return x, torch.where(own, ids - self.start, other), shares * own


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("this model holds one rank's slices, and cannot be saved. Start from the whole model.")


def _share_randomness(group: Any, device: torch.device) -> None:
    """Ranks that sampled different tokens would go on adding up parts of different texts, with no error."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator in generators:
        state = generator.get_state().to(device)
        dist.broadcast(state, dist.get_global_rank(group, 0), group=group)
        generator.set_state(state.cpu())
