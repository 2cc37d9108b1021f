"""The parts of a model that might be split: layers that widen, and one that narrows again.

These are guesses from names and sizes. `rehearsal` finds out which of them hold.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fnmatch import translate
from itertools import accumulate, chain
from typing import Any, NamedTuple

from torch import nn

from aoquant.models.structure import float_class, foreign_type
from aoquant.nn import moe
from aoquant.parallel import splits
from aoquant.parallel.cuts import Cut, HeadsCut

# For layers on which a `tp_plan` is silent, as it is on gpt-oss's attention and on most shared experts.
_USUAL_PLAN = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"), "colwise"),
    **dict.fromkeys(("q_b_proj", "kv_b_proj"), "colwise"),  # latent attention
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
}
_BY_KV_HEADS, _FUSED_QKV, _BY_HEADS = ("k_proj", "v_proj"), "qkv_proj", ("sinks",)


class Place(NamedTuple):
    rank: int
    size: int
    ep_size: int


class Block(ABC):
    """`inputs` and `output` name its matrices. Making one raises `Unfit` if their sizes do not go together."""

    def __init__(self, path: str, module: Any, inputs: list[str], output: str) -> None:
        self.path, self.module, self.inputs, self.output = path, module, inputs, output

    @property
    def elements(self) -> int:
        return sum(self.module.get_parameter(name).numel() for name in (*self.inputs, self.output))

    @abstractmethod
    def limit(self) -> tuple[int, str]:
        """The most ranks that it can be split across, and why."""

    @abstractmethod
    def cuts(self, place: Place) -> dict[str, Cut]:
        """By each parameter's name in the model."""

    def resize(self, module: Any, place: Place) -> None:
        """Tell the block's module, or a copy of it, that it now holds a rank's slices."""
        for name in (*self.inputs, self.output):
            layer = getattr(module, name.removesuffix(".weight"))
            layer.out_features, layer.in_features = layer.weight.shape
        if place.rank:
            layer.bias = None

    def _with_biases(self, cuts: Mapping[str, Cut]) -> dict[str, Cut]:
        biases = {name.removesuffix("weight") + "bias": cuts[name] for name in self.inputs}
        present = dict(self.module.named_parameters())
        return {f"{self.path}.{name}": cut for name, cut in {**cuts, **biases}.items() if name in present}

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.module.get_parameter(name).shape


class Unfit(Exception):
    """Why a block must stay whole."""


class Attention(Block):
    part = 0.0  # see `HeadsCut`

    def __init__(self, path: str, module: Any, inputs: list[str], output: str, config: Any) -> None:
        super().__init__(path, module, inputs, output)
        queries = getattr(module, "num_key_value_groups", 1)
        if "k_proj.weight" in inputs and getattr(module, "head_dim", None):  # a model's layers may differ
            self.heads = self._shape("k_proj.weight")[0] // module.head_dim * queries
        else:
            self.heads = getattr(config, "num_attention_heads", 0)
        self.kv_heads = self.heads // queries
        sizes = [(self._shape(name)[0], sum(self._counts(name, self.heads, self.kv_heads))) for name in inputs]
        if not self.kv_heads or any(width % count for width, count in [*sizes, (self._shape(output)[1], self.heads)]):
            raise Unfit("its layers are not made of whole heads")

    @staticmethod
    def _counts(name: str, heads: Any, kv_heads: Any) -> list[Any]:
        layer = name.removesuffix(".weight")
        return [heads, kv_heads, kv_heads] if layer == _FUSED_QKV else [kv_heads if layer in _BY_KV_HEADS else heads]

    def limit(self) -> tuple[int, str]:
        return self.heads, f"{self.path} has {self.heads} heads"

    def cuts(self, place: Place) -> dict[str, Cut]:
        dealt = splits.split_heads(self.heads, self.kv_heads, place.size)
        own, own_kv = dealt[place.rank]
        cuts: dict[str, Cut] = {name: Cut("rows", ((0, own),)) for name in _BY_HEADS}
        for name in self.inputs:
            counts = self._counts(name, self.heads, self.kv_heads)
            size = self._shape(name)[0] // sum(counts)
            runs = zip(accumulate(counts, initial=0), self._counts(name, own, own_kv), strict=False)
            cuts[name] = Cut("rows", tuple((start * size, splits.scaled(run, size)) for start, run in runs))
        shares = tuple(splits.scaled(run, self._shape(self.output)[1] // self.heads) for run, _ in dealt)
        own_inputs = ((0, shares[place.rank]),)
        cuts[self.output] = HeadsCut("columns", own_inputs, shares=shares, part=self.part, rank=place.rank)
        return self._with_biases(cuts)

    def resize(self, module: Any, place: Place) -> None:
        super().resize(module, place)
        heads, kv_heads = map(len, splits.split_heads(self.heads, self.kv_heads, place.size)[place.rank])
        counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        counts["num_key_value_groups"] = heads // kv_heads
        vars(module).update({name: count for name, count in counts.items() if name in vars(module)})
        if hasattr(module, _FUSED_QKV) and hasattr(module, "config"):  # it finds q, k and v by the config's count
            module.config = _OwnHeads(module.config, heads)


class Mlp(Block):
    def __init__(self, path: str, module: Any, inputs: list[str], output: str) -> None:
        super().__init__(path, module, inputs, output)
        self.width = self._shape(output)[1]
        if any(self._shape(name)[0] not in (self.width, 2 * self.width) for name in inputs):
            raise Unfit("its layers differ in width")

    def limit(self) -> tuple[int, str]:
        return splits.most_ranks(self.width), f"{self.path} is {self.width} wide"

    def cuts(self, place: Place) -> dict[str, Cut]:
        run, down = splits.split_width(self.width, place.size)[place.rank], f"{self.path}.{self.output}"
        cuts = {self.output: Cut("columns", ((0, run),), down)}
        for name in self.inputs:
            cuts[name] = Cut("rows", tuple((start, run) for start in range(0, self._shape(name)[0], self.width)), down)
        return self._with_biases(cuts)


class Experts(Block):
    """A module with transformers' experts interface, whose flags say how to read its stacks."""

    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module, [moe.first_name(module)], "down_proj")
        known = {name + suffix for name in (*self.inputs, self.output) for suffix in ("", "_bias")}
        own = {name for name, _ in module.named_parameters()}
        if own - known or not own >= {*self.inputs, self.output} or getattr(module, "has_post_expert_norm", False):
            raise Unfit("its experts are more than two matrices and their biases")
        self.count, *matrix = self._shape(self.output)
        self.outputs, self.width = matrix[::-1] if module.is_transposed else matrix

    def limit(self) -> tuple[int, str]:
        return splits.most_ranks(self.width), f"{self.path} has {self.count} experts that are {self.width} wide"

    def cuts(self, place: Place) -> dict[str, Cut]:
        module, down, members = self.module, f"{self.path}.{self.output}", place.size // place.ep_size
        team, member = divmod(place.rank, members)
        own, run = splits.deal(self.count, place.ep_size)[team], splits.split_width(self.width, members)[member]
        halves = module.has_gate and module.is_concatenated
        runs, unit = ((0, run), (self.width, run))[: 1 + halves], 1 + (module.has_gate and not halves)
        first = f"{self.path}.{self.inputs[0]}"
        cuts = {first: Cut("rows", runs, down, own, unit, module.is_transposed)}
        cuts[down] = Cut("columns", ((0, run),), down, own, transposed=module.is_transposed)
        if module.has_bias:
            cuts[f"{first}_bias"] = Cut("rows", runs, down, own, unit)
            cuts[f"{down}_bias"] = Cut("rows", ((0, range(self.outputs)),), experts=own)
        return cuts

    def resize(self, module: Any, place: Place) -> None:
        module.num_experts, *matrix = module.down_proj.shape
        width = matrix[not module.is_transposed]
        vars(module).update(dict.fromkeys(vars(module).keys() & {"intermediate_dim", "intermediate_size"}, width))
        if module.has_bias and place.rank % (place.size // place.ep_size):
            module.down_proj_bias.data.zero_()


def find(model: nn.Module) -> tuple[list[Block], dict[str, str]]:
    """A model's blocks in order, and by path the reason for each that must stay whole."""
    modules = dict(model.named_modules())
    plan: dict[str, str] = {}
    for module in modules.values():
        if hasattr(module, "base_model_prefix"):
            plan |= getattr(module.config, "base_model_tp_plan", None) or {}  # type: ignore[arg-type]
    styles = [(re.compile(translate(f"*.{glob}")), style) for glob, style in chain(plan.items(), _USUAL_PLAN.items())]

    def planned(path: str, module: nn.Module, kind: str) -> Iterator[str]:
        for name, child in module.named_children():
            style = next((style for pattern, style in styles if pattern.match(f".{path}.{name}")), "")
            if kind in style and "embedding" not in style and any(isinstance(m, nn.Linear) for m in child.modules()):
                yield name

    blocks: list[Block] = []
    whole: dict[str, str] = {}
    for path, module in modules.items():
        try:
            if moe.follows_convention(float_class(module)):
                _check_tensors(path, module, None)
                blocks.append(Experts(path, module))
            elif (outputs := list(planned(path, module, "rowwise"))) and (
                inputs := list(planned(path, module, "colwise"))
            ):
                blocks.append(_dense(path, module, inputs, outputs, getattr(module, "config", model.config)))
        except Unfit as reason:
            whole[path] = str(reason)
    attention = [block for block in blocks if isinstance(block, Attention)]
    last_layers = sum(block.module.get_parameter(block.output).numel() for block in attention)
    part = last_layers / max(1, sum(block.elements for block in blocks))
    for block in attention:
        block.part = part
    return blocks, whole


def is_plain_linear(module: nn.Module) -> bool:
    return float_class(module).forward is nn.Linear.forward


def _dense(path: str, module: nn.Module, inputs: list[str], outputs: list[str], config: Any) -> Block:
    for name in (*inputs, *outputs):
        _check_tensors(f"{path}.{name}", getattr(module, name), ("weight", "bias"))
    if len(outputs) > 1 or not all(is_plain_linear(getattr(module, name)) for name in (*inputs, *outputs)):
        raise Unfit("it does not end in one plain linear layer, fed by others")
    *first, last = (f"{name}.weight" for name in (*inputs, *outputs))
    if re.search("Attention|Attn|MLA", type(module).__name__) or hasattr(module, "num_key_value_groups"):
        return Attention(path, module, first, last, config)
    return Mlp(path, module, first, last)


def _check_tensors(path: str, module: nn.Module, allowed: tuple[str, ...] | None) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers() if allowed else ()):
        what = foreign_type(tensor)
        if what or (allowed and name not in allowed):
            raise ValueError(
                f"{path}.{name} cannot be split across ranks: it is {f'a {what}' if what else 'an addition'}, and only "
                "the model's own float or aoquant weights can. Merge any adapter first."
            )


class _OwnHeads:
    """A config with this rank's head count. A copy would miss later changes, such as of the attention backend."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)
