import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import aoquant
from aoquant import kernels, stored
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.nn.tensor import QuantTensor
from tests.spy import quantized, quantized_linear, spy_fixture  # noqa: F401
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import DISTINCT, assert_product, exact

# Written by the first release, with each weight's float64 values beside it. Never write these files again.
FROZEN = Path(__file__).parent / "frozen"
SCHEMES = [*dict.fromkeys(map(STRINGS.get, DISTINCT)), Scheme("int8", 32, symmetric=False)]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("how", [{}, {"experts": (2,), "transposed": True, "reordered": True}], ids=["matrix", "stack"])
def test_a_round_trip_is_exact(scheme, how):
    weight, _ = quantized(9, 77, scheme=scheme, dtype=torch.float16, kernel=None, **how)
    for loaded in (torch.load(saved(weight), weights_only=True), pickle.loads(pickle.dumps(weight))):
        assert (loaded.shape, loaded.dtype, loaded.kernel) == (weight.shape, weight.dtype, weight.kernel)
        assert loaded.unpack().same_as(weight.unpack()) and not isinstance(loaded, nn.Parameter)


def test_the_record_is_the_same_for_every_kernel(spy):
    weight = quantized(32, 128)[0].unpack()
    for kernel in ("spy", "cpu", "reference"):
        record = stored.record(QuantTensor.from_weight(weight, torch.float32, kernel=kernel))
        (matrix,) = record["matrices"]
        assert torch.equal(matrix["codes"], weight.codes[:, 0::2] + 16 * weight.codes[:, 1::2])
        assert torch.equal(matrix["scales"], weight.scales) and torch.equal(matrix["zeros"], weight.zeros)


def test_a_file_is_as_small_as_the_weight():
    stack, _ = quantized(256, 512, experts=(4,))
    assert len(saved(stack[1]).getvalue()) < stack.packed_bytes / 4 + 4000


def test_a_forced_kernel_that_no_longer_exists(spy, monkeypatch):
    weight, matrix = quantized(kernel="spy")
    assert torch.load(saved(weight)).kernel == "spy"
    file = saved(weight)
    monkeypatch.delitem(kernels.KERNELS, "spy")
    loaded = torch.load(file)
    assert "no such kernel" in loaded.notes[0] and torch.equal(exact(loaded.unpack()), matrix)


def test_the_meta_device():
    weight, _ = quantized(experts=(2,), reordered=True)
    for loaded in (torch.load(saved(weight), map_location="meta"), torch.load(saved(weight.to("meta")))):
        assert (loaded.is_meta, loaded.shape, loaded.spec) == (True, weight.shape, weight.spec)


def test_loading_into_a_model_never_writes_to_a_mapped_file(tmp_path):
    module, matrix = quantized_linear()
    torch.save(module.state_dict(), tmp_path / "state.pt")
    module.load_state_dict(torch.load(tmp_path / "state.pt", mmap=True), assign=True)
    module.load_state_dict(quantized_linear()[0].state_dict())
    assert torch.equal(exact(torch.load(tmp_path / "state.pt")["weight"].unpack()), matrix)


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="upgrade aoquant"):
        stored.rebuild_tensor({"version": 3})


def test_weights_saved_by_the_first_release():
    samples = torch.load(FROZEN / "weights_v1.pt", weights_only=True)
    assert len(samples) == 7
    for name, (weight, values) in samples.items():
        assert str(weight.spec.scheme) == {"fp4wo-32": "mxfp4wo"}.get(name, name)
        assert torch.equal(weight.double().dequantize(), values)


def test_a_layer_pickled_by_the_first_release():
    module, matrix = torch.load(FROZEN / "layer_v1.pt", weights_only=False)
    x = torch.randn(3, 64)
    assert_product(module(x), x, matrix, module.bias)
    assert isinstance(module.weight, nn.Parameter) and "int4wo-32" in repr(module)


def test_a_model_and_its_state_in_a_new_process(tmp_path):
    model = aoquant.apply_quant(tiny("mixtral"), "int4wo-32")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    torch.save((model, tokens(), outputs(model)), tmp_path / "model.pt")
    script = """
import aoquant, torch
state = torch.load("state.pt")
model, tokens, expected = torch.load("model.pt", weights_only=False)
assert torch.equal(model(tokens).logits, expected)
assert "down_proj=int4wo-32" in repr(model)
model.load_state_dict(state)
assert torch.equal(model(tokens).logits, expected)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_map_location_repacks():
    weight, matrices = quantized(72, 320, dtype=torch.bfloat16, kernel=None, experts=(2,), device="cuda")
    same, on_cpu = torch.load(saved(weight)), torch.load(saved(weight), map_location="cpu")
    back = torch.load(saved(on_cpu), map_location="cuda")
    assert (same.kernel, same.device) == (back.kernel, back.device) == ("marlin", weight.device)
    assert on_cpu.device.type == "cpu" and on_cpu.kernel != "marlin"
    assert all(torch.equal(exact(each.unpack()).cuda(), matrices) for each in (same, on_cpu, back))
