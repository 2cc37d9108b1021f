"""What `apply_quant` did to a model, and the float model that it should then equal."""

import pytest
import torch

from aoquant import apply_quant, report
from aoquant.nn.tensor import QuantTensor
from tests.weights import exact


def quantized(model):
    return {name for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, QuantTensor)}


def reasons(model):
    return {weight.name: weight.reason for weight in report(model).weights if weight.reason}


def distance(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


@torch.no_grad()
def with_rounded_weights(original, model):
    """`original`, holding as floats the values that `model` holds as codes."""
    for name in quantized(model):
        weight, target = model.get_parameter(name), original.get_parameter(name)
        values = exact(weight.unpack())
        values = values.mT if weight.transposed else values
        assert distance(values, target) < 0.15
        target.copy_(values)
    return original


def assert_refused(model, error, message, *args, **kwargs):
    before, text = list(model.parameters()), report(model).to_dict()
    with pytest.raises(error, match=message):
        apply_quant(model, *args, **kwargs)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert report(model).to_dict() == text
