"""The matmuls of the API for engines, against float64."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import gelu, silu

from aoquant import hosting
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.kernels.cuda.runtime import launch


def exact(weight, config):
    return torch.stack([round_to_nearest(each, parse(config)).dequantize(torch.float64) for each in weight])


def assert_near(found, expected):
    assert ((found - expected).norm(dim=-1) <= 2 * torch.finfo(found.dtype).eps * expected.norm(dim=-1)).all()


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def compiled(function):
    return torch.compile(function, backend="eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("config", ["int4wo-128", "fp8wo", "nvfp4wo"])
def test_linear_eager_and_compiled(config):
    weight, bias, x = randn(48, 160), randn(48), randn(2, 3, 160)
    packed, expected = hosting.pack(weight, config), x.double() @ exact([weight], config)[0].T + bias
    assert all(type(each) is torch.Tensor for each in packed.buffers())
    assert packed.description.startswith(config)
    assert_near(hosting.linear(x, packed, bias), expected)
    assert_near(compiled(hosting.linear)(x, packed, bias), expected)


def check_moe(moe, device, gate=silu, activation=None):
    stacks, x = (randn(3, 64, 128, device=device) / 8, randn(3, 128, 32, device=device)), randn(3, 128, device=device)
    ids = torch.tensor([[0, 2], [1, -1], [2, 1]], dtype=torch.int32, device=device)
    shares, (first, second) = torch.rand(3, 2, device=device), (exact(each, "int4wo-32") for each in stacks)
    gates, ups = torch.einsum("tk,tenk->ten", x.double(), first[ids]).chunk(2, -1)
    expected = torch.einsum("ten,tekn,te->tk", gate(gates) * ups, second[ids], shares.double() * (ids >= 0))
    assert_near(moe(x, ids, shares, *(hosting.pack(each, "int4wo-32") for each in stacks), activation), expected)


def test_moe_eager_and_compiled_with_another_ranks_expert():
    for moe in hosting.moe, compiled(hosting.moe):
        check_moe(moe, "cpu")
        check_moe(moe, "cpu", gelu, lambda x: gelu(x[..., :32]) * x[..., 32:])


@pytest.mark.slow
def test_moe_on_the_cuda_kernels(marlin_device):
    check_moe(hosting.moe, marlin_device)


def test_warming_up_asks_for_every_kernel_that_a_call_then_needs(marlin_device, monkeypatch):
    weight, asked = hosting.pack(randn(80, 384, device=marlin_device), "int4wo-128"), []
    monkeypatch.setattr(launch, "_load_all", asked.append)
    for _ in range(2):
        hosting.warm_up([1, 40], weight)
    with launch.precompiling():
        for rows in 1, 40:
            hosting.linear(randn(rows, 384, device=marlin_device), weight)
    warmed, needed = asked
    assert warmed == needed
    assert len(needed) >= 2


def test_bad_input_is_refused():
    matrix, stack, x = hosting.pack(randn(16, 32), "int8wo"), hosting.pack(randn(2, 64, 32), "int8wo"), randn(1, 32)
    ids, shares, down = torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2), hosting.pack(randn(2, 32, 16), "int8wo")
    for call, message in [
        (lambda: hosting.pack(randn(8), "int8wo"), "float matrix"),
        (lambda: hosting.pack(randn(8, 8), "none"), "config string"),
        (lambda: hosting.pack(randn(8, 8) / 0, "int8wo"), "NaN or infinite"),
        (lambda: hosting.linear(randn(1, 31), matrix), "cannot take"),
        (lambda: hosting.linear(x.float(), matrix), "cannot take"),
        (lambda: hosting.linear(x, matrix, randn(15)), "bias"),
        (lambda: hosting.linear(x, stack), "linear takes a matrix"),
        (lambda: hosting.moe(x, ids, shares[:, :1], stack, down), "topk_weights"),
        (lambda: hosting.moe(x, ids, shares, stack, hosting.pack(randn(3, 32, 32), "int8wo")), "number of experts"),
        (lambda: hosting.moe(x, ids, shares, stack, down), "cannot take"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "name",
    ["visual.blocks.0.attn.qkv", "layers.0.mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_ba", "score"],
)
def test_towers_gates_and_heads_stay_float(name):
    assert hosting.skip_reason(name)
    assert hosting.skip_reason("model.layers.0.mlp.gate_up_proj") is None


@pytest.mark.slow
def test_it_imports_no_transformers_and_the_plug_ins_no_torch():
    code = """import sys, aoquant.integrations.vllm, aoquant.integrations.sglang
assert "torch" not in sys.modules
import torch
from aoquant import hosting
hosting.linear(torch.ones(1, 32), hosting.pack(torch.ones(8, 32), "int4wo-32"))
assert "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("string", ["int4wo-32", "int8wo"])
def test_a_weight_that_was_converted_with_its_model_is_refused(string):
    packed = hosting.pack(torch.randn(64, 128), string)
    torch.nn.Sequential(packed).half()
    with pytest.raises(ValueError, match="moved or converted"):
        hosting.linear(torch.randn(3, 128), packed)


def test_a_weight_of_another_kind_is_named():
    matrix = torch.randn(16, 32)
    for wrong in matrix.double(), matrix.to(torch.float8_e4m3fn), matrix.to("meta"):
        with pytest.raises(ValueError, match="needs values in"):
            hosting.pack(wrong, "int8wo")
    with pytest.raises(TypeError, match="not a ndarray"):
        hosting.pack(matrix.numpy(), "int8wo")
    with pytest.raises(TypeError, match="from pack or a ShardLoader"):
        hosting.linear(matrix, matrix)
