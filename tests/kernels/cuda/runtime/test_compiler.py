"""Every kernel compiles for every architecture, and the cache on disk survives what happens to caches."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from aoquant.core.scheme import Scheme
from aoquant.kernels import cuda
from aoquant.kernels.cuda.attention import attention, latent
from aoquant.kernels.cuda.attention.heads import HeadNorm, Heads
from aoquant.kernels.cuda.gemm import auxiliary, plan
from aoquant.kernels.cuda.head import screen
from aoquant.kernels.cuda.moe import route
from aoquant.kernels.cuda.norm import act_and_mul, rms_norm
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import NormForm, NormKind, NormProblem
from aoquant.kernels.cuda.recurrent import delta
from aoquant.kernels.cuda.router import RouterForm
from aoquant.kernels.cuda.runtime import compiler
from aoquant.kernels.cuda.sampling import mask, sample
from tests.kernels.cuda.cases import ACT_ORDER, GPUS, KINDS, Kind, launches, own, problem

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings, which the test extra installs on Linux")

NORM = NormForm(4096, (NormKind.of(None),) * 3 + ((NormKind.TIMES_WEIGHT, 1e-5),))
FOUR_NORMS = NormForm(4096, ((NormKind.TIMES_ONE_PLUS_WEIGHT, 1e-5),) * 4, (1, 1), scalar_bytes=2)
GROUPED = RouterForm(256, 8, True, True, True, 8, 4, choice_bias_bytes=4, shared_gate=True)


def compile_all(pairs, others=()):
    found = {launch.program for pair in pairs for launch in launches(*pair).values()}
    found |= {launch.program for launch in others}
    for program in found:
        code, log = compiler.build(program, "--ptxas-options=-v")
        assert code.startswith(b"\x7fELF")
        assert "warning" not in log, log
        # Either would leave the results right and the kernel several times slower.
        assert "Performance Loss" not in log, (program, log)
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64, (program, log)
    return {program.source.name for program in found}


def attention_launches(gpu):
    """Each architecture takes one of the shapes with the most registers, and sm_90 all of them."""
    norms = HeadNorm(1e-6), HeadNorm(1e-6, plus_one=True), HeadNorm(1e-6, weighted=False)
    shapes = [
        Heads(32, 4, 128, 0.1, 128, 4096, norms, fp8=True),
        Heads(16, 2, 256, 0.1, 64, norms=norms, gated=True),
        Heads(16, 2, 512, 1.0, 512, norms=norms, fp8=True),
        Heads(64, 8, 64, 0.1, 64, 128, sinks=True, soft_cap=50),
    ]
    turn, own = list(GPUS).index(gpu), GPUS[gpu]
    found = [attention.rope_launch(own, True, shapes[turn], 1)]
    for heads in shapes if own.hopper else [shapes[turn]]:
        found += [attention.decode_launch(own, True, heads, 1, drafts=turn % 2 == 1)]
        found += [attention.prefill_launch(own, True, heads, 2048, 1)]
    for heads in shapes:
        largest = (
            attention.decode_launch(own, True, heads, 1, True),
            attention.prefill_launch(own, True, heads, 9999, 1),
        )
        assert all(launch.smem_bytes <= own.smem_per_block(1) - 512 for launch in largest)
    return found


@pytest.mark.parametrize("gpu", GPUS)
def test_every_source_compiles(gpu):
    int4 = own("int4wo-128")
    dense = [problem(int4, gpu, rows) for rows in (1, 4, 16, 64, 2048)]
    dense += [problem(kind, gpu, 256) for kind in (ACT_ORDER, own("int8dq"), own("fp8dq"), own("fp8dq-per_tensor"))]
    dense += [problem(int4, gpu, 16, merged=True), problem(int4, gpu, 1, merged=True, gated=True, norm=NORM)]
    dense += [problem(int4, gpu, rows, residual=True, weighted=True, fp32_topk_weights=True) for rows in (1, 2)]
    dense += [problem(int4, gpu, 4, (64, 512)), problem(int4, gpu, 32), problem(int4, gpu, 16, merged=True, gated=True)]
    pairs = [(each, plan.choose(each)) for each in dense] + [(dense[0], plan.Cublas(quantized=False))]
    more = [problem(int4, gpu, 1, merged=True, norm=FOUR_NORMS)]
    clamped = {"gated": True, "activation": Activation.CLAMPED, "interleaved": True, "biased": True}
    more += [problem(int4, gpu, 4, num_experts=32, top_k=4, **clamped, norm=NORM, router=RouterForm(32, 4))]
    more += [problem(int4, gpu, 8192, num_experts=32, top_k=4, **clamped)]
    pairs += [(each, plan.choose(each)) for each in more]
    for slots in 4, 64, 8192, 32768:
        layer = [
            problem(int4, gpu, slots, num_experts=60, **role)
            for role in ({"top_k": 4, "gated": True}, {"sum_top_k": 4})
        ]
        pairs += zip(layer, plan.choose_pair(*layer, plan.choose), strict=True)
    others = attention_launches(gpu)
    glm = latent.LatentHeads(2048, 20, 512, 192, 64, 256, 0.1, 1e-5, interleaved=True)
    others += [*latent.launches(GPUS[gpu], True, glm, 1, 0), latent.launches(GPUS[gpu], True, glm, 2048, 130)[1]]
    others += screen.Screen(262144, 2816, logit_cap=30).launches(GPUS[gpu], True, 1)
    others.append(screen.checksum_launch(GPUS[gpu], 262144, 2816))
    others += [each.launch(GPUS[gpu], dtype, 1, 128256) for each in (sample, mask) for dtype in sample.DTYPES]
    norm = NormProblem(0, True, 1, FOUR_NORMS._replace(parts=(1, 8), weighted=True))
    others += [
        rms_norm.launch(GPUS[gpu], norm, *NORM.norms[2:]),
        route.route_launch(GPUS[gpu], norm, RouterForm(60, 4, False, shared_gate=True)),
    ]
    others.append(route.topk_launch(GPUS[gpu], norm, GROUPED))
    others.append(act_and_mul.launch(GPUS[gpu], True, Activation.GELU_TANH, 1, 2048))
    recurrent = delta.Heads(16, 32, 128, 128)
    others += delta.prefill_launches(GPUS[gpu], True, recurrent, 2048, 8)
    others.append(delta.decode_launch(GPUS[gpu], True, recurrent, delta.Decode(4, 4096, (1e-6, True), drafts=True)))
    assert compile_all(pairs, others) == {path.stem for path in Path(cuda.__file__).parent.rglob("*.cu")}


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kind_of_weight_compiles(gpu):
    turn = list(GPUS).index(gpu)
    products = [problem(kind, gpu, (1, 16)[(i + turn) % 2], bf16=(i + turn) % 3 > 0) for i, kind in enumerate(KINDS)]
    assert compile_all((each, plan.choose(each)) for each in products) >= {"gemv", "gemm"}


def test_high_blocks_keep_their_products_asynchronous():
    """These are the shortest of registers: 8-bit weights with groups, in float16."""
    kind = Kind(Scheme("fp8", 128), torch.float32)
    products = [problem(kind, "sm_90", 1000, (n, 4096), bf16=False) for n in (9728, 10240, 28672)]
    products.append(problem(kind, "sm_90", 4000, bf16=False, num_experts=60, top_k=4, gated=True))
    assert "gemm" in compile_all((each, plan.choose(each)) for each in products)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("AOQUANT_CACHE", str(tmp_path / "cache"))
    return auxiliary.probe(GPUS["sm_80"]).program


def test_a_second_use_compiles_nothing(program, monkeypatch):
    code = compiler.machine_code(program)
    monkeypatch.delattr(compiler, "build")
    assert compiler.machine_code(program) == code


def test_architectures_do_not_share_an_entry(program):
    assert compiler.machine_code(program) != compiler.machine_code(auxiliary.probe(GPUS["sm_89"]).program)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:100], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_entry_is_replaced(program, damage):
    code = compiler.machine_code(program)
    (entry,) = compiler.cache_folder().iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiler.machine_code(program) == code
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(program):
    compiler.cache_folder().write_text("a file in the folder's place stops root too")
    assert compiler.machine_code(program) == compiler.build(program)[0]


def test_writers_at_the_same_time_leave_one_whole_entry(program):
    with ThreadPoolExecutor(6) as pool:
        (code,) = set(pool.map(compiler.machine_code, [program] * 6))
    (entry,) = compiler.cache_folder().iterdir()
    assert entry.read_bytes()[:-32] == code
