"""bitsandbytes' 4-bit format: NF4 or FP4 codes, high nibble first, with a scale for each block of the flat matrix.

With double quantization the scales are bytes through a second table, in blocks of their own, about an offset.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, ElementName
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import bits, compressed_tensors_writer, groups, known_keys
from aoquant.formats.base import Format, Writer
from aoquant.formats.module_tensors import FLOATS, FormatError, ModuleTensors, json_tensor
from aoquant.formats.quant_config import Settings

_TYPES: dict[str, ElementName] = {"nf4": "nf4", "fp4": "bnbfp4"}
_STATE = "weight.quant_state.bitsandbytes__"
_KEY = re.compile(r"(.*)\.(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))")
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_TABLE_ERROR = 2.0**-22  # releases differ in the last bit of FP4's values


class BitsAndBytes(Format):
    method = "bitsandbytes"
    suffixes = frozenset(
        {"weight", *(_STATE + kind for kind in _TYPES)}
        | {f"weight.{prefix}{name}" for prefix in ("", "nested_") for name in ("absmax", "quant_map")}
    )
    harmless = known_keys.BITSANDBYTES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.flag("load_in_8bit", default=False) or settings.flag("_load_in_8bit", default=False):
            raise settings.error("bitsandbytes' 8-bit layout is not read. Quantize the float checkpoint with 'int8wo'.")

    def split(self, key: str) -> tuple[str, str]:
        return (found[1], found[2]) if (found := _KEY.fullmatch(key)) else super().split(key)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        return list(_state(stored)[1]["shape"])

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        kind, state = _state(stored)
        if tuple(state["shape"]) != shape:
            raise stored.error(
                _STATE + kind, f"says that the shape is {state['shape']}, but the model needs {list(shape)}"
            )
        element, block, count = _TYPES[kind], state["blocksize"], math.prod(shape)
        layout = f"bitsandbytes' layout of {groups.describe(shape, 4, block)}"
        table = stored.take("weight.quant_map", (16,), FLOATS, layout)
        if (table - _table(element, table.device).to(table.dtype)).abs().max() > _TABLE_ERROR:
            raise stored.error("weight.quant_map", f"is not {kind}'s table of values, and no other is read.")
        # `bnb_4bit_quant_storage` may call the same bytes floats, which are then not numbers.
        pairs = stored.take_bytes("weight", -(-count // 2), layout)
        codes = bits.unpack(_swapped(pairs), 4, count).view(shape)
        # Blocks that cross rows become smaller groups that do not.
        size, scales = math.gcd(block, shape[-1]), _scales(stored, state, groups.count(count, block), layout)
        scales = scales.repeat_interleave(block // size)[: count // size]
        return Weight(Scheme(element, size), codes, scales.view(*shape[:-1], -1))


def _state(stored: ModuleTensors) -> tuple[str, dict[str, Any]]:
    kind = next((kind for kind in _TYPES if _STATE + kind in stored), "nf4")
    state = stored.take_json(_STATE + kind)
    shape, nested, offset = state.get("shape"), state.get("nested_blocksize", 256), state.get("nested_offset", 0.0)
    is_shape = isinstance(shape, list) and all(type(size) is int for size in shape)
    are_blocks = all(type(size) is int and size in _BLOCK_SIZES for size in (state.get("blocksize"), nested))
    is_offset = isinstance(offset, int | float) and abs(offset) < 2.0**127
    if not (is_shape and are_blocks and is_offset and state.get("quant_type") == kind):
        raise stored.error(_STATE + kind, f"does not describe a {kind} matrix: {state!s:.200}. It is damaged.")
    return kind, state


def _scales(stored: ModuleTensors, state: Mapping[str, Any], blocks: int, layout: str) -> Tensor:
    if "nested_offset" not in state:
        return stored.take("weight.absmax", (blocks,), FLOATS, layout)
    size = state.get("nested_blocksize", 256)
    codes = stored.take("weight.absmax", (blocks,), (torch.uint8,), layout)
    table = stored.take("weight.nested_quant_map", (256,), FLOATS, layout).float()
    outer = stored.take("weight.nested_absmax", (groups.count(blocks, size),), FLOATS, layout).float()
    return table[codes.int()] * outer.repeat_interleave(size)[:blocks] + state["nested_offset"]


def _table(element: ElementName, device: torch.device) -> Tensor:
    return ELEMENTS[element].decode(torch.arange(16, device=device), torch.float32)


def _swapped(pairs: Tensor) -> Tensor:
    return pairs << 4 | pairs >> 4


def why_not(spec: Spec) -> str | None:
    """Why the format cannot hold a weight, or None if it can."""
    if spec.scheme.element not in _TYPES.values() or spec.scheme.activation or spec.reordered:
        return "it holds only NF4 and its own FP4, without act-order"
    if _block_size(spec) not in _BLOCK_SIZES:
        return f"its {spec.in_features} inputs do not fill whole blocks"
    return None


def _block_size(spec: Spec) -> int:
    return math.gcd(spec.in_features, spec.scheme.group_size or _BLOCK_SIZES[-1])


class BitsAndBytesWriter(Writer):
    name = "bitsandbytes"
    scales_are_cast = False

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        super().__init__(specs, dtype, floats)
        for module, spec in specs.items():
            if reason := why_not(spec):
                remedy = compressed_tensors_writer.remedy(spec)
                raise FormatError(f"bitsandbytes cannot hold {module} ({spec.scheme}): {reason}. {remedy}")

    def _rejections(self) -> Iterator[str]:
        yield from super()._rejections()
        if small := next((module for module, spec in self.specs.items() if _block_size(spec) < 64), None):
            yield f"older releases of bitsandbytes have no blocks of 32, which {small} needs."

    def _config(self) -> dict[str, object]:
        return {
            "quant_method": BitsAndBytes.method,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": _kind(next(iter(self.specs.values())).scheme),
            "bnb_4bit_compute_dtype": str(self.dtype).removeprefix("torch."),
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "llm_int8_skip_modules": self.floats,
        }

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        size, kind = _block_size(self.specs[module]), _kind(weight.scheme)
        if size != weight.scheme.group_size:
            self._note_smaller_groups(size)
        dtype = str(self.dtype).removeprefix("torch.")
        state = {"quant_type": kind, "blocksize": size, "dtype": dtype, "shape": list(weight.codes.shape)}
        return {
            "weight": _swapped(bits.pack(weight.codes, 4, torch.uint8)).view(-1, 1),
            "weight.absmax": weight.regroup(size).scales.float().flatten(),
            "weight.quant_map": _table(weight.scheme.element, weight.codes.device),
            _STATE + kind: json_tensor(state),
        }


def _kind(scheme: Scheme) -> str:
    return next(kind for kind, element in _TYPES.items() if element == scheme.element)
