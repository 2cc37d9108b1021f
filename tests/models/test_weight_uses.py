import pytest
import torch
import torch.nn.functional as F
from torch import nn

from aoquant import apply_quant, dequantize, report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.proj = nn.Linear(32, 32), nn.Linear(32, 32)
        self.stack = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)])


class Multiplies(Block):
    def forward(self, x):
        return (self.proj.weight @ self.plain(x).T).T


class Inherits(Multiplies):
    def forward(self, x):
        return super().forward(x) + 1


class Overrides(Multiplies):
    def forward(self, x):
        return self.proj(x)


class Indirect(Block):
    @property
    def doubled(self):
        layer = self.proj
        return layer.weight * 2

    @torch.no_grad()
    def project(self, x):
        return x @ self.doubled

    def forward(self, x):
        return self.project(x)


class Static(Block):
    @staticmethod
    def project(x, layer):
        return x @ layer.weight.square()

    def forward(self, x):
        return self.project(self.plain(x), self.proj)


def project(x, layer):
    return x @ layer.weight.square()


class Delegates(Block):
    def forward(self, x):
        return project(self.plain(x), layer=self.proj)


class Loops(Block):
    def forward(self, x):
        return x @ sum(layer.weight for layer in self.stack)


class Indexes(Block):
    def forward(self, x):
        return x @ self.stack[1].weight.abs()


class IndexesFromTheEnd(Block):
    def forward(self, x):
        return x @ self.stack[-1].weight.abs()


class Looks(Block):
    def reset_parameters(self):
        self.proj.weight.data.zero_()

    def forward(self, x):
        if isinstance(self.proj.weight, torch.Tensor) and self.proj.weight is not None:
            x = x.to(self.proj.weight.device, self.proj.weight.dtype)
        if self.training and self.proj.weight.shape[0]:
            x = x @ self.proj.weight.exp()
        return F.linear(x, self.proj.weight) + x @ self.plain.weight.T


class Swaps(Block):
    def forward(self, x):
        return F.linear(self.proj.weight, x)


class Normalized(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight), self.bias)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def left_float(model):
    apply_quant(model.eval(), "int8wo", kernel="reference")
    floats = {weight.name.removesuffix(".weight"): weight.reason for weight in report(model).weights if weight.reason}
    assert all("reads the weight directly" in reason for reason in floats.values())
    x = torch.randn(3, 32)
    out = model(x)
    torch.testing.assert_close(out, dequantize(model)(x))
    return set(floats)


pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be quantized")


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Multiplies, {"proj"}),
        (Inherits, {"proj"}),
        (Overrides, set()),
        (Indirect, {"proj"}),
        (Static, {"proj"}),
        (Delegates, {"proj"}),
        (Loops, {"stack.0", "stack.1"}),
        (Indexes, {"stack.1"}),
        (IndexesFromTheEnd, {"stack.0", "stack.1"}),
        (Looks, set()),
        (Swaps, {"proj"}),
    ],
)
def test_a_weight_that_is_used_as_a_tensor_stays_float(cls, expected):
    assert left_float(cls()) == expected


def test_linear_subclasses():
    assert left_float(nn.Sequential(Normalized(32, 32), Scaled(32, 32))) == {"0"}


def test_a_class_with_no_source_is_judged_by_the_names_that_it_uses():
    scope = {"Block": Block}
    exec("class Typed(Block):\n def forward(self, x): return x @ self.proj.weight.abs()", scope)
    assert left_float(scope["Typed"]()) == {"proj"}
