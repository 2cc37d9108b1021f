"""A declaration of arguments, against the C compiler's own layout, and a new kernel made from nothing else."""

import pytest
import torch

from aoquant.kernels.cuda.runtime import Gpu, Launch, Source, Struct, bind

INNER = Struct("Inner", small="int", wide="i64")
ARGS = Struct(a="int", y="i64*", b="float", pair=("const i64*", 2), c="u32", inner=(INNER, 2), sizes=("int", 3))
ECHO = """#include "ptx.cuh"
extern "C" __global__ void aoquant_echo(const __grid_constant__ Args args) {
  const i64 seen[] = {args.a, (i64)(args.b * Config::GAIN), *args.pair[0], !args.pair[1], args.c,
                      args.inner[0].small, args.inner[1].wide, args.sizes[2]};
  for (int i = 0; i < 8 && threadIdx.x == 0; i++) args.y[i] = seen[i];
}"""


def test_a_new_kernel_reads_what_was_given_by_name(marlin_device, tmp_path):
    (tmp_path / "echo.cu").write_text(ECHO)
    y = torch.zeros(8, dtype=torch.int64, device=marlin_device)
    program = Source(str(tmp_path / "echo.py"), "echo", ARGS).program(Gpu.of(y.get_device()), True, GAIN=4.0)
    echo = bind(Launch(program, (1, 1), 32, {"c": 2**32 - 1}), y.get_device())
    pair, inner = (y.new_tensor([77]), None), INNER.pack(small=5) + INNER.pack(wide=2**40)
    echo(sizes=(1, 2, 3), inner=inner, pair=pair, b=1.5, y=y, a=-9)
    assert y.tolist() == [-9, 6, 77, 1, 2**32 - 1, 5, 2**40, 3]
    echo(y=y, pair=pair)  # nothing is left over from the call before
    assert y.tolist() == [0, 0, 77, 1, 2**32 - 1, 0, 0, 0]


def test_a_name_that_is_no_field_is_refused():
    with pytest.raises(TypeError, match="smal"):
        INNER.pack(smal=1)
    with pytest.raises(TypeError, match="Inner has no field wid"):
        INNER.filler(bytearray(INNER.size), print, {"wid": 1})


def test_a_tensor_map_is_encoded_from_its_tensor_and_aligned():
    args, x, seen = Struct(x="u8*", x_stride="i64", x_map="TensorMap"), torch.zeros(1), []
    buffer = bytearray(args.size)
    args.filler(buffer, lambda: None, {}, lambda *given: seen.append(given) or b"m" * 128)(x=x, x_stride=48)
    assert seen == [(x.data_ptr(), 48)]
    assert buffer[16:] == bytes(112) + b"m" * 128
