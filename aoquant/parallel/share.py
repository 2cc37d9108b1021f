"""One rank's share of a transformers model. It reads no values, so it serves a model that is yet to be loaded."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import accumulate, chain
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aoquant import experts, families
from aoquant.parallel import collectives, splits
from aoquant.parallel.cuts import Cut
from aoquant.report import record_notes
from aoquant.structure import SHARDED, float_class, foreign_type, require_whole
from aoquant.tensor import QuantTensor


class Share:
    """`cuts` says what to keep of each parameter that is split. Once they are in place, `connect` joins the ranks."""

    def __init__(self, model: Any, group: Any, ep_size: int = 1) -> None:
        check_family(getattr(model, "config", None), type(model))
        require_whole(model, "split again")
        self.model, self.group, self.ep_size = model, group, ep_size
        self.rank, self.size = group.rank(), group.size()
        self.cuts: dict[str, Cut] = {}
        self._heads: list[tuple[Any, int, int]] = []
        self._summed: list[nn.Module] = []

        plan = model.config.base_model_tp_plan or {}
        ends = [f"*{pattern}" for pattern, style in plan.items() if style.startswith("rowwise")]
        modules = dict(model.named_modules())
        blocks: list[tuple[Callable[[str, Any], None], str]] = []
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            planned = any(fnmatchcase(path, pattern) for pattern in ends)
            if name == "o_proj" and planned:
                blocks.append((self._attention, parent))
                self._summed.append(module)
            elif name == "down_proj" and (planned or families.SHARDED_MLPS.fullmatch(parent.rpartition(".")[2])):
                blocks.append((self._mlp, parent))
                if not hasattr(modules[parent.rpartition(".")[0]], "experts"):  # or it joins the experts' sum
                    self._summed.append(module)
            elif experts.follows_convention(float_class(module)):
                blocks.append((self._experts, path))
                self._summed.append(modules[parent])
        if not blocks:
            raise ValueError(f"the tp_plan of this {type(model).__name__} splits nothing. Use device_map instead.")
        for _, path in blocks:
            _check_block(path, modules[path])
        self._check_sizes({path: modules[path] for _, path in blocks})
        for split, path in blocks:
            split(path, modules[path])

    def _check_sizes(self, blocks: dict[str, Any]) -> None:
        heads = self.model.config.num_attention_heads
        dense, inner, counts = [], [], []
        for path, block in blocks.items():
            if hasattr(block, "o_proj"):
                dense.append((heads, f"{path} has {heads} heads"))
            elif isinstance(block.down_proj, nn.Linear):
                width = block.down_proj.in_features
                dense.append((splits.most_ranks(width), f"{path} is {width} wide"))
            else:
                count, _, width = block.down_proj.shape
                inner.append((splits.most_ranks(width), f"{path} has {count} experts that are {width} wide"))
                counts.append(count)

        def ep_sizes(size: int) -> list[int]:
            fitting = (ep for ep in range(1, min(counts, default=1) + 1) if size % ep == 0)
            return [ep for ep in fitting if all(size // ep <= most for most, _ in inner)]

        most, why = min(dense, default=(self.size, ""), key=lambda limit: limit[0])
        if self.size > most or not ep_sizes(self.size):
            works = [size for size in range(1, most + 1) if ep_sizes(size)]
            sizes = f"1 to {most}" if len(works) == most else ", ".join(map(str, works))
            why = why if self.size > most else min(inner)[1]
            raise ValueError(f"{why}, too few for {self.size} ranks. The values of tp_size that work are {sizes}.")
        if type(self.ep_size) is not int or self.ep_size not in ep_sizes(self.size):
            why = min(inner)[1] if inner else "the model has no experts"
            raise ValueError(
                f"ep_size={self.ep_size!r:.60} does not work on {self.size} ranks: {why}. "
                f"The values of ep_size that work are {', '.join(map(str, ep_sizes(self.size)))}."
            )

    def _attention(self, path: str, module: Any) -> None:
        heads, kv_heads = self.model.config.num_attention_heads, self.model.config.num_key_value_heads
        own, own_kv = splits.split_heads(heads, kv_heads, self.size)[self.rank]
        runs = [splits.scaled(run, module.head_dim) for run in (own, own_kv, own_kv)]
        widths = [count * module.head_dim for count in (heads, kv_heads, kv_heads)]
        self._inputs(path, module, "qkv_proj", ("q_proj", "k_proj", "v_proj"), widths, runs)
        self.cuts[f"{path}.o_proj.weight"] = Cut("columns", ((0, runs[0]),))
        self._heads.append((module, len(own), len(own_kv)))

    def _mlp(self, path: str, module: Any) -> None:
        width, down = module.down_proj.in_features, f"{path}.down_proj.weight"
        run = splits.split_width(width, self.size)[self.rank]
        self._inputs(path, module, "gate_up_proj", ("gate_proj", "up_proj"), [width] * 2, [run] * 2, down)
        self.cuts[down] = Cut("columns", ((0, run),), down)

    def _inputs(
        self,
        path: str,
        module: Any,
        fused: str,
        apart: tuple[str, ...],
        widths: list[int],
        runs: list[range],
        follows: str | None = None,
    ) -> None:
        if hasattr(module, fused):
            layers = {fused: tuple(zip(accumulate(widths, initial=0), runs, strict=False))}
        else:
            layers = {name: ((0, run),) for name, run in zip(apart, runs, strict=True)}
        for name, blocks in layers.items():
            for parameter, _ in getattr(module, name).named_parameters():
                self.cuts[f"{path}.{name}.{parameter}"] = Cut("rows", blocks, follows)

    def _experts(self, path: str, module: Any) -> None:
        (count, _, width), down = module.down_proj.shape, f"{path}.down_proj"
        team, member = divmod(self.rank, self.size // self.ep_size)
        own, run = splits.deal(count, self.ep_size)[team], splits.split_width(width, self.size // self.ep_size)[member]
        self.cuts[f"{path}.gate_up_proj"] = Cut("rows", ((0, run), (width, run)), down, own)
        self.cuts[down] = Cut("columns", ((0, run),), down, own)

    def connect(self) -> None:
        """Tell the modules their new sizes, and add the sums. All ranks must call it."""
        rounded = False
        for name, cut in self.cuts.items():
            path, _, parameter = name.rpartition(".")
            module = self.model.get_submodule(path)
            tensor = getattr(module, parameter)
            if parameter == "weight":
                module.out_features, module.in_features = tensor.shape
            if cut.axis == "rows":
                continue
            rounded |= isinstance(tensor, QuantTensor) and tensor.spec.scheme.activation is not None
            if cut.experts is not None:
                module.num_experts, module.intermediate_dim = len(cut.experts), cut.width
                if self.ep_size > 1:
                    module.register_forward_pre_hook(_OwnExperts(cut.experts.start, cut.experts.stop))
                continue
            if self.rank:
                module.bias = None
            if module.in_features > cut.width:
                module.register_forward_pre_hook(_pad)
        for module, heads, kv_heads in self._heads:
            module.num_key_value_groups = heads // kv_heads
            if hasattr(module, "qkv_proj"):  # it finds q, k and v by these two
                module.num_key_value_heads, module.config = kv_heads, _OwnHeads(module.config, heads)
        for module in self._summed:
            module.register_forward_hook(_Sum(self.group), prepend=True)  # others must see the whole output

        notes = [f"this is one of {self.size} ranks: the sizes are of its slices and of what every rank holds whole"]
        if rounded and self.size > 1:
            notes.append("each rank scales its own part of o_proj's and down_proj's inputs, so they round differently")
        record_notes(self.model, notes)
        for part in (self.model, self.model.base_model):
            vars(part).update({SHARDED: True, "save_pretrained": _refuse_saving})
        _share_randomness(self.group, self.model.device)


def check_family(config: Any, model_class: type | None = None) -> None:
    """A `tp_plan` does not say what a forward does between its layers, so only forwards that are tested are split."""
    kind = getattr(config, "model_type", None)
    own_code = model_class is not None and not model_class.__module__.startswith("transformers.")
    if kind not in families.SHARDED or own_code:
        raise ValueError(
            f"a {model_class.__name__ if model_class else f'{kind} model'} cannot be split across ranks. These of "
            f"transformers' own families can: {', '.join(families.SHARDED)}. device_map spreads any model's layers."
        )


def _check_block(path: str, block: nn.Module) -> None:
    for name, tensor in chain(block.named_parameters(), block.named_buffers()):
        what = foreign_type(tensor)
        if what or not families.SHARDED_TENSORS.fullmatch(name):
            raise ValueError(
                f"{path}.{name} cannot be split across ranks: it is {f'a {what}' if what else 'an addition'}, and only "
                "the model's own float or aoquant weights can. Merge any adapter first."
            )


class _Sum:
    def __init__(self, group: Any) -> None:
        self.group = group

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return collectives.summed(output, self.group)


def _pad(module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
    return (collectives.padded(args[0], module.in_features),)


class _OwnExperts:
    """Renumbers a rank's experts from 0, and leaves out the others."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop

    def __call__(self, module: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, ids, shares = args
        own = (ids >= self.start) & (ids < self.stop)
        # Our kernels skip an id that names no expert. Not all of transformers' float backends do.
        other = self.stop - self.start if experts.is_quantized(module) else 0
        return x, torch.where(own, ids - self.start, other), shares * own


class _OwnHeads:
    """A config with this rank's head count. A copy would miss later changes, such as of the attention backend."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)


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
