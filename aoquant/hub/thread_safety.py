"""Thread safety for transformers' loader.

While it builds a model, transformers changes torch's default dtype and switches `tie_weights` off, for the whole
process. Two builds that overlap restore each other's changes, which then stay. So building and tying hold one lock,
whoever calls them, and aoquant's own loads set the dtype for their thread alone. Reading weights needs no lock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils

from aoquant.utils.compat import patch
from aoquant.utils.compat.transformers import FINALIZE_LOADING, READ_CONFIG

BUILDING = threading.RLock()


class _ThreadState(threading.local):
    own_load = False  # whether the next model that this thread builds is for aoquant to fill
    dtype: torch.dtype | None = None  # this thread's default, while it builds that model
    config: tuple[Path, dict[str, str]] | None = None  # the last config file that it read, and each setting's repr


_thread = _ThreadState()
_process_dtype = torch.get_default_dtype
_global_dtype: Any = getattr(modeling_utils, "local_torch_dtype", None)
_read_config: Any = getattr(getattr(PreTrainedConfig, READ_CONFIG, None), "__func__", None)


def expect_own_load() -> None:
    _thread.own_load = True


def cast_legacy_parameters(model: nn.Module) -> None:
    """Cast parameters made by `torch.Tensor(size)`, which bypasses torch's modes and so this thread's dtype."""
    with BUILDING:
        for parameter in model.parameters():
            if _thread.dtype and not parameter.is_meta and parameter.dtype == _process_dtype():
                parameter.data = parameter.data.to(_thread.dtype)


def config_is_stale(path: Path, config: Any) -> bool:
    """Whether a setting in the file has changed since this thread made `config` of it."""
    last, _thread.config = _thread.config, None
    if last is None or last[0] != path.absolute():
        return False
    now, used = _read_config(PreTrainedConfig, path), config.to_dict()
    return any(last[1].get(key) != repr(now.get(key)) and used.get(key) != now.get(key) for key in {*last[1], *now})


class _ThreadDtype(TorchFunctionMode):
    """A mode that casts each tensor which has the process's default dtype only because no argument gave it one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        defaulted = isinstance(out, Tensor) and out.dtype == _process_dtype() and func is not Tensor.float
        return out.to(_thread.dtype) if defaulted and not _gives_dtype([*args, *(kwargs or {}).values()]) else out


def _gives_dtype(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_gives_dtype, value))
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, torch.dtype) or hasattr(value, "__array__")


@contextmanager
def _local_torch_dtype(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Iterator[None]:
    """A thread-local replacement for the context that transformers enters first whenever it builds a model."""
    outer, own, _thread.own_load = _thread.dtype, _thread.own_load, False
    with BUILDING:
        if outer is None and not (own and dtype.is_floating_point):
            with _global_dtype(dtype, *args, **kwargs):
                yield
            return
        _thread.dtype = dtype
        try:
            if outer is not None:
                yield
                return
            torch.get_default_dtype = lambda: _thread.dtype or _process_dtype()
            with _ThreadDtype():
                yield
        finally:
            _thread.dtype = outer
            if outer is None:
                torch.get_default_dtype = _process_dtype


def _with_lock(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with BUILDING:
            return function(*args, **kwargs)

    return locked


def _remember_config(cls: type, json_file: Any) -> dict[str, Any]:
    settings = _read_config(cls, json_file)
    if isinstance(settings, dict):
        _thread.config = Path(json_file).absolute(), {key: repr(value) for key, value in settings.items()}
    return settings


_RISK = "loading models in several threads at once is not safe"
patch(modeling_utils, "local_torch_dtype", lambda _: _local_torch_dtype, _RISK)
patch(PreTrainedModel, "init_weights", _with_lock, _RISK)
patch(PreTrainedModel, FINALIZE_LOADING, _with_lock, _RISK)
patch(PreTrainedConfig, READ_CONFIG, lambda _: _remember_config, "a config that changes during a load goes unnoticed")
