"""aten's int4 matmul for CUDA, for machines that cannot compile our own.

Its packer stores each tile of 8 rows and 128 columns in the order of `mma.m16n8k16`'s B fragments:

    codes[row // 8, column // 128, lane, word], where
    row % 8      = lane // 4
    column % 128 = 32 * word + 8 * (nibble % 4) + 2 * (lane % 4) + nibble // 4
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.aten import int4_table, operands
from aoquant.kernels.aten.operands import finish, has_row_scales, padded, round_up, stored_order
from aoquant.kernels.base import Kernel, Packed
from aoquant.utils.compat import torch as compat

FEW_ROWS = 128  # it reads the whole weight again for every 16 rows, so beyond this unpacking once is quicker
_TILE_ROWS, _TILE_COLUMNS = 8, 128
_MOST_ROWS = 65535 * _TILE_ROWS  # a tile a block, along the grid's second axis


class Tinygemm(Kernel):
    name = "tinygemm"
    device_types = ("cuda",)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := int4_table.why_no_table(spec) or operands.why_not_dtype(dtype):
            return reason
        if spec.out_features > _MOST_ROWS:
            return f"it takes at most {_MOST_ROWS} output features, not {spec.out_features}"
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"it needs sm_80 or later, and this GPU is sm_{major}{minor}"
        return _why_not_this_build(device)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        loss = operands.bfloat16_loss(spec, dtype)
        return loss and f"up to {FEW_ROWS} rows, tinygemm {loss}; kernel 'reference' does not"

    def pack(self, weight: Weight) -> Packed:
        size = _group_size(Spec.of(weight))
        rows = round_up(weight.out_features, _TILE_ROWS)
        columns = round_up(weight.in_features, max(size, _TILE_COLUMNS))
        scales, table = int4_table.build(weight, rows, columns, size)
        order = None if weight.order is None else weight.order.contiguous()
        return Packed(_to_fragments(padded(weight.codes, rows, columns)), scales, table, order)

    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        return int4_table.restore(_from_fragments(packed.codes), packed, spec, _group_size(spec))

    def rows(self, packed: Packed, spec: Spec, ids: Tensor) -> Weight:
        words = packed.codes.unflatten(2, (_TILE_ROWS, -1))[ids // _TILE_ROWS, :, ids % _TILE_ROWS]
        return int4_table.restore_rows(_from_fragments(words.contiguous()), packed, spec, _group_size(spec), ids)

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        assert packed.zeros is not None
        rows = stored_order(x, packed, spec)
        count, size = rows.shape[0], _group_size(spec)
        row_scales = packed.scales if has_row_scales(spec) else None
        if count == 0:
            return x.new_empty(*x.shape[:-1], spec.out_features)
        if count <= FEW_ROWS and operands.may_use_bfloat16(spec, x.dtype):
            rows = padded(rows.bfloat16(), count, packed.zeros.shape[0] * size)
            return finish(compat.weight_int4pack_mm(rows, packed.codes, size, packed.zeros), row_scales, bias, x, spec)
        steps = _from_fragments(packed.codes).view(torch.int8).unflatten(1, (-1, size))
        steps -= int4_table.zero_points(packed.zeros).T.unsqueeze(2)
        # Row scales go on before the product here, which could overflow float16 without them.
        scales = int4_table.group_scales(packed, spec, size).T if row_scales is None else row_scales.float()
        kept = slice(spec.out_features)
        matrix = torch.mul(steps[kept], scales[kept, :, None], out=x.new_empty(steps[kept].shape)).flatten(1)
        return finish(rows @ matrix[:, : spec.in_features].T, None, bias, x, spec)


def _group_size(spec: Spec) -> int:
    return int4_table.group_size(spec.in_features, spec.scheme.group_size, _TILE_COLUMNS)


def _to_fragments(codes: Tensor) -> Tensor:
    return compat.convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], _TILE_COLUMNS // 16)


def _from_fragments(words: Tensor) -> Tensor:
    """The uint8 `[N, K]` codes that `_to_fragments` was given. A row's own four lanes may stand for a tile."""
    down, across, height = *words.shape[:2], words.shape[2] // 4
    pairs = words.view(torch.uint8).view(down, across, height, 4, 4, 2, 2)  # ..., lane % 4, word, byte // 2, byte % 2
    pairs = pairs.permute(0, 2, 1, 4, 6, 3, 5)
    codes = pairs.new_empty(down, height, across, 4, 2, 2, 4, 2)
    torch.bitwise_and(pairs, 15, out=codes.select(5, 0))
    torch.bitwise_right_shift(pairs, 4, out=codes.select(5, 1))
    return codes.view(down * height, across * _TILE_COLUMNS)


@cache
def _why_not_this_build(device: torch.device) -> str | None:
    """The layout is private to aten, and differs on ROCm, so it is tried before a weight is trusted to it."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (32, 256), generator=generator, dtype=torch.uint8, device="cpu")
    try:
        back = _from_fragments(_to_fragments(codes.to(device))).cpu()
    except (RuntimeError, AssertionError) as error:  # torch asserts where it was built without CUDA
        return f"this build of torch cannot run it ({str(error).partition(chr(10))[0]})"
    return None if torch.equal(back, codes) else "this build of torch packs int4 in a layout that aoquant does not know"
