"""Tests for forward hooks, for code that runs a module's weights without calling it, or captures it in a graph."""

from collections.abc import Callable

from torch import nn

from aoquant.utils.compat.torch import hook_tables


class ShardHook:
    """The base class of the hooks of tensor and expert parallelism, such as the all-reduce."""


def is_shard_hook(hook: object) -> bool:
    return isinstance(hook, ShardHook)


def is_split(module: nn.Module) -> bool:
    """Whether it is sharded across ranks, so that its weights alone do not tell what it computes."""
    return any(
        is_shard_hook(hook) for part in module.modules() for table in hook_tables(part) for hook in table.values()
    )


def has_other_hook(module: nn.Module, *known: Callable[[object], bool]) -> bool:
    """Whether the module itself has a forward hook or pre-hook that passes none of the `known` tests."""
    return any(not any(test(hook) for test in known) for table in hook_tables(module) for hook in table.values())
