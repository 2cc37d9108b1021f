"""The kinds of forward hooks, for code that runs a module's weights without calling it, or records its calls."""

from collections.abc import Callable

from torch import nn

from aoquant.utils.compat.torch import hook_tables


class ShardHook:
    """The base of the hooks through which a rank's slice of a module works with the other ranks."""


def is_shard_hook(hook: object) -> bool:
    return isinstance(hook, ShardHook)


def is_split(module: nn.Module) -> bool:
    """Whether it exchanges values with other ranks, so that its weights do not tell all that it does."""
    return any(
        is_shard_hook(hook) for part in module.modules() for table in hook_tables(part) for hook in table.values()
    )


def has_other_hook(module: nn.Module, *known: Callable[[object], bool]) -> bool:
    """Whether the module itself has a forward hook or pre-hook that passes none of the `known` tests."""
    return any(not any(test(hook) for test in known) for table in hook_tables(module) for hook in table.values())
