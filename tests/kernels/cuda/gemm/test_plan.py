"""Whatever the plan picks must be a launch that the card accepts."""

import random

import pytest

from aoquant.kernels.cuda.gemm import gemm, plan
from aoquant.kernels.cuda.gemm.gemm import Gemm
from aoquant.kernels.cuda.gemm.gemv import Gemv
from benchmarks.shapes import AWKWARD, DENSE, EXPERTS, ROWS
from tests.kernels.cuda.cases import GPUS, KINDS, launches, own, problem


def assert_launchable(each, tiling):
    for launch in launches(each, tiling).values():
        config = dict(launch.program.config)
        assert 1 <= launch.grid[0] < 2**31
        assert 1 <= launch.grid[1] < 2**16
        assert launch.grid[0] % launch.cluster == 0
        assert launch.cluster == 1 or each.gpu.hopper
        assert launch.threads % 32 == 0
        assert 32 <= launch.threads <= 1024
        smem_bytes = launch.smem_bytes + 32768 * bool(config.get("SHARED_STEPS"))
        others = (config.get("BLOCKS_PER_SM", 1) - 1) * (min(smem_bytes, each.gpu.smem_per_block(2)) + 1024)
        assert smem_bytes + 1024 + others <= each.gpu.smem_bytes
        if config.get("K_SLICES", 1) * launch.cluster > 1:
            assert gemm.max_work_tiles(each, tiling) * launch.cluster <= launch.grid[0], "split-K overwrites the stages"
            sums = config["NUM_WARPS"] * config["WARP_TILES"] * config["BLOCK_M"] * 64
            assert sums <= config["NUM_STAGES"] * (gemm.stage_bytes(each.layout, tiling) - 16)
        assert bool(launch.tma_box) == bool(config.get("USE_TMA"))
        if launch.tma_box:
            assert each.gpu.hopper
            assert launch.tma_box.height <= 256
        assert config.get("NUM_STAGES", 2) >= 2, "a stage is released only while the next is in use"
        assert config.get("SPLIT_K", 1) <= each.layout.k_tiles
        if config.get("CONSUMER_REGISTERS"):
            # Asking for more registers than the block was given would wait for ever.
            given = 65536 // (launch.threads * config["BLOCKS_PER_SM"]) // 8 * 8 * launch.threads
            assert 32 * config["NUM_WARPS"] * config["CONSUMER_REGISTERS"] + 128 * config["PRODUCER_REGISTERS"] <= given


@pytest.mark.parametrize("gpu", GPUS)
def test_dense_launches_fit(gpu):
    draw = random.Random(0)
    shapes = [*(shape for block in DENSE.values() for shape in block.values()), *AWKWARD, (256000, 8192), (16, 131072)]
    for shape in shapes:
        for rows in (*ROWS, 8, 9, 257, 1_000_000):
            for kind in draw.sample(KINDS, 3):
                each = problem(kind, gpu, rows, shape, bf16=draw.random() < 0.5)
                assert_launchable(each, plan.choose(each))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("shape", [*EXPERTS.values(), (256, 8, 7168, 2048), (2, 1, 48, 16)], ids=str)
def test_an_moe_blocks_launches_fit_and_share_one_routing(gpu, shape):
    experts, top_k, hidden, inner = shape
    for tokens in (*ROWS, 100_000):
        for kind, other in zip(KINDS, KINDS[1:] + KINDS[:1], strict=True):
            first = problem(
                kind, gpu, tokens * top_k, (2 * inner, hidden), num_experts=experts, top_k=top_k, gated=True
            )
            second = problem(other, gpu, tokens * top_k, (hidden, inner), num_experts=experts, sum_top_k=top_k)
            tilings = plan.choose_pair(first, second, plan.choose)
            assert_launchable(first, tilings[0])
            assert_launchable(second, tilings[1])
            assert type(tilings[0]) is type(tilings[1])
            assert isinstance(tilings[0], Gemv) or tilings[0].block_m == tilings[1].block_m


def test_the_launch_follows_the_rows():
    def chosen(string, gpu, rows):
        return plan.choose(problem(own(string), gpu, rows))

    assert isinstance(chosen("int4wo-128", "sm_90", 1), Gemv)
    assert isinstance(chosen("int4wo-128", "sm_90", 2048), Gemm)
    assert chosen("int4wo-128", "sm_80", 2048) == plan.Cublas(quantized=False)
    assert chosen("fp8dq", "sm_90", 2048) == plan.Cublas(quantized=True)
    assert [chosen("fp8dq", "sm_89", rows).quantized for rows in (16, 17)] == [False, True]


def test_fp8_is_weight_only_without_fp8_arithmetic():
    for rows in ROWS:
        for more in {}, {"num_experts": 8}:
            assert not getattr(plan.choose(problem(own("fp8dq"), "sm_80", rows, **more)), "quantized", False)


@pytest.mark.parametrize("rows", [1, 2, 16, 32])
def test_a_chain_takes_one_half_of_each_sm(rows):
    gpu = GPUS["sm_90"]
    for name, shape in DENSE["llama-3-8b"].items():
        each = problem(own("int4wo-128"), "sm_90", rows, shape, gated=name == "gate_up")
        (launch,) = launches(each, plan.choose(each)).values()
        assert launch.grid == (gpu.num_sms, 1)
        assert gpu.smem_bytes // (launch.smem_bytes + 1024) == (1 if name in ("qkv", "gate_up") else 2)
