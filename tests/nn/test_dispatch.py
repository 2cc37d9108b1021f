import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.spy import quantized, quantized_linear, spy_fixture  # noqa: F401
from tests.weights import assert_product

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
OFFSETS = torch.tensor([2, 2, 5], dtype=torch.int32)

# Each is run on the quantized weight and on its float64 values. x is [5, 64], w is [24, 64] and b is [24].
MATRIX_PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w),
    "linear with keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "linear of a vector": lambda x, w, b: F.linear(x[0], w, b),
    "linear of no rows": lambda x, w, b: F.linear(x[:0], w, b),
    "linear of strided rows": lambda x, w, b: F.linear(x.T.contiguous().T.expand(2, 5, 64), w, b),
    "strided bias": lambda x, w, b: F.linear(x, w, b.repeat_interleave(2)[::2]),
    "scalar bias": lambda x, w, b: F.linear(x, w, b[0]),
    "@ T": lambda x, w, b: x[None] @ w.T,
    "@ mT": lambda x, w, b: x @ w.mT,
    "mm": lambda x, w, b: torch.mm(x, w.t()),
    "mm out": lambda x, w, b: torch.mm(x, w.t(), out=x.new_empty(5, 24)),
    "matmul": lambda x, w, b: x.matmul(w.transpose(-1, -2)),
    "on the left": lambda x, w, b: w @ x.T,
    "on the left of a vector": lambda x, w, b: w @ x[0],
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "addmm of a matrix": lambda x, w, b: torch.addmm(x[:, :24], x, w.t()),
    "addmm scaled": lambda x, w, b: b.addmm(x, w.t(), beta=2, alpha=-3),
    "addmm ignores at beta 0": lambda x, w, b: torch.addmm(b * torch.nan, x, w.t(), beta=0),
    "views": lambda x, w, b: F.linear(x, w.t().t().detach().data.contiguous()[:, :].to(x.dtype).to("cpu")),
}
# w is [3, 24, 64].
STACK_PRODUCTS = {
    "bmm": lambda x, w: torch.bmm(torch.stack([x, -x, x.flip(0)]), w.mT),
    "bmm of no rows": lambda x, w: torch.bmm(x[:0].expand(3, 0, 64), w.mT),
    "bmm on the left": lambda x, w: torch.bmm(w, x[:3].unsqueeze(-1)),
    "broadcast": lambda x, w: x @ w.permute(0, 2, 1),
    "broadcast batch": lambda x, w: x.view(5, 1, 1, 64) @ w.mT,
    "vector": lambda x, w: x[0] @ w.mT,
    "one expert": lambda x, w: F.linear(x, w[1]),
    "last expert": lambda x, w: x @ w.mT[-1, :, :],
    "expert by tensor": lambda x, w: F.linear(x, w[torch.tensor(2)]),
    "loop": lambda x, w: torch.cat([F.linear(x, expert) for expert in w]),
    "run of experts": lambda x, w: x @ w[1:].mT,
    "gathered experts": lambda x, w: torch.bmm(x.unsqueeze(1), w[torch.tensor([2, 0, 0, 1, 2])].mT),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MATRIX_PRODUCTS)
def test_products_with_a_matrix(spy, name, mode):
    weight, matrix = quantized(kernel="spy")
    x, bias = torch.randn(5, 64), torch.randn(24)
    with mode():
        out = MATRIX_PRODUCTS[name](x, weight, bias)
    torch.testing.assert_close(out, MATRIX_PRODUCTS[name](x.double(), matrix, bias.double()).float())
    assert spy.calls == ["written", "linear"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", STACK_PRODUCTS)
def test_products_with_a_stack(spy, name, mode):
    weight, matrices = quantized(kernel="spy", experts=(3,), reordered=True)
    x = torch.randn(5, 64)
    with mode():
        out = STACK_PRODUCTS[name](x, weight)
    torch.testing.assert_close(out, STACK_PRODUCTS[name](x.double(), matrices).float())
    assert spy.calls.count("written") == 1 + (name == "gathered experts")


@pytest.mark.parametrize("mode", MODES)
def test_grouped_mm(mode):
    weight, matrices = quantized(experts=(3,))
    x = torch.randn(5, 64)
    with mode():
        out = F.grouped_mm(x, weight.mT, offs=OFFSETS)
    assert_product(out[:2], x[:2], matrices[0])
    assert_product(out[2:], x[2:], matrices[2])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "operation",
    [
        lambda w: w + 1,
        lambda w: w.sum(),
        lambda w: w.mul_(2),
        lambda w: w.data.add_(torch.ones(64, 64)),  # how an adapter is merged
        lambda w: nn.init.normal_(w),
        lambda w: w[0],
        lambda w: w[:, :32],
        lambda w: w.view(-1),
        lambda w: w.to(torch.int8),
        lambda w: w.numpy(),
        lambda w: torch.cat([w, w]),
        lambda w: torch.zeros_like(w),
        lambda w: F.embedding(torch.tensor([1]), w, max_norm=1.0),
        # The weight is square, so that only its orientation tells these from a right product.
        lambda w: torch.ones(2, 64) @ w,
        lambda w: w.T @ torch.ones(64, 2),
        lambda w: F.linear(torch.ones(2, 64), w.T),
        lambda w: torch.addmm(torch.ones(64), torch.ones(2, 64), w),
        lambda w: F.linear(w, torch.ones(2, 64)),
        lambda w: w @ w.T,
    ],
)
def test_anything_else_raises_with_the_remedy(operation, mode):
    weight, matrix = quantized(64, 64)
    with mode(), pytest.raises(NotImplementedError, match=r"aoquant\.dequantize\(model\)"):
        operation(weight)
    assert torch.equal(weight.dequantize(), matrix.float())


def test_an_expert_that_does_not_exist():
    weight, _ = quantized(experts=(3,))
    with pytest.raises(IndexError):
        weight[3]
    with pytest.raises(RuntimeError, match="two batches of one size"):
        torch.bmm(torch.ones(2, 1, 64), weight.mT)


@pytest.mark.parametrize("training", [False, True])
def test_a_product_inside_one_of_torchs_own_functions(training):
    attention, floats = (nn.MultiheadAttention(64, 4, batch_first=True).train(training) for _ in range(2))
    weight, _ = quantized(64, 64)
    layer.install(attention.out_proj, "weight", weight)
    floats.load_state_dict(attention.state_dict())
    x = torch.randn(2, 5, 64, requires_grad=True)
    out, expected = attention(x, x, x)[0], floats(x, x, x)[0]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, expected)))
    with torch.inference_mode():
        torch.testing.assert_close(attention(x, x, x)[0], expected)


def test_setting_data_replaces_the_weight_in_every_layer_that_shares_it(spy):
    module, _ = quantized_linear()
    twin = nn.Linear(64, 24, bias=False)
    layer.install(twin, "weight", module.weight)
    other, matrix = quantized(dtype=torch.bfloat16, kernel="spy")
    module.weight.data = other
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    assert_product(twin(x), x, matrix)
    assert (twin.weight.dtype, twin.weight.kernel) == (torch.bfloat16, "spy")
    assert isinstance(twin.weight, nn.Parameter)


def test_float_data_is_refused():
    module, matrix = quantized_linear()
    with pytest.raises(ValueError, match="quantize again"):
        module.weight.data = torch.zeros(24, 64)
    assert torch.equal(module.weight.dequantize(), matrix.float())


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_safetensors_is_pointed_to_what_works():
    with pytest.raises(RuntimeError, match=r"aoquant\.save"):
        safetensors.torch.save(quantized_linear()[0].state_dict())


def test_a_quantized_weight_stays_frozen_and_says_so():
    module, _ = quantized_linear()
    with pytest.warns(UserWarning, match="cannot be trained"):
        module.requires_grad_(True)
    with pytest.warns(UserWarning, match="cannot be trained"):
        module.weight.requires_grad = True
    assert [parameter.requires_grad for parameter in module.parameters()] == [False, True]


def test_equal_compares_values_across_kernels(spy):
    weight, _ = quantized(experts=(2,))
    assert torch.equal(weight, QuantTensor.from_weight(weight.unpack(), torch.float32, kernel="spy"))
    assert not torch.equal(weight, quantized(experts=(2,))[0])
