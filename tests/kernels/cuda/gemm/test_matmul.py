"""The CUDA kernels against float64."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch

from aoquant.core.rounding import round_to_nearest
from aoquant.core.spec import Spec
from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.gemm import plan
from aoquant.kernels.cuda.gemm.packing import Layout
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.runtime import Gpu
from benchmarks.shapes import AWKWARD, DENSE, EXPERTS, ROWS
from tests.kernels.cuda.cases import ACT_ORDER, KINDS, own
from tests.kernels.cuda.checks import Watched, check_dense, check_experts, check_swiglu, pack, randn
from tests.weights import assert_product, exact

pytestmark = pytest.mark.gpu
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
MAIN = pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo", "fp8dq", "int8dq"])


@pytest.fixture(params=["native", "sm80"])
def marlin(request):
    """On Hopper, the second runs the code that older GPUs run."""
    if request.param == "native":
        return Watched(Gpu.of)
    if not Gpu.of(0).hopper:
        pytest.skip("this GPU's own path is the sm_80 one")
    return Watched(lambda index: replace(Gpu.of(index), hopper=False, smem_bytes=164 * 1024))


@MAIN
@pytest.mark.parametrize("model", DENSE)
def test_model_shapes(marlin, model, string):
    for n, k in DENSE[model].values():
        check_dense(marlin, own(string).weight(n, k, device="cuda"), ROWS, torch.bfloat16)


@DTYPES
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_of_weight(marlin, kind, dtype):
    check_dense(marlin, kind.weight(1104, 1160, device="cuda"), [1, 3, 16, 20, 47, 301, 2048], dtype)


@pytest.mark.parametrize("string", ["int4wo-128", "fp8dq"])
@pytest.mark.parametrize("shape", AWKWARD, ids=str)
def test_awkward_shapes(marlin, shape, string):
    check_dense(marlin, own(string).weight(*shape, device="cuda"), [0, 1, 7, 9, 17, 129, 2047], torch.bfloat16)


@pytest.mark.parametrize("rows", [32, 64, 80, 96, 112, 128, 144, 160, 176, 208])
def test_small_products_on_every_tiling(marlin, rows):
    """Other cards and shapes pick other tilings. Two SMs make each block walk through several work tiles."""
    if not marlin.gpu.hopper and rows > 80:
        pytest.skip("blocks are at most 64 rows high here")
    weight = own("int4wo-128").weight(1000, 904, device="cuda")
    tilings = plan.dense_tilings(Problem(Layout.of(Spec.of(weight)), marlin.gpu, True, rows), quantized=False)
    highest = rows if marlin.gpu.hopper else 64
    for tiling in (tiling for tiling in tilings if tiling.split_k in (1, 3) and tiling.block_m == min(rows, highest)):
        forced = Watched(lambda _: replace(marlin.gpu, num_sms=2))
        forced.forced = tiling
        check_dense(forced, weight, [rows - 1], torch.bfloat16)


@pytest.mark.parametrize(("rows", "warps"), [*itertools.product([7, 15, 31], [8, 12, 16]), (63, 8), (63, 12)])
def test_small_products_spread_over_the_sms(marlin, rows, warps):
    """13 tiles leave some of 14 SMs idle and some warps of 4, and 9 records leave some k-slices short."""
    weight = own("int4wo-128").weight(200, 1096, device="cuda")
    for num_sms in 2, 4, 14:
        gpu = replace(marlin.gpu, num_sms=num_sms)
        tilings = plan.spread_tilings(Problem(Layout.of(Spec.of(weight)), gpu, True, rows))
        for tiling in (
            tiling for tiling in tilings if tiling.num_warps == warps and (warps == 8 or tiling.warp_tiles == 2)
        ):
            forced = Watched(lambda _, gpu=gpu: gpu)
            forced.forced = tiling
            check_dense(forced, weight, [rows], torch.bfloat16)


@pytest.mark.parametrize("kind", [own("int4wo-128"), own("int8dq"), own("fp8dq"), ACT_ORDER], ids=str)
def test_small_products_on_every_launch(marlin, kind):
    check_dense(marlin, kind.weight(208, 904, device="cuda"), [1, 5, 16, 300], torch.bfloat16)
    check_dense(marlin, kind.weight(2048, 2048, device="cuda"), [1, 5], torch.bfloat16)  # on half of each SM
    check_experts(marlin, kind.weight(41, 200, experts=[9], device="cuda"), 2, [2, 20], torch.bfloat16)
    check_swiglu(marlin, kind, (9, 2, 200, 48), [2, 10, 250, 500, 700], torch.bfloat16)


def test_a_shape_that_cublas_refuses(marlin):
    marlin.forced = plan.Cublas(quantized=True)
    check_dense(marlin, own("fp8dq").weight(64, 7392, device="cuda"), [2047], torch.bfloat16)


def test_a_reordered_row_too_long_for_shared_memory(marlin):
    check_dense(marlin, ACT_ORDER.weight(32, 120_000, device="cuda"), [1, 20], torch.bfloat16)


def test_one_row_of_extreme_values(marlin):
    """At one row x becomes integers under one power of two for each 128 columns."""
    weight = own("int4wo-128").weight(64, 512, device="cuda")
    packed, spec = pack(marlin, weight)
    for x in randn(1, 512) * 1e30, randn(1, 512) * 1e-25, randn(1, 512) * (4 * randn(1, 512)).exp2():
        assert_product(marlin.linear(x, packed, spec, None), x, exact(weight))
    for bad in torch.nan, torch.inf:
        x = randn(1, 512)
        x[0, 300] = bad
        assert not marlin.linear(x, packed, spec, None).isfinite().any()


@pytest.mark.parametrize("rows", [5, 16, 40])
def test_rows_of_extreme_values(marlin, rows):
    """In bfloat16, int4 codes pass through subnormal numbers."""
    weight = own("int4wo-128").weight(1104, 1160, device="cuda")
    packed, spec = pack(marlin, weight)
    for size in 1e30, 1e-25:
        x = randn(rows, 1160) * size
        assert_product(marlin.linear(x, packed, spec, None), x, exact(weight))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_experts_of_every_kind(marlin, kind):
    dtype = torch.float16 if kind.scale_dtype == torch.float16 else torch.bfloat16
    check_experts(marlin, kind.weight(201, 328, experts=[9], device="cuda"), 2, [0, 1, 2, 20, 700], dtype)
    check_swiglu(marlin, kind, (7, 2, 328, 176), [1, 21, 700], dtype)


@pytest.mark.parametrize(("model", "string"), [*((model, "int4wo-128") for model in EXPERTS), ("qwen1.5-moe", "fp8dq")])
def test_experts_of_models(marlin, model, string):
    check_swiglu(marlin, own(string), EXPERTS[model], ROWS, torch.bfloat16)


def test_gate_and_up_that_share_a_tile(marlin):
    check_swiglu(marlin, own("int4wo-128"), (5, 2, 100, 108), [0, 1, 50], torch.bfloat16)


@pytest.mark.parametrize("rows", [1, 40, 100])
def test_inputs_with_any_strides(marlin, rows):
    weight = own("int4wo-128").weight(64, 256, device="cuda")
    packed, spec = pack(marlin, weight)
    flat = randn(rows * 600 + 1)
    for x in (
        flat[1 : 1 + rows * 256].view(rows, 256),
        flat[: rows * 512].view(rows, 512)[:, 256:],
        flat[: rows * 512].view(rows, 512)[:, ::2],
        flat[: rows * 260].view(rows, 260)[:, :256],
        flat[: rows * 256].view(256, rows).T,
        flat[:256].expand(rows, 256),
        flat.as_strided((rows, 256), (8, 1)),
        flat[: rows * 256].view(1, rows, 1, 256),
    ):
        bias = randn(128)[::2]
        assert_product(marlin.linear(x, packed, spec, bias), x, exact(weight), bias)


@pytest.mark.parametrize("rows", [1, 20, 100])
def test_what_lies_beside_the_input_is_not_read(marlin, rows):
    """Blocks are padded with zero weights, which a NaN would get past."""
    weight = own("int4wo-128").weight(64, 200, device="cuda")
    around = torch.full((rows + 200, 512), torch.nan, dtype=torch.bfloat16, device="cuda")
    x = around[8 : 8 + rows, 8:208].copy_(randn(rows, 200))
    assert_product(marlin.linear(x, *pack(marlin, weight), None), x, exact(weight))


@MAIN
@pytest.mark.parametrize("rows", [1, 40])
def test_zero_rows_and_cancelling_sums(marlin, string, rows):
    matrix = 1 + 0.01 * torch.randn(256, 4096, device="cuda")
    matrix[3] = 0
    weight = round_to_nearest(matrix.half(), own(string).scheme)
    x = torch.full((rows, 4096), 40, dtype=torch.float16, device="cuda")
    x[:, 2048:] = -40
    x[1:2] = 0
    out = marlin.linear(x, *pack(marlin, weight), None)
    assert not out[:, 3].any()
    assert not out[1:2].any()
    seen, slack = marlin.seen(x, Spec.of(weight), rows)
    assert out.isfinite().all()
    if slack == 1:  # sums that cancel are where fp8's 14 bits do not suffice
        # The GEMM rounds grouped weights to float16, and equal weights' errors add up instead of cancelling.
        assert_product(out, seen, exact(weight).half().double() if rows > 16 and "int4" in string else exact(weight))


def test_offsets_past_two_gibibytes(marlin):
    weight = own("int8wo").weight(2048, 2048, device="cuda")
    one, spec = pack(marlin, weight)
    many = Packed(one.codes.new_zeros(1100, *one.codes.shape), one.scales.new_zeros(1100, len(one.scales)))
    many.codes[-1], many.scales[-1] = one.codes, one.scales
    marlin.written(many)
    for tokens in 1, 100:
        x, ids = randn(tokens, 2048), torch.full((tokens, 1), 1099, device="cuda")
        assert_product(marlin.experts(x, ids, many, spec, None)[:, 0], x, exact(weight))
    x = torch.zeros(1_100_000, 2048, dtype=torch.bfloat16, device="cuda")
    x[-5:] = randn(5, 2048)
    assert_product(marlin.linear(x, one, spec, None)[-5:], x[-5:], exact(weight))


@pytest.mark.parametrize("rows", [1, 5, 16, 30, 100])
def test_chains_on_two_threads_and_streams(marlin, rows):
    """With PDL, kernels overlap and reuse their buffers, so a missing wait shows as a changed result."""
    packed, spec = pack(marlin, own("int4wo-128").weight(2048, 2048, device="cuda"))

    def chain(x, after_each):
        for _ in range(30):
            x = marlin.linear(x, packed, spec, None)
            after_each()
        return x

    inputs, results = [randn(rows, 2048) for _ in range(2)], {}
    expected = [chain(x, torch.cuda.synchronize) for x in inputs]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # lets the launches queue up
            results[index] = chain(inputs[index], lambda: None)
            torch.cuda.current_stream().synchronize()

    threads = [threading.Thread(target=work, args=[index]) for index in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(torch.equal(results[index], expected[index]) for index in range(2))
