"""Products against float64, on a GPU or in the emulator."""

import torch

from aoquant.core.spec import Spec
from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.gemm import plan
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.reference import quantize_activations
from tests.weights import assert_product, exact


class Watched(Marlin):
    """Remembers which launches quantized their input, so that the float64 side can do the same."""

    def __init__(self, describe, device="cuda"):
        super().__init__(describe, self.choose)
        self.quantized, self.forced, self.gpu, self.device = {}, None, describe(0), device

    def choose(self, problem):
        tiling = self.forced or plan.choose(problem)
        self.quantized[problem.layout.spec, problem.m] = getattr(tiling, "quantized", False)
        return tiling

    def seen(self, x, spec, rows):
        """x as the product took it, and the slack for fp8 tensor cores, whose sums keep only 14 bits."""
        if not self.quantized.get((spec, rows)):
            return x.double(), 1
        values, scales = quantize_activations(x.reshape(-1, x.shape[-1]), spec.scheme)
        loose = 2**-11 * (4 + x.shape[-1] ** 0.5) / torch.finfo(x.dtype).eps
        return (values.double() * scales).view(x.shape), 1 + loose * (spec.scheme.activation == "fp8")


def pack(marlin, weight):
    if weight.codes.ndim == 2:
        packed = marlin.pack(weight)
    else:
        each = [marlin.pack(weight.expert(index)) for index in range(len(weight.codes))]
        packed = Packed._make(None if parts[0] is None else torch.stack(parts) for parts in zip(*each, strict=True))
    marlin.written(packed)
    return packed, Spec.of(weight)


def randn(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.randn(shape, device=device).to(dtype)


def normal(device, dtype):
    return lambda *shape: torch.randn(shape, dtype=dtype, device=device)


def assert_rounded(found, wanted, times=1):
    info = torch.finfo(found.dtype)
    torch.testing.assert_close(found.double(), wanted, rtol=times * info.eps, atol=info.tiny + 1e-6)


def poison(size, device):
    """Leave NaN in the memory that the next result will get, so that a missed element shows."""
    torch.full([size], torch.nan, dtype=torch.float16, device=device).view(torch.int16).fill_(-1)


def check_dense(marlin, weight, rows_list, dtype):
    (packed, spec), matrix = pack(marlin, weight), exact(weight)
    for rows in rows_list:
        x = randn(rows, spec.in_features, dtype=dtype, device=marlin.device)
        bias = randn(spec.out_features, dtype=dtype, device=marlin.device) if rows % 2 else None
        poison(rows * spec.out_features, marlin.device)
        out = marlin.linear(x, packed, spec, bias)
        seen, slack = marlin.seen(x, spec, rows)
        assert_product(out, seen, matrix, bias, slack=slack)
        assert torch.equal(out, marlin.linear(x, packed, spec, bias))


def choices(tokens, experts, top_k, device):
    """Uneven routing: expert 0 is overloaded, expert 1 is empty, and the last slot names no expert."""
    scores = torch.rand(tokens, experts, device=device)
    scores[:, 0] += 0.5
    scores[:, 1] = -1
    ids = scores.topk(top_k).indices
    if tokens > 1:
        ids[-1, -1] = experts
    return ids


def check_experts(marlin, weight, top_k, tokens_list, dtype):
    (packed, spec), experts = pack(marlin, weight), len(weight.codes)
    for tokens in tokens_list:
        ids = choices(tokens, experts, top_k, marlin.device)
        x = randn(tokens, *[top_k] * (tokens % 3 == 2), spec.in_features, dtype=dtype, device=marlin.device)
        bias = randn(experts, spec.out_features, dtype=dtype, device=marlin.device)
        poison(ids.numel() * spec.out_features, marlin.device)
        out = marlin.experts(x, ids, packed, spec, bias)
        seen, slack = marlin.seen(x, spec, ids.numel())
        seen = seen if x.ndim == 3 else seen[:, None].expand(-1, top_k, -1)
        assert not out[ids == experts].any()
        for expert in ids[ids < experts].unique().tolist():
            chosen = ids == expert
            assert_product(out[chosen], seen[chosen], exact(weight.expert(expert)), bias[expert], slack=slack)
        assert torch.equal(out, marlin.experts(x, ids, packed, spec, bias))


def check_swiglu(marlin, kind, shape, tokens_list, dtype):
    experts, top_k, hidden, inner = shape
    gate_up = kind.weight(2 * inner, hidden, experts=[experts], device=marlin.device)
    down = kind.weight(hidden, inner, experts=[experts], device=marlin.device)
    packed = pack(marlin, gate_up), pack(marlin, down)
    for tokens in tokens_list:
        x = randn(tokens, hidden, dtype=dtype, device=marlin.device)
        ids = choices(tokens, experts, top_k, marlin.device)
        shares = torch.rand(ids.shape, device=marlin.device).to(dtype if tokens % 2 else torch.float32)
        out = marlin.swiglu_experts(x, ids, shares, *packed)
        expected = torch.zeros(tokens, hidden, dtype=torch.float64, device=marlin.device)
        for expert in ids[ids < experts].unique().tolist():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = (x[rows].double() @ exact(gate_up.expert(expert)).T).chunk(2, 1)
            expected[rows] += (gate * gate.sigmoid() * up) @ exact(down.expert(expert)).T * shares[rows, slots, None]
        # Each token's error comes from a few roundings to x's type, or to 8 bits where the scheme does that.
        allowed = 0.2 if kind.scheme.activation else 2 * torch.finfo(dtype).eps
        assert ((out - expected).norm(dim=1) <= allowed * expected.norm(dim=1)).all(), tokens
        assert torch.equal(out, marlin.swiglu_experts(x, ids, shares, *packed))
