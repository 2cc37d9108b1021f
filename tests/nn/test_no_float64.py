"""Measuring and running a model on a device that has no float64, as Apple's MPS has none."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import aoquant
from tests.pretrained import embedding_model
from tests.tiny_models import tiny, tokens


class NoFloat64(TorchFunctionMode):
    """Takes the models' tensors, and all that is made from them or on their device, to be on MPS until `.cpu()`."""

    def __init__(self, *models):
        super().__init__()
        for tensor in (tensor for model in models for tensor in (*model.parameters(), *model.buffers())):
            self._mark([tensor, *getattr(tensor, "packed", ())])

    def _mark(self, values):
        for tensor in (value for value in values if isinstance(value, torch.Tensor)):
            if tensor.dtype == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
            tensor.on_mps = True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, given = func(*args, **kwargs or {}), tree_leaves((args, kwargs))
        if func is torch.Tensor.cpu:
            return result.clone()
        if any(isinstance(value, torch.device) or getattr(value, "on_mps", False) for value in given):
            self._mark(tree_leaves(result))
        return result


def test_the_mock_rejects_float64_on_the_device_alone():
    with NoFloat64(model := torch.nn.Linear(2, 2)):
        output = model(torch.ones(2))
        assert output.cpu().double().dtype == torch.float64
        with pytest.raises(TypeError, match="float64"):
            output.double()
        with pytest.raises(TypeError, match="float64"):
            torch.zeros(1, dtype=torch.float64, device=output.device)


@pytest.mark.parametrize("family", ["llama", "mixtral", "bert"])
def test_reporting_and_evaluating_need_no_float64_there(family, tmp_path):
    embeds = family == "bert"
    reference = aoquant.load(embedding_model(tmp_path)) if embeds else tiny(family)
    model = aoquant.apply_quant(copy.deepcopy(reference), "int4wo-32", kernel="reference")
    texts = ["One", "Two words", "And three more", "Four"] if embeds else tokens()

    def measure():
        return aoquant.report(model).to_dict(), aoquant.evaluate(model, texts, reference=reference)

    expected = measure()
    with NoFloat64(model, reference):
        assert measure() == expected
