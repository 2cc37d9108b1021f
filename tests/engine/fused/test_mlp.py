"""All of a layer after its mixer, and the projection that follows it, against float64."""

import pytest
import torch

from aoquant.core.scheme import Scheme
from aoquant.engine.fused import mlp
from aoquant.engine.fused.projection import Projection
from aoquant.kernels.cuda.moe.route import MoeRoute
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.kernels.cuda.runtime import launch
from tests.engine.fused.layers import Maker, normed, rest, through
from tests.kernels.cuda.cases import ACT_ORDER, Kind, own

INT4, MXFP4 = own("int4wo-128"), Kind(Scheme("fp4", 32), torch.bfloat16)
# The launches at one token, with the next layer's first.
LAUNCHES = {"llama": 4, "granite": 4, "gemma": 7, "qwen3_moe": 4, "qwen3_5_moe": 4, "granite_moe": 4}
LAUNCHES |= {"deepseek": 4, "gpt_oss": 4, "gemma_moe": 6}


def check(maker, family, all_rows):
    layer, norm = getattr(maker, family)(), maker.norm(True)
    following = [maker.linear(rows, maker.hidden, rows == 16) for rows in (48, 16, 32, 24)]
    assert mlp.why_not(layer) is None
    fused, projection = mlp.Rest(layer, mlp.Kernels(norm.weight)), Projection(following, maker.hidden)
    assert not fused.may_wait
    eps = torch.finfo(maker.dtype).eps
    for rows in all_rows:
        inputs = [maker.randn(4 * rows + 60, width) for width in (maker.hidden, maker.mixed, 96)]
        wanted, margins = rest(layer, *inputs[:2], inputs[2][:, 32:64])
        clear = margins.topk(rows).indices  # so that no rounding can tip the routing
        assert margins[clear].min() > 4 * eps
        (base, mixed, extra), wanted = (each[clear] for each in inputs), wanted[clear]
        residual, outputs = projection.after_norm(fused(Residual(base), mixed, extra[:, 32:64]), norm)
        projected = torch.cat([through(each, normed(wanted, norm)) for each in following], 1)
        allowed = 0.1 if maker.kind and maker.kind.scheme.activation else 3 * eps  # a dozen roundings of eps / 4 each
        for found, expected in (residual.base, wanted), (torch.cat(outputs, 1), projected):
            assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item() <= allowed, rows


def small(kind, device, dtype=torch.float16):
    return Maker(kind, device, dtype, hidden=136, mixed=72, inner=48)


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("gemma", "gpt_oss", "gemma_moe", "deepseek") else pytest.param(name, marks=pytest.mark.slow)
        for name in LAUNCHES
    ],
)
def test_one_token(marlin_device, monkeypatch, family):
    launched, sender = [], launch._sender

    def counting(own, *rest):
        send = sender(own, *rest)
        return lambda: (launched.append(own.program.source.name), send())

    monkeypatch.setattr(launch, "_sender", counting)
    check(small(INT4, marlin_device), family, [1, 1])  # the second meets the first's board
    assert marlin_device.type == "cuda" or launched.count("gemv") == 2 * (LAUNCHES[family] - (family == "gemma"))


def test_blocks_that_wait_in_vain_route_for_themselves(marlin_device, monkeypatch):
    board = MoeRoute.board

    def out_of_step(own, *shape):
        entries = board(own, *shape)
        return entries.copy_(torch.arange(len(entries)) << 40)

    monkeypatch.setattr(MoeRoute, "board", out_of_step)
    check(small(INT4, marlin_device), "gpt_oss", [1])


def test_a_prompt_with_biased_and_interleaved_experts(marlin_device):
    check(small(INT4, marlin_device), "gpt_oss", [20])


@pytest.mark.slow
@pytest.mark.parametrize("family", LAUNCHES)
def test_more_tokens(marlin_device, family):
    check(small(INT4, marlin_device), family, [2, 13, 140])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [MXFP4, own("nvfp4wo"), own("nf4wo-64"), ACT_ORDER, own("int8wo"), None], ids=str)
@pytest.mark.parametrize("family", ["gpt_oss", "gemma_moe", "granite_moe"])
def test_other_weights(marlin_device, family, kind):
    check(small(kind, marlin_device, torch.bfloat16), family, [1, 20])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "kind", "sizes"),
    [
        ("qwen3_5_moe", INT4, (2048, 4096, 512, 256, 8)),
        ("gemma_moe", INT4, (2816, 4096, 704, 128, 8)),
        ("gpt_oss", INT4, (2880, 4096, 2880, 32, 4)),
        ("gpt_oss", MXFP4, (2880, 4096, 2880, 32, 4)),
        ("qwen3_5_moe", own("nvfp4wo"), (2048, 4096, 512, 64, 8)),
        ("qwen3_5_moe", own("nf4wo-64"), (2048, 4096, 512, 64, 8)),
        ("glm", INT4, (2048, 5120, 1536, 64, 4)),
        ("granite", own("fp8dq"), (2048, 2048, 8192)),
        ("gemma", INT4, (5376, 8192, 21504)),
        ("deepseek", INT4, (2048, 2048, 256, 64, 4)),
        ("deepseek", INT4, (7168, 2048, 256, 256, 8)),
        pytest.param("qwen3_5_moe", INT4, (2048, 4096, 512, 512, 10), marks=pytest.mark.slow),
        pytest.param("gpt_oss", own("int8dq"), (2880, 4096, 2880, 32, 4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_real_sizes(family, kind, sizes):
    check(Maker(kind, torch.device("cuda", 0), torch.bfloat16, *sizes), family, [1, 1, 4, 200, 300])


def test_what_the_kernels_would_misread_is_refused():
    maker = small(None, torch.device("cpu"))
    layer, gate = maker.gemma_moe(), maker.linear(1, maker.hidden)
    assert "same dtype" in mlp.why_not(layer._replace(post_mlp_norm=Norm(torch.ones(maker.hidden), 0.1)))
    assert "float64" in mlp.why_not(layer._replace(scalar=torch.ones(1).double()))
    assert "shared expert" in mlp.why_not(layer._replace(mlp=layer.mlp._replace(shared_gate=gate)))
