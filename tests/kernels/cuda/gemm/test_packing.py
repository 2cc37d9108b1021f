import pytest
import torch

from aoquant.core.spec import Spec
from aoquant.kernels.cuda.gemm import packing
from benchmarks.shapes import AWKWARD
from tests.kernels.cuda.cases import KINDS, own


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_unpacking_is_exact(kind):
    for n, k in AWKWARD:
        weight = kind.weight(n, k)
        packed, layout = packing.pack(weight), packing.Layout.of(Spec.of(weight))
        assert packed.codes.shape == (layout.n_tiles, layout.k_tiles, layout.record_bytes)
        assert layout.record_bytes % 16 == 0
        assert all(tensor.is_contiguous() for tensor in packed if tensor is not None)
        back = packing.unpack(packed, layout.spec)
        assert back.same_as(weight)
        assert back.scales.dtype == weight.scales.dtype


@pytest.mark.parametrize("string", ["int4wo-64", "int8wo", "fp8dq"])
def test_codes_lie_where_the_tensor_cores_expect_them(string):
    """The place of each code, worked out from the PTX manual's picture of an m16n8k16 A operand."""
    weight = own(string).weight(32, 256)
    records = packing.pack(weight).codes
    for n, k in zip(torch.randint(32, [300]).tolist(), torch.randint(256, [300]).tolist(), strict=True):
        record, step, column = records[n // 16, k // 128], k % 128 // 16, k % 16
        lane, row, h, e = n % 16 // 2 * 4 + column % 8 // 2, n % 2, column // 8, column % 2
        if string == "int4wo-64":
            nibble = 4 * e + 2 * h + row
            code = record[(step // 4 * 32 + lane) * 16 + step % 4 * 4 + nibble // 2] >> nibble % 2 * 4 & 15
            place = k % 128 // 64 * 16 + n % 16
            assert record[1024:1088].view(torch.bfloat16)[place] == weight.scales[n, k // 64]
            assert record[1088 + place] == weight.zeros[n, k // 64]
        elif string == "int8wo":
            code = record[((step // 4 * 2 + row) * 32 + lane) * 16 + step % 4 * 4 + 2 * e + h] ^ 0x80
        else:
            code = records.view(32, 256)[n, k // 64 * 64 + lane % 4 * 16 + step % 4 * 4 + 2 * e + h]
        assert code == weight.codes[n, k]
