"""The sm_80 products in the emulator, which looks for races in shared memory, and proof that it finds them."""

import pytest
import torch

from aoquant.kernels.cuda.gemm.gemm import GEMM, Gemm
from aoquant.kernels.cuda.runtime import source as sources_module
from tests.kernels.cuda import emulator
from tests.kernels.cuda.cases import ACT_ORDER, own
from tests.kernels.cuda.checks import Watched, check_dense, check_experts, check_swiglu

INT4 = own("int4wo-128")


@pytest.fixture
def marlin(monkeypatch):
    emulator.emulate(monkeypatch)
    return Watched(lambda _: emulator.GPU, "cpu")


@pytest.mark.parametrize("kind", [INT4, ACT_ORDER, pytest.param(own("fp8wo"), marks=pytest.mark.slow)], ids=str)
def test_every_launch(marlin, kind):
    check_dense(marlin, kind.weight(80, 1160), [1, 5, 16, 20, 300], torch.bfloat16)
    check_experts(marlin, kind.weight(41, 200, experts=[9]), 2, [2, 20], torch.bfloat16)
    check_swiglu(marlin, kind, (9, 2, 200, 48), [2, 10, 90], torch.bfloat16)


@pytest.mark.parametrize(
    ("source", "right", "wrong", "tiling"),
    [
        ("gemv.cu", "  __syncthreads();\n  for (int item", "  for (int item", None),
        ("gemv.cu", "cp_async_wait<NUM_STAGES - 1>", "cp_async_wait<NUM_STAGES>", None),
        ("gemv.cu", "__syncwarp();\n    pipeline.load(", "pipeline.load(", None),
        (
            "gemm_producer.cuh",
            "cp_async_mbarrier_arrive(pipeline.full())",
            "mbarrier_arrive_if(pipeline.full(), true)",
            Gemm(16, 4, 1),
        ),
        ("gemm_epilogue.cuh", "else sync_first_warps<NUM_WARPS>();", "", Gemm(8, 8, 1, k_slices=2, spread=True)),
    ],
    ids=["block barrier", "late copy", "warp barrier", "pipeline", "sliced-K"],
)
def test_a_missing_wait_is_found(marlin, monkeypatch, source, right, wrong, tiling):
    marlin.forced, weight, sources = tiling, INT4.weight(256, 8192), sources_module.read_sources(GEMM.folder)
    check_dense(marlin, weight, [1], torch.bfloat16)
    assert sources[source].count(right) == 1
    monkeypatch.setattr(
        sources_module, "read_sources", lambda _: {**sources, source: sources[source].replace(right, wrong)}
    )
    broken = Watched(marlin.describe, "cpu")
    broken.forced = tiling
    with pytest.raises(AssertionError, match="races with"):
        check_dense(broken, weight, [1], torch.bfloat16)
