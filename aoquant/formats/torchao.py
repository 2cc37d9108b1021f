"""The reader of torchao's own safetensors, where a `Weight` holds their values exactly.

The tensor subclass at `proj.weight` is stored as its parts, `proj._weight_qdata` and so on. The header's metadata has
its class and attributes as JSON, under `proj.weight`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups, known_keys, nvfp4
from aoquant.formats.base import Format
from aoquant.formats.module_tensors import FLOATS, FormatError, ModuleTensors

_PARTS = ("qdata", "scale", "zero_point", "per_tensor_scale", "scale_and_zero", "act_pre_scale")
_STATIC = ("act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale")
_KEY = re.compile(rf"(.*)\._(\w+?)_({'|'.join((*_PARTS, *_STATIC))})")
_READ = ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor", "NVFP4Tensor")
_REMEDY = "Load it with transformers, or quantize the float checkpoint with aoquant."


@dataclass(frozen=True)
class _Description:
    """What the header says of a tensor subclass, and its parts do not show."""

    kind: str
    dtype: str  # of the codes, where an attribute gives it
    swizzled: bool
    activations: str | None  # "PerRow" or "PerTensor" if they are quantized just as a `dq` scheme does, or "other"


class TorchAo(Format):
    method = "torchao"
    suffixes = frozenset(f"_{part}" for part in _PARTS)
    harmless = known_keys.TORCHAO
    stacks_follow_model = True

    def split(self, key: str) -> tuple[str, str]:
        if not (found := _KEY.fullmatch(key)):
            return super().split(key)
        module, parameter, part = found.groups()
        return module if parameter == "weight" else f"{module}.{parameter}", part if part in _STATIC else f"_{part}"

    @cached_property
    def _descriptions(self) -> dict[str, _Description]:
        found = {name.removesuffix(".weight"): _describe(text) for name, text in self.metadata.items()}
        return {name: description for name, description in found.items() if description}

    def _description(self, module: str) -> _Description:
        if not (own := self._descriptions.get(module)):  # transformers may have renamed the key since
            if len(all_kinds := set(self._descriptions.values())) != 1:
                raise FormatError(f"the safetensors header does not say which of torchao's tensors {module} is.")
            own = all_kinds.pop()
        if own.kind not in _READ:
            reason = ": its zero points are floats, and aoquant's are integers" * own.kind.startswith("Int4")
            raise FormatError(f"{module} is torchao's {own.kind:.60}, which is not read{reason}. {_REMEDY}")
        return own

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        *rows, columns = (codes := stored.peek("_qdata", 2)).shape
        return *rows, columns * (2 if codes.dtype == torch.uint8 else 1)

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        own = self._description(stored.module)
        if "_act_pre_scale" in stored:
            raise FormatError(f"{stored.module} has a scale for each input, as from AWQ, which is not read. {_REMEDY}")
        layout = f"torchao's {own.kind} of shape {list(shape)}"
        if own.kind in ("MXTensor", "NVFP4Tensor"):
            weight = _read_microscaled(stored, shape, own, layout)
        else:
            weight = _read_affine(stored, shape, own, layout)
        scheme = weight.scheme
        if own.activations and scheme.bits == 8 and scheme.symmetric and not scheme.group_size:
            if own.activations == "PerRow":
                return replace(weight, scheme=replace(scheme, activation="int8" if scheme.is_integer else "fp8"))
            if own.activations == "PerTensor" and not scheme.is_integer and stored.peek("_scale").numel() == 1:
                return replace(weight, scheme=replace(scheme, activation="fp8", per_tensor=True))
        if own.activations:
            self._note_weight_only("torchao")
        return weight


def _describe(text: str) -> _Description | None:
    try:
        whole = json.loads(text)
        fields = whole["_data"]
        dtype = (fields.get("target_dtype") or fields.get("elem_dtype") or {"_data": ""})["_data"]
        activations = "other" if fields.get("activation_quantization") else None
        if inputs := fields.get("act_quant_kwargs"):
            is_static = any(part in _STATIC for part in whole.get("_tensor_data_names", ()))
            activations = "other" if is_static else _granularity(inputs["_data"])
        return _Description(str(whole["_type"]), str(dtype), bool(fields.get("is_swizzled_scales")), activations)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # a plain tensor's, or other metadata
        return None


def _granularity(inputs: Mapping[str, Any]) -> str:
    is_bounded = any(inputs.get(name) for name in ("hp_value_lb", "hp_value_ub", "reduce_range"))
    usual = {"mapping_type": "SYMMETRIC", "float8_dtype": "float8_e4m3fn"}
    if is_bounded or any(inputs[name]["_data"] != value for name, value in usual.items() if name in inputs):
        return "other"
    return str(inputs.get("granularity", {}).get("_type", "other"))


def _read_affine(stored: ModuleTensors, shape: tuple[int, ...], own: _Description, layout: str) -> Weight:
    """int4, int8 or fp8 codes, with scales for blocks that divide the matrix."""
    *experts, n, k = shape
    counts = (1, 1, *stored.peek("_scale").shape)[-2:]
    rows, columns = (
        size // count if count and size % count == 0 else size for size, count in zip((n, k), counts, strict=True)
    )
    is_single = stored.peek("_scale").numel() == 1
    grid = (*experts, n // rows, k // columns)

    def by_row(suffix: str, dtypes: Sequence[torch.dtype]) -> Tensor:
        values = stored.take(suffix, stored.peek("_scale").shape if is_single else grid, dtypes, layout)
        return groups.repeat_rows(values.reshape(()).expand(grid) if is_single else values, rows, n).contiguous()

    group_size, scales = columns if columns < k else None, by_row("_scale", FLOATS)
    if own.kind == "Float8Tensor":
        return Weight(Scheme("fp8", group_size), _fp8_codes(stored, shape, layout), scales)
    scheme = Scheme("int4" if own.dtype in ("int1", "int2", "int3", "int4") else "int8", group_size)
    codes = groups.unsigned(stored, "_qdata", stored.take("_qdata", shape, (torch.int8,), layout), scheme.bits)
    if "_zero_point" not in stored or not (zeros := by_row("_zero_point", (torch.int8,))).any():
        return Weight(scheme, codes, scales)
    zeros = groups.unsigned(stored, "_zero_point", zeros, scheme.bits)
    return Weight(replace(scheme, symmetric=False), codes, scales, zeros)


def _read_microscaled(stored: ModuleTensors, shape: tuple[int, ...], own: _Description, layout: str) -> Weight:
    *rows, k = shape
    is_nvfp4 = own.kind == "NVFP4Tensor"
    if is_fp4 := is_nvfp4 or own.dtype == "float4_e2m1fn_x2":
        codes = bits.unpack(stored.take("_qdata", (*rows, -(-k // 2)), (torch.uint8,), layout), 4, k)
    elif own.dtype == "float8_e4m3fn":
        codes = _fp8_codes(stored, shape, layout)
    else:
        raise FormatError(f"{stored.module} is torchao's MXTensor of {own.dtype:.60}, which is not read. {_REMEDY}")
    grid = (*rows, groups.count(k, 16 if is_nvfp4 else 32))
    tiles = (*rows[:-1], -(-rows[-1] // 128), -(-grid[-1] // 4), 32, 4, 4)
    expected = grid
    if own.swizzled:
        is_whole = stored.peek("_scale").numel() == torch.Size(tiles).numel()
        expected = stored.peek("_scale").shape if is_whole else tiles
    scales = stored.take("_scale", expected, (torch.float8_e4m3fn,) if is_nvfp4 else groups.EXPONENTS, layout)
    scales = scales.half() if is_nvfp4 else groups.read_scales(stored, "_scale", expected, layout)
    if own.swizzled:  # tiles of 128 rows by 4 groups, each stored as [row % 32][row / 32][group]
        scales = scales.reshape(tiles).transpose(-4, -2).flatten(-2).flatten(-4, -2)
        scales = scales[..., : grid[-2], : grid[-1]].contiguous()
    if not is_nvfp4:
        return Weight(Scheme("fp4" if is_fp4 else "fp8", 32), codes, scales)
    if "_per_tensor_scale" not in stored:
        return nvfp4.weight(codes, scales, scales.new_ones((), dtype=torch.float32))
    whole = stored.peek("_per_tensor_scale")
    expected = whole.shape if whole.numel() == 1 else groups.channelwise_shape(whole, shape, True)
    return nvfp4.weight(codes, scales, stored.take("_per_tensor_scale", expected, FLOATS, layout).float())


def _fp8_codes(stored: ModuleTensors, shape: tuple[int, ...], layout: str) -> Tensor:
    if (dtype := stored.peek("_qdata").dtype) != torch.float8_e4m3fn and dtype.is_floating_point:
        raise FormatError(f"{stored.module} holds {dtype} codes, which are not read: only e4m3 is. {_REMEDY}")
    return stored.take("_qdata", shape, (torch.float8_e4m3fn,), layout).view(torch.uint8)
