"""Host time of one eager call: a quantized `nn.Linear` beside a bfloat16 one, and our Python around the kernel.

    python benchmarks/eager.py

The layers are small, so that a GPU keeps up with the host and the clock sees the host alone. Each figure is the
quickest of many short rounds. "Idle kernel" rows return a ready tensor, which leaves only the way to the kernel.
"""

import timeit

import torch
from torch import nn

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.kernels.reference import Reference
from aoquant.nn import functional, layer
from aoquant.nn.tensor import QuantTensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, CALLS, ROUNDS = 256, 200, 100


class Idle(Reference):
    name = "idle"

    def linear(self, x, packed, spec, bias):
        return x

    def swiglu_experts(self, x, ids, shares, gate_up, down):
        return x


class IdleLinear(nn.Linear):
    """What torch spends on a float layer before it reaches `F.linear`."""

    def forward(self, x):
        return (x, self.weight, self.bias)[0]


def floats(bias, cls=nn.Linear):
    return cls(WIDTH, WIDTH, bias, DEVICE, torch.bfloat16)


def quantized(bias, string="int4wo-128", kernel=None):
    module = floats(bias)
    weight = round_to_nearest(module.weight, parse(string))
    layer.install(module, "weight", QuantTensor.from_weight(weight, torch.bfloat16, kernel=kernel))
    return module


def idle_experts(rows):
    weight = round_to_nearest(torch.randn(rows, WIDTH, device=DEVICE), parse("int4wo-128"))
    return QuantTensor.from_experts([weight] * 2, 2, torch.bfloat16, kernel="idle")


def microseconds(function, *arguments):
    timer = timeit.Timer("function(*arguments)", globals={"function": function, "arguments": arguments})
    times = []
    for _ in range(ROUNDS):
        times.append(timer.timeit(CALLS))
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return min(times) / CALLS * 1e6


@torch.no_grad()
def main():
    kernels.KERNELS["idle"] = Idle()
    x = torch.randn(1, 1, WIDTH, dtype=torch.bfloat16, device=DEVICE)
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, torch {torch.__version__}, µs a call")
    for bias in (False, True):
        print("with a bias" if bias else "without a bias")
        idle = quantized(bias, kernel="idle")
        print(f"  {microseconds(floats(bias, IdleLinear), x):6.2f}  float layer, without its matmul")
        print(f"  {microseconds(idle, x):6.2f}  quantized layer, idle kernel")
        print(f"  {microseconds(nn.functional.linear, x, idle.weight, idle.bias):6.2f}  F.linear, idle kernel")
        if DEVICE == "cuda":
            print(f"  {(baseline := microseconds(floats(bias), x)):6.2f}  bf16")
            for string in ("int4wo-128", "int8wo", "fp8wo"):
                module = quantized(bias, string)
                time = microseconds(module, x)
                print(f"  {time:6.2f}  {string} on {module.weight.kernel}, {time / baseline:.2f}× bf16")
    routing = torch.tensor([[0, 1]], device=DEVICE), torch.ones(1, 2, device=DEVICE)
    time = microseconds(functional.swiglu_experts, x[0], *routing, idle_experts(2 * WIDTH), idle_experts(WIDTH))
    print(f"experts\n  {time:6.2f}  checks of a fused block, idle kernel")


if __name__ == "__main__":
    main()
