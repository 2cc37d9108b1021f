"""Kernel arguments: one declaration gives both the CUDA struct and the Python function that fills it by name."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}


class Struct:
    """A C struct. Each field is a type, or `(type, length)` for an array, and is zero unless it is given.

    A pointer is given as a tensor or None, an array as a sequence, and nested structs as the bytes from their `pack`.
    A "TensorMap" called `x_map` is not given: it is encoded from the fields `x` and `x_stride`.
    `uses` names the structs that its pointers point to.
    """

    declaration: str  # in CUDA C++

    def __init__(
        self, name: str = "Args", uses: tuple[Struct, ...] = (), /, **fields: str | tuple[str | Struct, int]
    ) -> None:
        self.name, self.fields = name, fields
        self._format, self._alignment = "", 1
        self._defaults: dict[str, object] = {}
        self._values: list[str] = []  # the Python expression of each item of the format
        nested, members = "".join(each.declaration for each in uses), ""
        for field, declared in fields.items():
            kind, length = (declared, 0) if isinstance(declared, str) else declared
            nested += kind.declaration if isinstance(kind, Struct) else ""
            members += f"  {kind.name if isinstance(kind, Struct) else kind} {field}{f'[{length}]' * bool(length)};\n"
            self._add(field, kind, length)
        self._align(self._alignment)
        self.size = struct.calcsize(self._format)
        self.declaration = f"{nested}struct {name} {{\n{members}}};\nstatic_assert(sizeof({name}) == {self.size});\n"

    def _add(self, field: str, kind: str | Struct, length: int) -> None:
        if isinstance(kind, Struct):
            code, alignment, values = f"{kind.size * length}s", kind._alignment, [field]
            self._defaults[field] = b""
        elif kind == "TensorMap":
            tensor = field.removesuffix("_map")
            code, alignment, values = "128s", 128, [f"_tensor_map({tensor}.data_ptr(), {tensor}_stride)"]
        else:
            pointer, items = kind.endswith("*"), [f"{field}[{i}]" for i in range(length)] or [field]
            scalar, zero = ("q", None) if pointer else (_SCALARS[kind], 0)
            code, alignment = scalar * len(items), struct.calcsize(scalar)
            values = [f"0 if {item} is None else {item}.data_ptr()" for item in items] if pointer else items
            self._defaults[field] = (zero,) * length if length else zero
        self._align(alignment)
        self._format += code
        self._values += values

    def _align(self, alignment: int) -> None:
        self._alignment = max(self._alignment, alignment)
        self._format += "x" * (-struct.calcsize(self._format) % alignment)

    def pack(self, **values: object) -> bytes:
        buffer = bytearray(self.size)
        self.filler(buffer, lambda: None, {})(**values)
        return bytes(buffer)

    def filler(
        self, buffer: Any, then: Callable[[], None], constants: Mapping[str, float], tensor_map: object = None
    ) -> Callable[..., None]:
        """A function that takes all fields but `constants` by name, writes the struct to `buffer`, and calls `then`."""
        if unknown := constants.keys() - self._defaults.keys():
            raise TypeError(f"{self.name} has no field {', '.join(sorted(unknown))}")
        return _generate(self, tuple(constants))(buffer, then, threading.Lock(), tensor_map, *constants.values())


@cache
def _generate(args: Struct, constants: tuple[str, ...]) -> Callable[..., Callable[..., None]]:
    """Generated code, as in `dataclasses`: a loop over the fields would double the host time of a launch."""
    parameters = ", ".join(f"{name}={zero!r}" for name, zero in args._defaults.items() if name not in constants)
    scope: dict[str, Any] = {"_pack_into": struct.Struct(args._format).pack_into}
    code = f"""
def make(_buffer, _then, _lock, _tensor_map, {", ".join(constants)}):
    def launch(*, {parameters}):
        with _lock:  # the driver reads the buffer with the GIL released
            _pack_into(_buffer, 0, {", ".join(args._values)})
            _then()
    return launch"""
    exec(code, scope)
    return scope["make"]
