"""Quantizing on a device with no float64 and no float8, as Apple's MPS is, with the CPU standing in for it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import aoquant
from aoquant.core import elements, rounding
from aoquant.core.scheme import STRINGS
from tests.tiny_models import tiny
from tests.weights import DISTINCT


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
            raise TypeError(f"{func} makes a float64 tensor, which MPS does not support")
        return result


def test_the_mock_rejects_float64():
    with NoFloat64(), pytest.raises(TypeError, match="float64"):
        torch.ones(1).double()


@pytest.mark.parametrize("string", DISTINCT)
def test_rounding_needs_no_float64(string):
    matrix = torch.randn(8, 300)
    with NoFloat64():
        found = rounding.round_to_nearest(matrix, STRINGS[string]).dequantize()
    assert (found - matrix).norm() < 0.15 * matrix.norm()


@pytest.mark.parametrize(("config", "method"), [("int4wo-64", "best"), ("fp8wo", "awq"), ("auto-6bit", "gptq")])
def test_methods_need_no_float64(config, method):
    model, ids = tiny("llama", num_hidden_layers=1), torch.randint(3, 90, (8, 128))
    with NoFloat64():
        aoquant.apply_quant(model, config, method=method, calibration=ids)
    assert aoquant.report(model).coverage > 0.5


def test_scales_are_those_of_float64_maths():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.rand(2, 200_000, generator=generator) * 2.0 ** torch.randint(-90, 128, (200_000,), generator=generator)
    a[0] = b[0] = torch.finfo(torch.float32).max
    for other in (b, b / 1000, b * 0):
        assert torch.equal(rounding._min_max_scale(a, other, 15), ((a.double() + other) / 15).float())
    assert torch.equal(rounding._divide(a, 127), (a.double() / 127).float())


def test_fp8_codes_are_decoded_by_table_where_there_is_no_such_dtype(monkeypatch):
    assert not elements.has_fp8(torch.device("mps")) and elements.has_fp8(torch.device("cuda"))
    values = torch.randn(4, 500) * 100
    expected = values.to(torch.float8_e4m3fn).float()
    monkeypatch.setattr(elements, "has_fp8", lambda device: False)
    assert torch.equal(elements.ELEMENTS["fp8"].round_(values), expected)
