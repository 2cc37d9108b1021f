"""A snapshot of a model, which tells in a fraction of a millisecond whether the model has changed since.

Graphs hold a model's addresses and the prefix cache holds its results, so each call must ask. Walking the modules
takes several milliseconds; instead the snapshot keeps their own dicts, and compares them with loops that run in C.
"""

from __future__ import annotations

import weakref
from itertools import chain, filterfalse
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.torch import (
    GLOBAL_HOOK_TABLES,
    hook_tables,
    own_buffers,
    own_modules,
    own_parameters,
    version_of,
)

_TOP_SETTINGS = ("training", "forward", "peft_config", "config")  # the model's other attributes change nothing
_NOTES = ("rope_deltas",)  # attributes in which `generate` keeps something of its last call
_SMALL = 1 << 16  # elements


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOK_TABLES)


def _tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [own_modules(module), own_parameters(module), own_buffers(module), *hook_tables(module)]


def _text_modules(model: Any) -> list[nn.Module]:
    """Towers are left out. They always run their own code, and some add hooks or attributes when they first do."""
    body = model.base_model
    if body is model or not hasattr(body, "language_model"):
        return list(model.modules())
    towers = {*body.modules()} - {body, *body.language_model.modules()}
    return [module for module in model.modules() if module not in towers]


class Snapshot:
    """It keeps the model's parts alive, but not the model itself."""

    def __init__(self, model: Any) -> None:
        modules = _text_modules(model)
        self._submodules, self._model = modules[1:], weakref.ref(model)
        self._classes = list({type(module) for module in modules})
        self._settings = [*map(vars, self._submodules), vars(model.config), vars(model.config.get_text_config())]
        self._notes = [(index, name) for index, each in enumerate(self._settings) for name in _NOTES if name in each]
        tables = [*chain.from_iterable(map(_tables, modules)), *GLOBAL_HOOK_TABLES]
        self._tables, self._empty_tables = list(filter(None, tables)), list(filterfalse(None, tables))
        self._owners: list[Tensor] = []  # tensor subclasses, once for each of their inner tensors
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        floats = [each.detach() for each in model.parameters() if type(each) is nn.Parameter and not each.is_meta]
        self._small = [each.view(-1) for each in floats if each.numel() <= _SMALL and each.is_contiguous()]
        self._columns = [each[..., 0] for each in floats if each.numel() > _SMALL]
        for tensor in chain(model.parameters(), model.buffers()):
            self._add(tensor)
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self.accept_settings()
        self._saved_objects, self._saved_addresses = self._objects(), self._addresses()
        self._saved_versions = self._versions()
        self._saved_values: Tensor | None = None

    def same_structure(self) -> bool:
        """Whether the model has the same modules, settings and hooks, and its tensors are where they were."""
        objects = self._objects()
        if any(self._empty_tables) or len(objects) != len(self._saved_objects):
            return False
        if not all(map(is_, objects, self._saved_objects)):
            return False
        for index, name in self._notes:
            self._saved_settings[index][name] = self._settings[index].get(name)
        try:
            return self._settings == self._saved_settings and self._addresses() == self._saved_addresses
        except (RuntimeError, ValueError):  # an attribute holds another tensor or array, which has no truth value
            return False

    def accept_settings(self) -> None:
        """Take the modules' plain attributes as they are now. Some models' forward passes keep notes in them."""
        self._saved_settings = [dict(settings) for settings in self._settings]

    def same_versions(self) -> bool:
        """Whether no write to any tensor has been counted."""
        return self._versions() == self._saved_versions

    def same_values(self) -> bool:
        """Whether the float weights hold what they held when this was last asked. It waits for the device.

        torch does not count writes through `.data`. This reads small weights whole, and the first column of the others.
        """
        before = self._saved_values
        # A `cat` of contiguous tensors is one kernel.
        columns = [column.flatten().contiguous() for column in self._columns]
        self._saved_values = torch.cat([*self._small, *columns]).view(torch.uint8)
        return before is not None and before.equal(self._saved_values)

    def _add(self, tensor: Any) -> None:
        if not hasattr(tensor, "__tensor_flatten__"):
            return self._tensors.append(tensor)
        for name in tensor.__tensor_flatten__()[0]:
            self._owners.append(tensor)
            self._names.append(name)
            self._add(getattr(tensor, name))

    def _objects(self) -> list[object]:
        return [
            *chain.from_iterable(map(dict.values, self._tables)),
            *map(type, self._submodules),
            *map(attrgetter("forward"), self._classes),
            *map(vars(self._model()).get, _TOP_SETTINGS),
            *map(getattr, self._owners, self._names),
        ]

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def _versions(self) -> list[int]:
        return [QuantTensor.overwrites, *map(version_of, self._counted)]
