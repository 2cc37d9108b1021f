import pytest
import torch

from aoquant.core import rounding
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from tests.weights import exact, minifloat

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
STRINGS = ["int4wo-32", "int4wo-128", "int4wo-per_row", "int8wo", "fp8wo", "fp8dq-per_tensor"]
each_string = pytest.mark.parametrize("string", STRINGS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def ideal_steps(matrix, scheme):
    """The finest step at each element that still spans its group."""
    steps = []
    for group in matrix.double().split(scheme.group_size or matrix.shape[1], 1):
        if scheme.element == "int4":
            step = (group.amax(1, True).clamp(min=0) - group.amin(1, True).clamp(max=0)) / 15
        else:
            reach = group.abs().max() if scheme.per_tensor else group.abs().amax(1, True)
            step = reach / (127 if scheme.element == "int8" else 448)
        steps.append(step.expand_as(group))
    return torch.cat(steps, 1)


def assert_close(matrix, string, *, steps=0.5, finest=0.0):
    """Each value is within half a step, where an int4 step may be rounded up by one place of a bfloat16."""
    scheme = parse(string)
    weight = round_to_nearest(matrix, scheme)
    step = (ideal_steps(matrix, scheme) + finest) * (1 + 2**-7 if scheme.element == "int4" else 1 + 2**-14)
    allowed = steps * step
    if scheme.element == "fp8":  # three bits of mantissa, and a smallest number of 2^-9
        allowed = torch.maximum(matrix.double().abs() * (2**-4 + 2**-20), step * 2**-10)
    assert weight.scheme == scheme
    assert ((exact(weight) - matrix.double()).abs() <= allowed).all()
    assert weight.dequantize(matrix.dtype).isfinite().all()
    assert (weight.scales > 0).all()
    return weight


@each_string
@each_dtype
@pytest.mark.parametrize("width", [1, 128, 576, 577, 10944])
def test_values_are_within_half_a_step(string, dtype, width):
    matrix = torch.randn(8, width) * torch.logspace(-2, 2, 8).unsqueeze(1)
    matrix[1].abs_()
    matrix[2] = -matrix[2].abs()
    matrix[3, -1] = 50  # an outlier in the short last group
    assert_close(matrix.to(dtype), string, finest=2**-24 if "int4" in string else 0)


def test_fp8_takes_the_nearest_of_all_its_numbers():
    matrix = torch.randn(4, 500) * torch.logspace(-6, 0, 500)
    weight = round_to_nearest(matrix, parse("fp8wo"))
    numbers = torch.tensor([minifloat(code, 4, 3) for code in range(256) if code & 0x7F != 0x7F], dtype=torch.float64)
    best = (matrix.double().unsqueeze(2) - numbers * weight.scales.unsqueeze(2)).abs().amin(2)
    assert ((exact(weight) - matrix).abs() <= best + matrix.abs() * 2**-22).all()


@each_string
@each_dtype
def test_zeros_stay_exact(string, dtype):
    matrix = (torch.randn(6, 577) * (torch.rand(6, 577) > 0.3)).to(dtype)
    matrix[3], matrix[4, :128] = 0, 0
    assert not exact(assert_close(matrix, string))[matrix == 0].any()
    assert not exact(assert_close(torch.zeros(2, 130, dtype=dtype), string)).any()


@each_dtype
@pytest.mark.parametrize("string", STRINGS[:-1])
def test_constant_groups_keep_their_value(string, dtype):
    matrix = torch.tensor([[1.0], [-1.0], [0.37], [-0.013], [900.0]], dtype=dtype).expand(5, 577)
    error = exact(round_to_nearest(matrix, parse(string))) / matrix.double() - 1
    assert error.abs().max() <= (2**-7 if "int4" in string else 2**-22)


@each_string
@each_dtype
def test_values_at_the_limit_of_their_type_stay_finite(string, dtype):
    largest = torch.finfo(dtype).max
    matrix = (torch.rand(64, 130, dtype=torch.float64) * 2 - 1) * largest
    matrix[:, 0], matrix[0], matrix[1], matrix[2, 1] = largest, largest, -largest, -largest
    # An int4 value that would round past the limit goes to the step below instead.
    assert_close(matrix.to(dtype), string, steps=1 if "int4" in string else 0.5)


@each_string
def test_float16_near_a_millionth(string):
    assert_close((torch.randn(8, 577) * 1e-6).half(), string, finest=2**-24 * string.startswith("int4"))


@each_string
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e-7, 1e10, 1e36])
def test_tiny_and_huge_matrices_keep_their_precision(string, dtype, size):
    assert_close((torch.randn(8, 577) * size).to(dtype), string)


@each_string
def test_subnormal_weights_do_not_become_nan(string):
    assert_close(torch.randn(4, 130) * 1e-41, string, finest=2**-126)


@each_dtype
def test_int4_scales_are_exact_in_both_half_types(dtype):
    matrix = (torch.randn(200, 256) * torch.logspace(-9, 4, 200).unsqueeze(1)).to(dtype)
    weight = assert_close(matrix, "int4wo-32", finest=2**-24)
    for half in (torch.float16, torch.bfloat16):
        assert torch.equal(weight.scales.to(half).double(), weight.scales.double())
    assert weight.codes.max() == 15
    assert weight.zeros.max() <= 15


@each_string
def test_chunks_and_strides_change_nothing(string, monkeypatch):
    matrix = torch.nn.Parameter(torch.randn(37, 577) * torch.logspace(-8, 0, 37).unsqueeze(1))
    before = matrix.detach().clone()
    whole = round_to_nearest(matrix, parse(string))
    monkeypatch.setattr(rounding, "_CHUNK", 3000)
    assert round_to_nearest(matrix.T.contiguous().T, parse(string)).same_as(whole)
    assert torch.equal(matrix, before)
    assert not whole.scales.requires_grad


@pytest.mark.gpu
@each_string
def test_the_gpu_rounds_as_the_cpu_does(string):
    for dtype in DTYPES:
        matrix = (torch.randn(256, 577) * torch.logspace(-7, 3, 256).unsqueeze(1)).to(dtype)
        assert round_to_nearest(matrix.cuda(), parse(string)).same_as(round_to_nearest(matrix, parse(string)))


def test_a_float16_matrix_has_float16_scales_however_small():
    weight = round_to_nearest((torch.randn(8, 256) * 1e-6).half(), parse("int4wo-128"))
    assert torch.equal(weight.scales.half().double(), weight.scales.double())
