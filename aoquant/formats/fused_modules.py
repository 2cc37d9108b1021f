"""The layers that vLLM builds from several of a checkpoint's modules, and looks up in a config by their own names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "query", "key", "value", "wq", "wk", "wv"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}
_EXPERT = re.compile(r"(.*?\bexperts)\..*")


def expert_layers(modules: Iterable[str]) -> dict[str, list[str]]:
    """Each MoE layer, such as `model.layers.0.mlp.experts`, with the modules in it."""
    found = defaultdict(list)
    for module in modules:
        if match := _EXPERT.fullmatch(module):
            found[match[1]].append(module)
    return dict(found)


def fused_name(module: str) -> str:
    """The name of the projection that a module is fused into, which may be itself."""
    parent, dot, name = module.rpartition(".")
    return parent + dot + _FUSED.get(name, name)


def fused_layers(modules: Iterable[str]) -> dict[str, list[str]]:
    """Each fused projection outside the experts, such as `model.layers.0.self_attn.qkv_proj`, with its modules."""
    found = defaultdict(list)
    for module in modules:
        if (fused := fused_name(module)) != module and not _EXPERT.fullmatch(module):
            found[fused].append(module)
    return dict(found)
