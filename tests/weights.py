"""Random quantized weights, and float64 answers that share no code with the library."""

import torch

from aoquant.core.weight import Weight


def random_weight(scheme, out_features, in_features, *, experts=(), scale_dtype=None, reordered=False, device="cpu"):
    """Every code and zero point equally likely, with scales that are not powers of two."""
    shape = (*experts, out_features, in_features)
    groups = (*shape[:-1], -(-in_features // (scheme.group_size or in_features)))
    codes = torch.randint(1 << scheme.bits, shape, dtype=torch.uint8, device=device)
    if scheme.element == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    spread = {"int4": 6, "int8": 90, "fp8": 100, "fp4": 3}[scheme.element] * in_features**0.5
    scale_dtype = scale_dtype or (torch.bfloat16 if scheme.bits == 4 else torch.float32)
    scales = ((0.5 + torch.rand(groups, device=device)) / spread).to(scale_dtype)
    if scheme.per_tensor:
        scales = scales[..., :1, :].expand(groups).contiguous()
    zeros = None if scheme.symmetric else torch.randint(1 << scheme.bits, groups, dtype=torch.uint8, device=device)
    order = torch.rand(*experts, in_features, device=device).argsort().int() if reordered else None
    return Weight(scheme, codes, scales, zeros, order)


def minifloat(code, exponent_bits, mantissa_bits):
    mantissa = code % (1 << mantissa_bits) / (1 << mantissa_bits)
    exponent = (code >> mantissa_bits) % (1 << exponent_bits)
    bias = (1 << exponent_bits - 1) - 1
    size = (1 + mantissa) * 2.0 ** (exponent - bias) if exponent else mantissa * 2.0 ** (1 - bias)
    return -size if code >> exponent_bits + mantissa_bits else size


def exact(weight):
    """The weight's values in float64, with columns in input order."""
    scheme, device = weight.scheme, weight.codes.device
    decode = {"fp8": lambda code: minifloat(code, 4, 3), "fp4": lambda code: minifloat(code, 2, 1)}
    table = [decode.get(scheme.element, float)(code) for code in range(1 << scheme.bits)]
    values = torch.tensor(table, dtype=torch.float64, device=device)[weight.codes.long()]
    group = torch.arange(weight.codes.shape[-1], device=device) // (scheme.group_size or weight.codes.shape[-1])
    if scheme.element.startswith("int"):
        values -= 2 ** (scheme.bits - 1) if weight.zeros is None else weight.zeros[..., group]
    values *= weight.scales[..., group]
    if weight.order is not None:
        values = values.take_along_dim(weight.order.argsort().unsqueeze(-2), -1)
    return values


def assert_product(out, x, matrix, bias=None, *, slack=1.0):
    """`out` is `x @ matrix.T + bias`, but for rounding each weight and each result to `out`'s type.

    The weights' errors are independent, so they add as a root of squares. A wrong code is a whole step, which is far
    more than that. Float32 sums lose a little with each term.
    """
    x = x.double()
    expected = x @ matrix.T + (0 if bias is None else bias.double())
    assert out.shape == expected.shape
    info = torch.finfo(out.dtype)
    spread = (x.square() @ matrix.square().T).sqrt()
    summing = 2.0**-22 * x.shape[-1] ** 0.5
    underflow = info.tiny * info.eps * (1 + x.norm(dim=-1, keepdim=True))
    allowed = slack * ((info.eps + summing) * (expected.abs() + 2 * spread) + underflow)
    wrong = ~((out.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{out[wrong][0]} for {expected[wrong][0]}"
    )
