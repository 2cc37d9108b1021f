"""A kernel that records its calls, and quantized layers to try it on."""

import pytest
import torch
from torch import nn

from aoquant import kernels
from aoquant.core.scheme import parse
from aoquant.kernels.base import Packed
from aoquant.kernels.reference import Reference
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.weights import exact, random_weight

INT4 = parse("int4wo-32")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Spy(Reference):
    """The reference in a layout of its own, which shows wherever packed bytes are taken for another kernel's."""

    name = "spy"
    device_types = ("cpu",)

    def __init__(self):
        self.calls = []

    def why_not(self, spec, device, dtype):
        return "it has no float16" if dtype == torch.float16 else None

    def pack(self, weight):
        codes, *rest = super().pack(weight)
        return Packed(~codes.flatten(), *rest)

    def unpack(self, packed, spec):
        return super().unpack(packed._replace(codes=~packed.codes.view(spec.out_features, -1)), spec)

    def written(self, packed):
        self.calls.append("written")

    def linear(self, x, packed, spec, bias):
        assert x.dtype != torch.float16 and x.shape[-1] == spec.in_features
        assert bias is None or (bias.dtype, bias.shape, bias.stride()) == (x.dtype, (spec.out_features,), (1,))
        self.calls.append("linear")
        # Like a CUDA kernel, it is invisible to autograd and autocast.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return super().linear(x, packed, spec, bias)

    def experts(self, x, ids, *rest):
        assert ids.dtype == torch.int64 and ids.is_contiguous()
        return self._as_one_call("experts", super().experts, x, ids, *rest)

    def swiglu_experts(self, *arguments):
        return self._as_one_call("swiglu_experts", super().swiglu_experts, *arguments)

    def _as_one_call(self, name, run, *arguments):
        before = len(self.calls)
        with torch.no_grad():
            out = run(*arguments)
        self.calls[before:] = [name]
        return out


@pytest.fixture(name="spy")
def spy_fixture(monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "spy", Spy())
    return kernels.KERNELS["spy"]


def quantized(out_features=24, in_features=64, *, scheme=INT4, dtype=torch.float32, kernel="reference", **how):
    """A `QuantTensor`, and its values as float64 `[..., N, K]`."""
    transposed = how.pop("transposed", False)
    weight = random_weight(scheme, out_features, in_features, **how)
    return QuantTensor.from_weight(weight, dtype, transposed=transposed, kernel=kernel), exact(weight)


def quantized_linear(out_features=24, in_features=64, **how):
    weight, matrix = quantized(out_features, in_features, **how)
    module = nn.Linear(in_features, out_features, dtype=weight.dtype, device=weight.device)
    layer.install(module, "weight", weight)
    return module, matrix


def captured(run, device):
    """`run` as the replay of a CUDA graph. On the CPU it is called again, which keeps the GPU test's body in use."""
    run = torch.no_grad()(run)
    if device == "cpu":
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay():
        graph.replay()
        return out

    return replay
