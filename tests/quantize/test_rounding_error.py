import pytest
import torch

from aoquant import kernels
from aoquant.core.scheme import STRINGS, Scheme, parse
from aoquant.core.weight import Weight
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.rounding_error import rounding_error
from aoquant.quantize.torchao_config import quantize
from tests.spy import DEVICES


def true_error(floats, tensor):
    rows = (floats.mT if tensor.transposed else floats).double()
    return ((tensor.unpack().dequantize(torch.float64) - rows).norm(dim=-1) / rows.norm(dim=-1)).mean().item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "transposed"), [((200, 328), False), ((6, 256, 72), True)])
def test_it_is_near_the_true_error(shape, transposed, device):
    floats = torch.randn(shape, device=device, dtype=torch.bfloat16)
    for scheme in set(STRINGS.values()):
        tensor = quantize(floats, scheme, transposed=transposed)
        assert rounding_error(tensor) == pytest.approx(true_error(floats, tensor), rel=0.06), scheme


@pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo"])
def test_a_gpus_layout_gives_the_same_figure(string, monkeypatch):
    monkeypatch.setattr(Marlin, "why_not", lambda *_: None)
    monkeypatch.setattr(kernels.KERNELS["marlin"], "device_types", None)
    floats = torch.randn(5, 70, 200, dtype=torch.bfloat16)
    assert len({rounding_error(quantize(floats, parse(string), kernel=name)) for name in ("marlin", "reference")}) == 1


def test_it_shows_outliers():
    floats = torch.randn(64, 1024)
    calm = rounding_error(quantize(floats, parse("int8wo")))
    floats[:, 0] = 20
    tensor = quantize(floats, parse("int8wo"))
    assert 4 * calm < rounding_error(tensor) == pytest.approx(true_error(floats, tensor), rel=0.02)


def test_zeros_lose_nothing_whatever_their_scale():
    assert rounding_error(quantize(torch.zeros(4, 64), parse("int4wo-32"))) == 0
    codes = torch.tensor([[8] * 32 + [10] * 32], dtype=torch.uint8)
    weight = Weight(Scheme("int4", 32), codes, torch.tensor([[100.0, 1.0]]))
    assert rounding_error(QuantTensor.from_weight(weight, torch.float32)) == pytest.approx(12**-0.5 / 2, rel=0.005)


def test_no_values_and_broken_values_give_no_figure():
    assert rounding_error(quantize(torch.randn(4, 64), parse("int8wo")).to("meta")) is None
    weight = Weight(Scheme("int8"), torch.ones(1, 32, dtype=torch.uint8), torch.tensor([[float("nan")]]))
    assert rounding_error(QuantTensor.from_weight(weight, torch.float32)) is None
