from dataclasses import replace

import pytest
import torch

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from tests.weights import exact, random_weight

INT4 = Scheme("int4", 128, symmetric=False)
SCHEMES = [
    INT4,
    Scheme("int4", 32),
    Scheme("int4", symmetric=False),
    Scheme("int8"),
    Scheme("int8", 64, symmetric=False),
    Scheme("fp8", 128),
    Scheme("fp8", activation="fp8", per_tensor=True),
    Scheme("fp4", 32),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)
either_order = pytest.mark.parametrize("reordered", [False, True])


@each_scheme
@either_order
def test_dequantize_matches_float64(scheme, reordered):
    for experts, width in [((), 1), ((), 576), ((3,), 577), ((2, 2), 128), ((), 10944)]:
        for scale_dtype in (torch.float16, torch.bfloat16, torch.float32):
            weight = random_weight(scheme, 3, width, experts=experts, scale_dtype=scale_dtype, reordered=reordered)
            before, expected = weight.map(torch.clone), exact(weight)
            assert torch.equal(weight.dequantize(torch.float64), expected)
            for dtype in (torch.float32, torch.float16, torch.bfloat16):
                values = weight.dequantize(dtype)
                assert values.is_contiguous()
                assert torch.equal(values, expected.float().to(dtype))
            assert weight.same_as(before)


@each_scheme
@either_order
def test_rows_join_and_stack_keep_the_values(scheme, reordered):
    weight = random_weight(scheme, 10, 577, experts=(3,), reordered=reordered)
    picked = torch.tensor([7, 0, 0, 4])
    assert torch.equal(exact(weight.rows(picked)), exact(weight)[:, picked])
    assert torch.equal(exact(weight.expert(2)), exact(weight)[2])
    assert Weight.join([weight.rows(slice(3)), weight.rows(slice(3, None))]).same_as(weight)
    assert Weight.stack([weight.expert(index) for index in range(3)]).same_as(weight)


def test_stacking_gives_plain_experts_the_identity_order():
    experts = [random_weight(INT4, 4, 200), random_weight(INT4, 4, 200, reordered=True)]
    assert torch.equal(exact(Weight.stack(experts)), torch.stack([exact(expert) for expert in experts]))


def test_joining_float16_scales_to_bfloat16_ones_rounds_neither():
    parts = [random_weight(INT4, 4, 256, scale_dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    assert torch.equal(exact(Weight.join(parts)), torch.cat([exact(part) for part in parts]))


@each_scheme
@pytest.mark.parametrize("width", [20, 576, 577])
def test_smaller_groups_hold_the_same_values(scheme, width):
    weight = random_weight(scheme, 4, width, experts=(2,), reordered=True)
    for group_size in (32, 16):
        smaller = weight.regroup(group_size)
        assert smaller.group_size == group_size
        assert torch.equal(exact(smaller), exact(weight))


@pytest.mark.parametrize("group_size", [48, 256])
def test_groups_are_not_cut_across_a_boundary(group_size):
    with pytest.raises(ValueError, match=f"groups of 128 cannot be cut into groups of {group_size}"):
        random_weight(INT4, 4, 576).regroup(group_size)


def test_unlike_weights_are_not_combined():
    with pytest.raises(ValueError, match="different schemes"):
        Weight.stack([random_weight(INT4, 4, 128), random_weight(Scheme("int8"), 4, 128)])
    for reordered in (False, True):
        with pytest.raises(ValueError, match="different column orders"):
            Weight.join([random_weight(INT4, 4, 128, reordered=True), random_weight(INT4, 4, 128, reordered=reordered)])


@pytest.mark.parametrize(("element", "zero"), [("int4", 8), ("int8", 128)])
def test_a_symmetric_zero_point_is_half_the_range(element, zero):
    assert random_weight(Scheme(element, 32), 2, 65).zero_points().tolist() == [[zero] * 3] * 2


@pytest.mark.parametrize("field", ["codes", "scales", "zeros", "order"])
def test_same_as_sees_one_changed_element(field):
    weight = random_weight(INT4, 4, 256, reordered=True)
    other = weight.map(torch.clone)
    assert weight.same_as(other)
    getattr(other, field).view(-1)[-1] += 1
    assert not weight.same_as(other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"codes": w.codes.int()}, "codes must be uint8"),
        (lambda w: {"codes": w.codes[0]}, "codes must be uint8"),
        (lambda w: {"scales": w.scales[:, :4]}, r"need scales of shape \[4, 5\]"),
        (lambda w: {"scales": w.scales.double()}, "need scales"),
        (lambda w: {"zeros": None}, "needs zero points"),
        (lambda w: {"zeros": w.zeros.float()}, "need zeros"),
        (lambda w: {"scheme": Scheme("int4", 128)}, "takes no zero points"),
        (lambda w: {"order": torch.arange(576)}, "need order"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    weight = random_weight(INT4, 4, 576)
    with pytest.raises(ValueError, match=message):
        replace(weight, **change(weight))
