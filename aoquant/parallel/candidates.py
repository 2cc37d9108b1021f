"""The blocks that tensor parallelism might shard: column-parallel layers followed by a row-parallel one.

These are guesses from names and sizes. `dry_run` finds out which of them hold.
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
_FALLBACK = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"), "colwise"),
    **dict.fromkeys(("q_b_proj", "kv_b_proj"), "colwise"),  # latent attention
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
}
_BY_KV_HEADS, _FUSED_QKV, _BY_HEADS = ("k_proj", "v_proj"), "qkv_proj", ("sinks",)


class ParallelConfig(NamedTuple):
    rank: int
    tp_size: int
    ep_size: int


class Block(ABC):
    """A shardable block. `inputs` names its column-parallel weights and `output` its row-parallel one."""

    def __init__(self, path: str, module: Any, inputs: list[str], output: str) -> None:
        self.path, self.module, self.inputs, self.output = path, module, inputs, output

    @property
    def elements(self) -> int:
        return sum(self.module.get_parameter(name).numel() for name in (*self.inputs, self.output))

    @abstractmethod
    def limit(self) -> tuple[int, str]:
        """The largest tp_size that it can be sharded over, and why."""

    @abstractmethod
    def cuts(self, parallel: ParallelConfig) -> dict[str, Cut]:
        """This rank's shard of each parameter, by the parameter's name in the model."""

    def resize(self, module: Any, parallel: ParallelConfig) -> None:
        """Tell the block's module, or a copy of it, that it now holds one rank's shards."""
        for name in (*self.inputs, self.output):
            layer = getattr(module, name.removesuffix(".weight"))
            layer.out_features, layer.in_features = layer.weight.shape
        if parallel.rank:
            layer.bias = None

    def _with_biases(self, cuts: Mapping[str, Cut]) -> dict[str, Cut]:
        biases = {name.removesuffix("weight") + "bias": cuts[name] for name in self.inputs}
        present = dict(self.module.named_parameters())
        return {f"{self.path}.{name}": cut for name, cut in {**cuts, **biases}.items() if name in present}

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.module.get_parameter(name).shape


class NotShardable(Exception):
    """The reason that a block must be replicated on every rank, such as sizes that do not go together."""


class Attention(Block):
    fraction = 0.0  # see `HeadsCut`

    def __init__(self, path: str, module: Any, inputs: list[str], output: str, config: Any) -> None:
        super().__init__(path, module, inputs, output)
        group = getattr(module, "num_key_value_groups", 1)
        if "k_proj.weight" in inputs and getattr(module, "head_dim", None):  # a model's layers may differ
            self.num_heads = self._shape("k_proj.weight")[0] // module.head_dim * group
        else:
            self.num_heads = getattr(config, "num_attention_heads", 0)
        self.num_kv_heads = self.num_heads // group
        sizes = [(self._shape(name)[0], sum(self._counts(name, self.num_heads, self.num_kv_heads))) for name in inputs]
        if not self.num_kv_heads or any(n % heads for n, heads in [*sizes, (self._shape(output)[1], self.num_heads)]):
            raise NotShardable("its projections' sizes are not multiples of the number of heads")

    @staticmethod
    def _counts(name: str, heads: Any, kv_heads: Any) -> list[Any]:
        layer = name.removesuffix(".weight")
        return [heads, kv_heads, kv_heads] if layer == _FUSED_QKV else [kv_heads if layer in _BY_KV_HEADS else heads]

    def limit(self) -> tuple[int, str]:
        return self.num_heads, f"{self.path} has {self.num_heads} heads"

    def cuts(self, parallel: ParallelConfig) -> dict[str, Cut]:
        by_rank = splits.split_heads(self.num_heads, self.num_kv_heads, parallel.tp_size)
        own, own_kv = by_rank[parallel.rank]
        cuts: dict[str, Cut] = {name: Cut("rows", ((0, own),)) for name in _BY_HEADS}
        for name in self.inputs:
            counts = self._counts(name, self.num_heads, self.num_kv_heads)
            head_dim = self._shape(name)[0] // sum(counts)
            runs = zip(accumulate(counts, initial=0), self._counts(name, own, own_kv), strict=False)
            cuts[name] = Cut("rows", tuple((start * head_dim, splits.scaled(run, head_dim)) for start, run in runs))
        ranges = tuple(splits.scaled(run, self._shape(self.output)[1] // self.num_heads) for run, _ in by_rank)
        own_inputs = ((0, ranges[parallel.rank]),)
        cuts[self.output] = HeadsCut("columns", own_inputs, ranges=ranges, fraction=self.fraction, rank=parallel.rank)
        return self._with_biases(cuts)

    def resize(self, module: Any, parallel: ParallelConfig) -> None:
        super().resize(module, parallel)
        by_rank = splits.split_heads(self.num_heads, self.num_kv_heads, parallel.tp_size)
        heads, kv_heads = map(len, by_rank[parallel.rank])
        counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        counts["num_key_value_groups"] = heads // kv_heads
        vars(module).update({name: count for name, count in counts.items() if name in vars(module)})
        if hasattr(module, _FUSED_QKV) and hasattr(module, "config"):  # it finds q, k and v by the config's count
            module.config = _LocalHeadsConfig(module.config, heads)


class Mlp(Block):
    def __init__(self, path: str, module: Any, inputs: list[str], output: str) -> None:
        super().__init__(path, module, inputs, output)
        self.inner_size = self._shape(output)[1]
        if any(self._shape(name)[0] not in (self.inner_size, 2 * self.inner_size) for name in inputs):
            raise NotShardable("its projections differ in intermediate size")

    def limit(self) -> tuple[int, str]:
        return splits.max_ranks(self.inner_size), f"{self.path} has intermediate size {self.inner_size}"

    def cuts(self, parallel: ParallelConfig) -> dict[str, Cut]:
        run = splits.split_features(self.inner_size, parallel.tp_size)[parallel.rank]
        down = f"{self.path}.{self.output}"
        cuts = {self.output: Cut("columns", ((0, run),), down)}
        for name in self.inputs:
            starts = range(0, self._shape(name)[0], self.inner_size)
            cuts[name] = Cut("rows", tuple((start, run) for start in starts), down)
        return self._with_biases(cuts)


class Experts(Block):
    """Fused MoE experts with transformers' experts interface, whose flags say how to read the stacked weights."""

    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module, [moe.first_name(module)], "down_proj")
        known = {name + suffix for name in (*self.inputs, self.output) for suffix in ("", "_bias")}
        own = {name for name, _ in module.named_parameters()}
        if own - known or not own >= {*self.inputs, self.output} or getattr(module, "has_post_expert_norm", False):
            raise NotShardable("its experts have parameters or norms besides two projections and their biases")
        self.num_experts, *matrix = self._shape(self.output)
        self.hidden_size, self.inner_size = matrix[::-1] if module.is_transposed else matrix

    def limit(self) -> tuple[int, str]:
        why = f"{self.path} has {self.num_experts} experts of intermediate size {self.inner_size}"
        return splits.max_ranks(self.inner_size), why

    def cuts(self, parallel: ParallelConfig) -> dict[str, Cut]:
        module, down, moe_tp_size = self.module, f"{self.path}.{self.output}", parallel.tp_size // parallel.ep_size
        ep_rank, moe_tp_rank = divmod(parallel.rank, moe_tp_size)
        own = splits.partition(self.num_experts, parallel.ep_size)[ep_rank]
        run = splits.split_features(self.inner_size, moe_tp_size)[moe_tp_rank]
        halves = module.has_gate and module.is_concatenated
        runs, unit = ((0, run), (self.inner_size, run))[: 1 + halves], 1 + (module.has_gate and not halves)
        first = f"{self.path}.{self.inputs[0]}"
        cuts = {first: Cut("rows", runs, down, own, unit, module.is_transposed)}
        cuts[down] = Cut("columns", ((0, run),), down, own, transposed=module.is_transposed)
        if module.has_bias:
            cuts[f"{first}_bias"] = Cut("rows", runs, down, own, unit)
            cuts[f"{down}_bias"] = Cut("rows", ((0, range(self.hidden_size)),), experts=own)
        return cuts

    def resize(self, module: Any, parallel: ParallelConfig) -> None:
        module.num_experts, *matrix = module.down_proj.shape
        size = matrix[not module.is_transposed]
        vars(module).update(dict.fromkeys(vars(module).keys() & {"intermediate_dim", "intermediate_size"}, size))
        if module.has_bias and parallel.rank % (parallel.tp_size // parallel.ep_size):
            module.down_proj_bias.data.zero_()


def find(model: nn.Module) -> tuple[list[Block], dict[str, str]]:
    """A model's shardable blocks in order, and by path the reason for each block that must be replicated."""
    modules = dict(model.named_modules())
    plan: dict[str, str] = {}
    for module in modules.values():
        if hasattr(module, "base_model_prefix"):
            plan |= getattr(module.config, "base_model_tp_plan", None) or {}  # type: ignore[arg-type]
    styles = [(re.compile(translate(f"*.{glob}")), style) for glob, style in chain(plan.items(), _FALLBACK.items())]

    def planned(path: str, module: nn.Module, kind: str) -> Iterator[str]:
        for name, child in module.named_children():
            style = next((style for pattern, style in styles if pattern.match(f".{path}.{name}")), "")
            if kind in style and "embedding" not in style and any(isinstance(m, nn.Linear) for m in child.modules()):
                yield name

    blocks: list[Block] = []
    replicated: dict[str, str] = {}
    for path, module in modules.items():
        try:
            if moe.follows_convention(float_class(module)):
                _check_tensors(path, module, None)
                blocks.append(Experts(path, module))
            elif (outputs := list(planned(path, module, "rowwise"))) and (
                inputs := list(planned(path, module, "colwise"))
            ):
                blocks.append(_dense(path, module, inputs, outputs, getattr(module, "config", model.config)))
        except NotShardable as reason:
            replicated[path] = str(reason)
    attention = [block for block in blocks if isinstance(block, Attention)]
    o_proj_elements = sum(block.module.get_parameter(block.output).numel() for block in attention)
    fraction = o_proj_elements / max(1, sum(block.elements for block in blocks))
    for block in attention:
        block.fraction = fraction
    return blocks, replicated


def is_plain_linear(module: nn.Module) -> bool:
    return float_class(module).forward is nn.Linear.forward


def _dense(path: str, module: nn.Module, inputs: list[str], outputs: list[str], config: Any) -> Block:
    for name in (*inputs, *outputs):
        _check_tensors(f"{path}.{name}", getattr(module, name), ("weight", "bias"))
    if len(outputs) > 1 or not all(is_plain_linear(getattr(module, name)) for name in (*inputs, *outputs)):
        raise NotShardable("it is not made of plain column-parallel linear layers and one row-parallel one")
    *first, last = (f"{name}.weight" for name in (*inputs, *outputs))
    if re.search("Attention|Attn|MLA", type(module).__name__) or hasattr(module, "num_key_value_groups"):
        return Attention(path, module, first, last, config)
    return Mlp(path, module, first, last)


def _check_tensors(path: str, module: nn.Module, allowed: tuple[str, ...] | None) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers() if allowed else ()):
        what = foreign_type(tensor)
        if what or (allowed and name not in allowed):
            raise ValueError(
                f"{path}.{name} cannot be split across ranks: it is {f'a {what}' if what else 'an extra tensor'}, and "
                "only the model's own float or aoquant weights can. Merge any adapter first."
            )


class _LocalHeadsConfig:
    """A config with this rank's head count. A copy would miss later changes, such as of the attention backend."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        if name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)
