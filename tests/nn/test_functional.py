import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from aoquant.nn import functional, ops
from aoquant.nn.tensor import QuantTensor
from tests.spy import DEVICES, quantized, quantized_linear, spy_fixture  # noqa: F401
from tests.weights import assert_product

X, IDS, SHARES = torch.ones(5, 64), torch.zeros(5, 2, dtype=torch.int64), torch.ones(5, 2)


def test_an_eager_call_meets_neither_the_dispatcher_nor_the_subclass(spy, monkeypatch):
    module, matrix = quantized_linear(kernel="spy")
    gate_up, down = quantized(64, 64, experts=(3,), kernel="spy")[0], quantized(64, 32, experts=(3,), kernel="spy")[0]
    x = torch.randn(3, 64)
    spy.calls.clear()
    with monkeypatch.context() as patch, torch.no_grad():
        for name in ("linear", "experts", "swiglu_experts"):
            patch.delattr(ops, name)
        patch.setattr(QuantTensor, "__torch_function__", classmethod(lambda *call: pytest.fail(str(call[1]))))
        out = module(x)
        functional.experts(X, IDS, gate_up)
        assert functional.can_fuse(gate_up, down)
        functional.swiglu_experts(X, IDS, SHARES, gate_up, down)
    assert_product(out, x, matrix, module.bias)
    assert spy.calls == ["linear", "experts", "swiglu_experts"]


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.ones(3, 63), None, r"in_features=64, but got shape \[3, 63\]"),
        (torch.ones(()), None, "in_features=64"),
        (X.half(), None, "computes in torch.float32, but its input is torch.float16"),
        (X.long(), None, "its input is torch.int64"),
        (X.to("meta"), None, "is on cpu, but its input is on meta"),
        (X, torch.ones(24).bfloat16(), "its bias is torch.bfloat16"),
        (X, torch.ones(24, device="meta"), "its bias is on meta"),
    ],
)
def test_a_wrong_input_never_reaches_the_kernel(spy, x, bias, message):
    weight, _ = quantized(kernel="spy")
    with pytest.raises(RuntimeError, match=message):
        F.linear(x, weight, bias)
    assert spy.calls == ["written"]


def test_a_bias_of_the_wrong_length():
    with pytest.raises(RuntimeError, match=r"\(24\).*\(23\)"):
        F.linear(X, quantized()[0], torch.ones(23))


@pytest.mark.parametrize(
    ("x", "ids", "shares", "message"),
    [
        (X[:, :32], IDS, SHARES, "in_features=64"),
        (X.half(), IDS, SHARES, "its input is torch.float16"),
        (X[:4], IDS, SHARES, "ids"),
        (X[0], IDS, SHARES, "ids"),
        (X, IDS[:, 0], SHARES[:, 0], "ids"),
        (X, IDS.float(), SHARES, "integer ids"),
        (X, IDS.to("meta"), SHARES, "same device"),
        (X, IDS, SHARES[:, :1], "topk_weights"),
        (X, IDS, SHARES.long(), "topk_weights"),
        (X, IDS, SHARES.to("meta"), "topk_weights"),
        (torch.ones(5, 2, 64), IDS, SHARES, r"\[tokens, hidden_size\]"),
    ],
)
def test_wrong_routing_never_reaches_the_kernel(spy, x, ids, shares, message):
    gate_up, down = quantized(64, 64, experts=(3,), kernel="spy")[0], quantized(64, 32, experts=(3,), kernel="spy")[0]
    with pytest.raises(RuntimeError, match=message):
        functional.swiglu_experts(x, ids, shares, gate_up, down)
    assert spy.calls == ["written"] * 2


def test_experts_check_their_bias_and_convert_their_ids(spy):
    weight, matrices = quantized(experts=(3,), kernel="spy")
    x, bias = torch.randn(5, 64), torch.randn(3, 24)
    with pytest.raises(RuntimeError, match="a row for each expert"):
        functional.experts(x, IDS, weight, bias[0])
    out = functional.experts(x, torch.tensor([2, 1], dtype=torch.int32).expand(5, 2), weight, bias)
    assert_product(out[:, 1], x, matrices[1], bias[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_autocast(device, weight_dtype):
    module, matrix = quantized_linear(dtype=weight_dtype, kernel=None, device=device)
    module.bias.data = module.bias.data.bfloat16().to(weight_dtype)
    x = torch.randn(3, 64, device=device).bfloat16().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        out = module(x)
    assert out.dtype == torch.bfloat16
    assert_product(out, x, matrix, module.bias)
    out.sum().backward()
    assert_product(x.grad.bfloat16(), torch.ones_like(out), matrix.T)


def test_autocast_to_a_type_that_the_kernel_lacks(spy):
    module, matrix = quantized_linear(kernel="spy")
    x = torch.randn(3, 64).half()
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        out = module(x)
    assert out.dtype == torch.float16
    assert_product(out, x, matrix, module.bias)


def test_tracers_see_one_op():
    module, matrix = quantized_linear()
    module.requires_grad_(False)
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs)

    with Watch():
        module(X)
    assert seen == ["aoquant.linear.default"]
    graph = make_fx(module)(X)
    x = torch.randn(5, 64)
    assert "aoquant.linear" in graph.code
    assert_product(graph(x), x, matrix, module.bias)


def test_a_tangent_is_refused_and_not_dropped(spy):
    weight, _ = quantized(kernel="spy")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        F.linear(forward_ad.make_dual(X, X), weight)
