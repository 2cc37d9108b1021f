"""Random quantized weights, and float64 answers that share no code with the library."""

import torch

from aoquant.core.scheme import STRINGS
from aoquant.core.weight import Weight

TABLE_STRINGS = ["int4wo-32-sym", "nvfp4wo", "mxfp4wo", "nf4wo-64", "iq4wo-32"]  # 4 bits, with no zero points
# Every string, but for those of the above kinds in other group sizes.
DISTINCT = [name for name, each in STRINGS.items() if name in TABLE_STRINGS or each.bits == 8 or not each.symmetric]


def random_weight(scheme, out_features, in_features, *, experts=(), scale_dtype=None, reordered=False, device="cpu"):
    """Every code and zero point equally likely, with scales that are not powers of two."""
    shape = (*experts, out_features, in_features)
    groups = (*shape[:-1], -(-in_features // (scheme.group_size or in_features)))
    codes = torch.randint(1 << scheme.bits, shape, dtype=torch.uint8, device=device)
    if scheme.element == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    spread = {"int4": 6, "int8": 90, "fp8": 100, "fp4": 3, "nvfp4": 3, "iq4": 70}.get(scheme.element, 0.6)
    spread *= in_features**0.5
    scale_dtype = scale_dtype or (torch.bfloat16 if scheme.bits == 4 else torch.float32)
    scales = ((0.5 + torch.rand(groups, device=device)) / spread).to(scale_dtype)
    if scheme.per_tensor:
        scales = scales[..., :1, :].expand(groups).contiguous()
    zeros = None if scheme.symmetric else torch.randint(1 << scheme.bits, groups, dtype=torch.uint8, device=device)
    order = torch.rand(*experts, in_features, device=device).argsort().int() if reordered else None
    if scheme.element == "iq4":
        scales *= torch.randn(groups, device=device).sign()
    if scheme.element != "nvfp4":
        return Weight(scheme, codes, scales, zeros, order)
    # Every e4m3 scale that is not negative, and a tensor scale for each row.
    scales = torch.tensor([minifloat(code, 4, 3) for code in range(127)], dtype=torch.float16, device=device)
    row_scales = (0.5 + torch.rand(*shape[:-1], 1, device=device)) / (100 * spread)
    return Weight(scheme, codes, scales[torch.randint(127, groups, device=device)], zeros, order, row_scales)


def minifloat(code, exponent_bits, mantissa_bits):
    mantissa = code % (1 << mantissa_bits) / (1 << mantissa_bits)
    exponent = (code >> mantissa_bits) % (1 << exponent_bits)
    bias = (1 << exponent_bits - 1) - 1
    size = (1 + mantissa) * 2.0 ** (exponent - bias) if exponent else mantissa * 2.0 ** (1 - bias)
    return -size if code >> exponent_bits + mantissa_bits else size


# As bitsandbytes' `get_4bit_type` gives them.
_NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0, 0.0795803, 0.1609302]
_NF4 += [0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_BNB_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
TABLES = {
    "fp4": [minifloat(code, 2, 1) for code in range(16)],
    "nvfp4": [minifloat(code, 2, 1) for code in range(16)],
    "nf4": torch.tensor(_NF4).tolist(),
    "bnbfp4": torch.tensor([*_BNB_FP4, *(-value for value in _BNB_FP4)]).tolist(),
    "iq4": [-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}


def exact(weight):
    """The weight's values in float64, with columns in input order."""
    scheme, device = weight.scheme, weight.codes.device
    decode = (lambda code: minifloat(code, 4, 3)) if scheme.element == "fp8" else float
    table = TABLES.get(scheme.element) or [decode(code) for code in range(1 << scheme.bits)]
    values = torch.tensor(table, dtype=torch.float64, device=device)[weight.codes.long()]
    group = torch.arange(weight.codes.shape[-1], device=device) // (scheme.group_size or weight.codes.shape[-1])
    if scheme.element.startswith("int"):
        values -= 2 ** (scheme.bits - 1) if weight.zeros is None else weight.zeros[..., group]
    values *= weight.scales[..., group]
    if weight.row_scales is not None:
        values *= weight.row_scales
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
