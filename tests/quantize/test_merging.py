from dataclasses import replace

import pytest
import torch

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme, parse
from aoquant.core.spec import Spec
from aoquant.quantize.merging import merge
from tests.weights import exact, random_weight

KINDS = {
    **{string: (parse(string), {}) for string in ("int4wo-128", "int4wo-per_row", "int8wo", "fp8wo")},
    "per tensor": (parse("fp8dq-per_tensor"), {}),
    "act-order": (Scheme("int4", 32), {"reordered": True, "scale_dtype": torch.float16}),
    "asymmetric int8": (Scheme("int8", 64, symmetric=False), {}),
    **{string: (parse(string), {}) for string in ("mxfp4wo", "nvfp4wo", "nf4wo-64", "iq4wo-32")},
}


@pytest.fixture(params=KINDS)
def weight(request):
    scheme, how = KINDS[request.param]
    weight = random_weight(scheme, 1200 if scheme.element == "nf4" else 300, 224, **how)  # its wide steps are noisy
    return replace(weight, scales=weight.scales.log2().round().exp2()) if scheme.element == "fp4" else weight


def kept(change, found):
    """How much of `change` is in `found`, by least squares."""
    return ((found * change).sum() / change.square().sum()).item()


def test_no_change_changes_nothing(weight):
    assert merge(weight, weight.dequantize()).same_as(weight)


@pytest.mark.parametrize("size", [0.03, 0.3, 30])
def test_a_change_of_any_size_is_kept_in_the_same_scheme(weight, size):
    before = exact(weight)
    change = torch.randn_like(before) * before.std() * size
    merged = merge(weight, (before + change).float())
    assert Spec.of(merged) == Spec.of(weight)
    assert merged.same_as(merge(weight, (before + change).float()))
    assert kept(change, exact(merged) - before) == pytest.approx(1, abs=0.08)
    widest_step = {"fp8": 32, "fp4": 2, "nvfp4": 2, "nf4": 0.31, "iq4": 24}.get(weight.scheme.element, 1)
    widest_step *= merged.full_scales().abs().max()
    assert (exact(merged) - before - change).abs().max() <= widest_step
    if weight.scheme.per_tensor:
        assert len(merged.scales.unique()) == 1
    if weight.scheme.element == "fp4":
        assert not merged.scales.float().log2().frac().any()


def test_rounding_to_the_nearest_code_would_lose_what_this_keeps():
    weight = round_to_nearest(torch.randn(256, 512), parse("int4wo-128"))
    before, change = exact(weight), 0.01 * torch.randn(256, 512, dtype=torch.float64)
    wanted = (before + change).float()
    assert kept(change, exact(round_to_nearest(wanted, weight.scheme)) - before) < 0.2
    assert kept(change, exact(merge(weight, wanted)) - before) > 0.9


def test_mirrored_groups_and_rows_of_zeros():
    """GPTQ v1 files hold negative scales, and padded checkpoints scales of 0."""
    weight = random_weight(parse("int4wo-32"), 8, 64)
    weight.scales[0] *= -1
    weight.scales[1:3] = 0
    wanted = weight.dequantize()
    wanted[0] *= 0.9
    wanted[1] = torch.randn(64)
    merged = merge(weight, wanted)
    assert ((exact(merged) - wanted).abs() <= merged.scales.abs().repeat_interleave(32, 1)).all()
    assert merged.rows(slice(2, None)).same_as(weight.rows(slice(2, None)))
