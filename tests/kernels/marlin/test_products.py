"""The CUDA kernels against float64."""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from aoquant.calibration.rounding import round_to_nearest
from aoquant.kernels.base import Packed, Spec
from aoquant.kernels.marlin import Marlin, plan
from aoquant.kernels.marlin.launch import Gpu
from aoquant.kernels.marlin.packing import Layout
from aoquant.kernels.marlin.programs import Product
from aoquant.kernels.reference import quantize_activations
from benchmarks.shapes import AWKWARD, DENSE, EXPERTS, ROWS
from tests.kernels.marlin.cases import ACT_ORDER, KINDS, own
from tests.weights import assert_product, exact

pytestmark = pytest.mark.gpu
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
MAIN = pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo", "fp8dq", "int8dq"])


class Watched(Marlin):
    """Remembers which launches quantized their input, so that the float64 side can do the same."""

    def __init__(self, describe):
        super().__init__(describe, self.choose)
        self.quantized, self.forced, self.gpu = {}, None, describe(0)

    def choose(self, product):
        tiling = self.forced or plan.choose(product)
        self.quantized[product.layout.spec, product.rows] = getattr(tiling, "quantized", False)
        return tiling

    def seen(self, x, spec, rows):
        """x as the product took it, and the slack for fp8 tensor cores, whose sums keep only 14 bits."""
        if not self.quantized.get((spec, rows)):
            return x.double(), 1
        values, scales = quantize_activations(x.reshape(-1, x.shape[-1]), spec.scheme)
        loose = 2**-11 * (4 + x.shape[-1] ** 0.5) / torch.finfo(x.dtype).eps
        return (values.double() * scales).view(x.shape), 1 + loose * (spec.scheme.activation == "fp8")


@pytest.fixture(params=["native", "sm80"])
def marlin(request):
    """On Hopper, the second runs the code that older GPUs run."""
    if request.param == "native":
        return Watched(Gpu.of)
    if not Gpu.of(0).hopper:
        pytest.skip("this GPU's own path is the sm_80 one")
    return Watched(lambda index: replace(Gpu.of(index), hopper=False, shared_bytes=164 * 1024))


def pack(marlin, weight):
    if weight.codes.ndim == 2:
        packed = marlin.pack(weight)
    else:
        each = [marlin.pack(weight.expert(index)) for index in range(len(weight.codes))]
        packed = Packed._make(None if parts[0] is None else torch.stack(parts) for parts in zip(*each, strict=True))
    marlin.written(packed)
    return packed, Spec.of(weight)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def poison(size):
    """Leave NaN in the memory that the next result will get, so that a missed element shows."""
    torch.full([size], torch.nan, dtype=torch.float16, device="cuda").view(torch.int16).fill_(-1)


def check_dense(marlin, weight, rows_list, dtype):
    (packed, spec), matrix = pack(marlin, weight), exact(weight)
    for rows in rows_list:
        x = randn(rows, spec.in_features, dtype=dtype)
        bias = randn(spec.out_features, dtype=dtype) if rows % 2 else None
        poison(rows * spec.out_features)
        out = marlin.linear(x, packed, spec, bias)
        seen, slack = marlin.seen(x, spec, rows)
        assert_product(out, seen, matrix, bias, slack=slack)
        assert torch.equal(out, marlin.linear(x, packed, spec, bias))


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


@pytest.mark.parametrize("rows", [32, 64, 80, 96, 112, 128, 160])
def test_small_products_on_every_tiling(marlin, rows):
    """Other cards and shapes pick other tilings. Two processors make each block walk through several pieces of work."""
    weight = own("int4wo-128").weight(1000, 904, device="cuda")
    tilings = plan.dense_tilings(Product(Layout.of(Spec.of(weight)), marlin.gpu, True, rows), quantized=False)
    highest = rows if marlin.gpu.hopper else 64
    for tiling in (tiling for tiling in tilings if tiling.split in (1, 3) and tiling.rows == min(rows, highest)):
        forced = Watched(lambda _: replace(marlin.gpu, processors=2))
        forced.forced = tiling
        check_dense(forced, weight, [rows - 1], torch.bfloat16)


@pytest.mark.parametrize("warps", [8, 12, 16])
@pytest.mark.parametrize("rows", [7, 15, 31])
def test_small_products_spread_over_the_processors(marlin, rows, warps):
    """13 tiles leave some of 14 processors idle and some warps of 4, and 9 records leave some teams short."""
    weight = own("int4wo-128").weight(200, 1096, device="cuda")
    for processors in 2, 4, 14:
        gpu = replace(marlin.gpu, processors=processors)
        tilings = plan.spread_tilings(Product(Layout.of(Spec.of(weight)), gpu, True, rows))
        for tiling in (tiling for tiling in tilings if tiling.warps == warps and (warps == 8 or tiling.tiles == 2)):
            forced = Watched(lambda _, gpu=gpu: gpu)
            forced.forced = tiling
            check_dense(forced, weight, [rows], torch.bfloat16)


@pytest.mark.parametrize("kind", [own("int4wo-128"), own("int8dq"), own("fp8dq"), ACT_ORDER], ids=str)
def test_small_products_on_every_launch(marlin, kind):
    check_dense(marlin, kind.weight(208, 904, device="cuda"), [1, 5, 16, 300], torch.bfloat16)
    check_dense(marlin, kind.weight(2048, 2048, device="cuda"), [1, 5], torch.bfloat16)  # on half of each processor
    check_experts(marlin, kind.weight(41, 200, experts=[9], device="cuda"), 2, [2, 20], torch.bfloat16)
    check_swiglu(marlin, kind, (9, 2, 200, 48), [2, 10, 250, 500, 700], torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kne=run", "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]  # cuda-bindings asks the driver for functions that it may not have
    small = "small_products or test_attention or test_stream or test_pick or test_projection or shared_expert"
    folders = Path(__file__).parent, Path(__file__).parents[2] / "decode" / "fused"
    tests = [sys.executable, "-m", "pytest", "-q", *folders, "-m", "gpu", "-k", small]
    # Without torch's allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
    subprocess.run(sanitizer + tests, env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, check=True)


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


def choices(tokens, experts, top_k):
    """Uneven routing: expert 0 is overloaded, expert 1 is empty, and the last slot names no expert."""
    scores = torch.rand(tokens, experts, device="cuda")
    scores[:, 0] += 0.5
    scores[:, 1] = -1
    ids = scores.topk(top_k).indices
    if tokens > 1:
        ids[-1, -1] = experts
    return ids


def check_experts(marlin, weight, top_k, tokens_list, dtype):
    (packed, spec), experts = pack(marlin, weight), len(weight.codes)
    for tokens in tokens_list:
        ids = choices(tokens, experts, top_k)
        x = randn(tokens, *[top_k] * (tokens % 3 == 2), spec.in_features, dtype=dtype)
        bias = randn(experts, spec.out_features, dtype=dtype)
        poison(ids.numel() * spec.out_features)
        out = marlin.experts(x, ids, packed, spec, bias)
        seen, slack = marlin.seen(x, spec, ids.numel())
        seen = seen if x.ndim == 3 else seen[:, None].expand(-1, top_k, -1)
        assert not out[ids == experts].any()
        for expert in ids[ids < experts].unique().tolist():
            chosen = ids == expert
            assert_product(out[chosen], seen[chosen], exact(weight.expert(expert)), bias[expert], slack=slack)
        assert torch.equal(out, marlin.experts(x, ids, packed, spec, bias))


def check_swiglu(marlin, kind, shape, tokens_list, dtype):
    experts, top_k, hidden, inner = shape
    gate_up = kind.weight(2 * inner, hidden, experts=[experts], device="cuda")
    down = kind.weight(hidden, inner, experts=[experts], device="cuda")
    packed = pack(marlin, gate_up), pack(marlin, down)
    for tokens in tokens_list:
        x, ids = randn(tokens, hidden, dtype=dtype), choices(tokens, experts, top_k)
        shares = torch.rand(ids.shape, device="cuda").to(dtype if tokens % 2 else torch.float32)
        out = marlin.swiglu_experts(x, ids, shares, *packed)
        expected = torch.zeros(tokens, hidden, dtype=torch.float64, device="cuda")
        for expert in ids[ids < experts].unique().tolist():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = (x[rows].double() @ exact(gate_up.expert(expert)).T).chunk(2, 1)
            expected[rows] += (gate * gate.sigmoid() * up) @ exact(down.expert(expert)).T * shares[rows, slots, None]
        # Each token's error comes from a few roundings to x's type, or to 8 bits where the scheme does that.
        allowed = 0.2 if kind.scheme.activation else 2 * torch.finfo(dtype).eps
        assert ((out - expected).norm(dim=1) <= allowed * expected.norm(dim=1)).all(), tokens
        assert torch.equal(out, marlin.swiglu_experts(x, ids, shares, *packed))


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


@pytest.mark.parametrize("rows", [1, 40])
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
        flat[: rows * 256].view(1, rows, 1, 256),
    ):
        bias = randn(128)[::2]
        assert_product(marlin.linear(x, packed, spec, bias), x, exact(weight), bias)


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
    """Launches overlap their neighbours and reuse their buffers, so a missing wait shows as a changed result."""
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
