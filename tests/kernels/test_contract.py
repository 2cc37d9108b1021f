"""What every kernel promises, checked against float64."""

import itertools
import re

import pytest
import torch

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.core.spec import Spec
from aoquant.kernels import KERNELS
from aoquant.kernels.base import Packed
from aoquant.kernels.reference import quantize_activations
from tests.kernels import fake_cuda
from tests.weights import DISTINCT, assert_product, exact, random_weight

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OWN = list(dict.fromkeys(map(STRINGS.get, DISTINCT)))
FROM_CHECKPOINTS = [
    Scheme("int4", 128),
    Scheme("int4"),
    Scheme("int4", 96, symmetric=False),
    Scheme("int4", 16, symmetric=False),
    Scheme("int8", 32),
    Scheme("int8", 128, symmetric=False),
    Scheme("int8", symmetric=False),
    Scheme("fp8", 128),
    Scheme("fp8", 128, activation="fp8"),
    Scheme("bnbfp4", 48),
]
# The schemes that each kernel turns down, so that a new refusal cannot pass for a test.
REFUSES = {
    "cpu": lambda scheme: scheme.element == "int4" and scheme.group_size == 16,
    "tinygemm": lambda scheme: scheme.element != "int4" or scheme.group_size == 16,
    "scaled_mm": lambda scheme: not scheme.activation or scheme.group_size is not None,
}
ON_CUDA = ("tinygemm", "scaled_mm", "reference")
ON_CPU = [name for name, kernel in KERNELS.items() if name in ON_CUDA or "cpu" in (kernel.device_types or ["cpu"])]


def cases(schemes):
    return pytest.mark.parametrize(
        "backend",
        [
            pytest.param((name, device, scheme), id=f"{name}-{device}-{scheme}", marks=marks)
            for names, device, marks in ((ON_CPU, "cpu", ()), (ON_CUDA, "cuda", pytest.mark.gpu))
            for name in names
            for scheme in schemes
            if not REFUSES.get(name, lambda _: False)(scheme)
        ],
        indirect=True,
    )


class Backend:
    def __init__(self, name, device, scheme):
        self.kernel, self.device, self.scheme = KERNELS[name], torch.device(device), scheme

    def weight(self, out_features, in_features, **options):
        return random_weight(self.scheme, out_features, in_features, device=self.device, **options)

    def pack(self, weight):
        spec = Spec.of(weight)
        assert self.kernel.why_not(spec, self.device, torch.bfloat16) is None
        if weight.codes.ndim == 2:
            return self.kernel.pack(weight), spec
        parts = [self.kernel.pack(weight.expert(index)) for index in range(len(weight.codes))]
        return Packed._make(None if same[0] is None else torch.stack(same) for same in zip(*parts, strict=True)), spec

    def activations(self, *shape, dtype):
        """For a dq scheme, values that quantizing leaves alone, so that one answer holds whether it is done or not."""
        x = torch.randn(shape, device=self.device)
        if self.scheme.activation == "int8":
            x = (x * 32).round().clamp(-127, 127).index_fill(-1, torch.tensor(0, device=self.device), 127) / 32
        elif self.scheme.activation == "fp8":
            x = (x * 64).to(torch.float8_e4m3fn).float().index_fill(-1, torch.tensor(0, device=self.device), 448) / 64
        return x.to(dtype)

    def precision(self, spec, dtype, rows):
        """`dtype`, unless the kernel owns up to bfloat16 at this many rows."""
        admitted = re.match(r"up to (\d+) rows.*bfloat16", self.kernel.caveat(spec, self.device, dtype) or "")
        # Tensor cores add fp8 products with fewer bits than float32 has.
        short_sums = self.kernel.name == "scaled_mm" and self.device.type == "cuda" and self.scheme.element == "fp8"
        return torch.bfloat16 if short_sums or (admitted and rows <= int(admitted[1])) else dtype

    def check_linear(self, x, weight, bias=None, slack=1):
        packed, spec = self.pack(weight)
        before = x.clone()
        out = self.kernel.linear(x, packed, spec, bias)
        assert out.dtype == x.dtype and out.is_contiguous() and torch.equal(x, before)
        rounded = out.to(self.precision(spec, x.dtype, x.shape[:-1].numel()))
        assert_product(rounded, x, exact(weight), bias, slack=slack)
        return out


@pytest.fixture
def backend(request, monkeypatch):
    name, device, _ = request.param
    if device == "cpu" and KERNELS[name].device_types == ("cuda",):
        fake_cuda.pretend(monkeypatch)
    return Backend(*request.param)


@cases(OWN + FROM_CHECKPOINTS)
def test_unpack_is_exact(backend):
    shapes = [(1, 1), (72, 577), (33, 192), (130, 576), (64, 256), (5, 31)]
    for index, (shape, scale_dtype) in enumerate(itertools.product(shapes, DTYPES)):
        weight = backend.weight(*shape, scale_dtype=scale_dtype, reordered=index % 2 == 1)
        # Checkpoints have scales of zero, of either sign, and too small for float16's full precision.
        weight.scales[1::4] = 0
        if not weight.scheme.has_tensor_scale:  # those are e4m3 numbers, and all are there already
            weight.scales[2::4] *= -1
            weight.scales[3::4] *= 1e-4
        packed, spec = backend.pack(weight)
        assert all(tensor.is_contiguous() for tensor in packed if tensor is not None)
        back = backend.kernel.unpack(packed, spec)
        assert back.same_as(weight) and back.scales.dtype == weight.scales.dtype
        assert torch.equal(backend.kernel.dequantize(packed, spec, torch.float64), exact(weight))


@cases(OWN + FROM_CHECKPOINTS)
def test_awkward_shapes(backend):
    shapes = [(1, 1), (72, 577), (200, 576), (17, 192), (24, 7392)]
    for index, (shape, dtype) in enumerate(itertools.product(shapes, DTYPES)):
        weight = backend.weight(*shape, scale_dtype=(None, torch.float16)[index % 2], reordered=index % 4 > 1)
        bias = torch.randn(shape[0], dtype=dtype, device=backend.device)
        backend.check_linear(backend.activations(2, shape[1], dtype=dtype), weight, bias)
        backend.check_linear(backend.activations(3, 43, shape[1], dtype=dtype), weight)


@cases([STRINGS[name] for name in ("int4wo-128", "int8wo", "fp8wo", "int8dq", "fp8dq")])
def test_row_counts_on_both_sides_of_each_handover(backend):
    weight = backend.weight(136, 512)
    for rows, dtype in itertools.product((0, 1, 3, 16, 17, 24, 25, 48, 49, 128, 129), DTYPES):
        backend.check_linear(backend.activations(rows, 512, dtype=dtype), weight)
    backend.check_linear(backend.activations(2048, 512, dtype=torch.float32), weight)


@cases([STRINGS[name] for name in ("int4wo-128", "int4wo-per_row", "int8wo", "fp8wo", "int8dq", "fp8dq")])
def test_inputs_of_any_shape_stride_and_address(backend):
    weight = backend.weight(40, 256)
    for rows in (3, 130):
        x = backend.activations(rows, 256, dtype=torch.bfloat16)
        misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        strided = torch.stack([x, -x], 2)[..., 0]
        for view in (misaligned, strided, x.T.contiguous().T, x[:1].expand(rows, 256), x[0], x[None, :0]):
            backend.check_linear(view, weight)


@cases(OWN)
def test_zero_rows_and_zero_tokens_give_exact_zeros(backend):
    for size, dtype, rows in ((1e-6, torch.float16, 4), (1, torch.bfloat16, 4), (1, torch.float32, 130)):
        matrix = (torch.randn(264, 256, device=backend.device) * size).to(dtype)
        matrix[3] = 0
        x = backend.activations(rows, 256, dtype=dtype) * (1 if size == 1 else 1024)
        x[1] = 0
        out = backend.check_linear(x, round_to_nearest(matrix, backend.scheme), slack=2)  # subnormal weights
        assert not out[:, 3].any() and not out[1].any() and out.any()


@cases([STRINGS["int4wo-128"], STRINGS["int4wo-per_row"]])
def test_a_checkpoints_zero_rows_give_exact_zeros_at_any_zero_point(backend):
    weight = backend.weight(32, 577, scale_dtype=torch.float16)
    weight.codes[:16] = weight.zeros[:16] = torch.arange(16, dtype=torch.uint8, device=backend.device).unsqueeze(1)
    assert backend.kernel.unpack(*backend.pack(weight)).same_as(weight)
    for rows in (2, 130):
        assert not backend.check_linear(backend.activations(rows, 577, dtype=torch.bfloat16), weight)[:, :16].any()


@pytest.fixture
def cublas_reduces_in_float32():
    """Where a kernel hands float16 to cuBLAS, this switch rules it as it does the float layer."""
    switches = torch.backends.cuda.matmul
    before, switches.allow_fp16_reduced_precision_reduction = switches.allow_fp16_reduced_precision_reduction, False
    yield
    switches.allow_fp16_reduced_precision_reduction = before


@cases(OWN)
def test_float16_sums_do_not_overflow_on_the_way(backend, cublas_reduces_in_float32):
    near_one = round_to_nearest(1 + 0.01 * torch.randn(24, 4096, device=backend.device).half(), backend.scheme)
    for rows in (2, 130):
        cancelling = torch.full((rows, 4096), 40.0, dtype=torch.float16, device=backend.device)
        cancelling[:, 2048:] *= -1
        packed, spec = backend.pack(near_one)
        out = backend.kernel.linear(cancelling, packed, spec, None)
        # Each half sums to 81,920, past float16's limit. What is left over shows that float32 held them.
        assert (out - cancelling.double() @ exact(near_one).T).abs().max() < 81920 * 2.0**-8
        backend.check_linear(backend.activations(rows, 4096, dtype=torch.float16) * 16, backend.weight(24, 4096))


@cases(OWN)
def test_float16_weights_near_the_limit(backend):
    matrix = (torch.rand(120, 577, device=backend.device) * 2 - 1).mul(65504).half()
    for rows in (2, 130):
        x = backend.activations(rows, 577, dtype=torch.float16) / 256
        backend.check_linear(x, round_to_nearest(matrix, backend.scheme))


@cases([scheme for scheme in OWN if scheme.activation])
def test_prompts_are_quantized_as_the_reference_defines(backend):
    weight = backend.weight(72, 200)
    packed, spec = backend.pack(weight)
    for dtype in DTYPES:
        x = (torch.randn(130, 200) * torch.rand(130, 1)).to(backend.device, dtype)
        values, scales = quantize_activations(x, backend.scheme)
        out = backend.kernel.linear(x, packed, spec, None)
        assert_product(out.to(backend.precision(spec, dtype, 130)), values.double() * scales, exact(weight))


MOE_SCHEMES = [*(STRINGS[name] for name in ("int4wo-128", "int8wo", "fp8dq")), Scheme("fp4", 32)]


@cases(MOE_SCHEMES)
@pytest.mark.parametrize("tokens", [0, 1, 5, 200])
def test_experts(backend, tokens):
    weight = backend.weight(72, 192, experts=(4,), reordered=tokens == 5)
    packed, spec = backend.pack(weight)
    matrices = exact(weight)
    # Expert 2 is overloaded, expert 1 gets no token, and -1 and 4 name no expert.
    ids = torch.tensor([2, 0, 2, 3, 2, -1, 2, 4], device=backend.device)[torch.randint(8, (tokens, 3))]
    bias = torch.randn(4, 72, dtype=torch.bfloat16, device=backend.device)
    for shape, own_bias in (((tokens, 192), bias), ((tokens, 3, 192), None)):
        x = backend.activations(*shape, dtype=torch.bfloat16)
        out = backend.kernel.experts(x, ids, packed, spec, own_bias)
        assert out.shape == (tokens, 3, 72) and out.dtype == x.dtype
        assert not out[(ids < 0) | (ids > 3)].any()
        rows = x if x.ndim == 3 else x.unsqueeze(1).expand(-1, 3, -1)
        for expert in range(4):
            chosen = ids == expert
            assert_product(out[chosen], rows[chosen], matrices[expert], None if own_bias is None else bias[expert])


@cases(MOE_SCHEMES)
@pytest.mark.parametrize("tokens", [1, 100])
def test_swiglu_experts(backend, tokens):
    gate_up, down = backend.weight(2 * 160, 192, experts=(4,)), backend.weight(192, 160, experts=(4,))
    x = backend.activations(tokens, 192, dtype=torch.bfloat16)
    shares, ids = torch.rand(tokens, 4, device=backend.device).topk(2)
    out = backend.kernel.swiglu_experts(x, ids, shares, backend.pack(gate_up), backend.pack(down))
    gate, up = torch.einsum("tk,tcnk->tcn", x.double(), exact(gate_up)[ids]).chunk(2, -1)
    expected = torch.einsum("tck,tcnk,tc->tn", gate * gate.sigmoid() * up, exact(down)[ids], shares.double())
    # Some eight roundings to bfloat16 lie on the way, and for a dq scheme one to fp8.
    allowed = 2.0**-4 if backend.scheme.activation else 2.0**-6
    assert out.dtype == x.dtype and (out - expected).norm() < allowed * expected.norm()


@pytest.mark.parametrize("name", list(REFUSES))
def test_a_refusal_gives_its_reason(name, monkeypatch):
    fake_cuda.pretend(monkeypatch)
    for scheme in filter(REFUSES[name], OWN + FROM_CHECKPOINTS):
        reason = KERNELS[name].why_not(Spec(scheme, 64, 256, torch.float16), torch.device("cpu"), torch.float16)
        assert reason.endswith((f"not {scheme}", f"not {scheme.group_size}"))
