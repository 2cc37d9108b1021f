import random
from dataclasses import replace

import pytest
import torch

from aoquant.core import lossless
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from tests.weights import exact, random_weight


@pytest.mark.parametrize("seed", range(20))
def test_a_common_form_holds_each_weight_exactly_and_the_record_undoes_it(seed):
    choose = random.Random(seed).choice
    width = choose([96, 128, 200])
    weights = [
        random_weight(
            Scheme("int4", choose([32, 64, 128, None]), choose([True, False])),
            4,
            width,
            scale_dtype=choose([torch.float16, torch.bfloat16]),
        )
        for _ in range(3)
    ]
    spec = lossless.common(map(Spec.of, weights))
    for weight in weights:
        wide = lossless.widen(weight, spec)
        assert Spec.of(wide) == spec and torch.equal(exact(wide), exact(weight))
        back = lossless.recall(wide, lossless.record(Spec.of(weight)))
        assert Spec.of(back) == Spec.of(weight) and back.same_as(weight)


def test_a_record_that_the_values_contradict_is_passed_over():
    weight = random_weight(Scheme("int4", 32, False), 4, 128, scale_dtype=torch.float16)
    spec = Spec.of(weight)
    claims = [replace(spec.scheme, group_size=size) for size in (64, 48, None, -1, "x")]
    claims += [replace(spec.scheme, symmetric=True), replace(spec.scheme, per_tensor=True)]
    records = [lossless.record(replace(spec, scheme=scheme)) for scheme in claims]
    for record in (*records, lossless.record(replace(spec, scale_dtype=torch.bfloat16)), None, "pt", "[]", "{}"):
        assert lossless.recall(weight, record) is weight
