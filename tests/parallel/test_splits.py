import pytest
import torch

from aoquant.core.scheme import Scheme, parse
from aoquant.parallel import splits
from tests.weights import exact, random_weight

SCHEMES = [*map(parse, ["int4wo-128", "int4wo-per_row", "int8wo", "fp8dq-per_tensor", "nvfp4wo", "nf4wo-64"])]
SCHEMES += [Scheme("int4", 32), Scheme("int4", 24), Scheme("fp8", 128), Scheme("fp4", 32)]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("reordered", [False, True])
def test_columns_keep_every_value(scheme, reordered):
    weight = random_weight(scheme, 5, 600, reordered=reordered)
    for _ in range(20):
        start, stop = torch.randperm(601)[:2].sort().values.tolist()
        for which in (slice(start, stop), slice(start // 32 * 32, stop), torch.randperm(600)[start:stop]):
            part, expected = weight.columns(which), exact(weight)[:, which]
            assert torch.equal(exact(part)[:, : expected.shape[1]], expected)
            assert not exact(part)[:, expected.shape[1] :].any()
            assert scheme.group_size in (16, 24) or (part.scheme.group_size or 0) % 32 == 0


def test_a_cut_inside_a_group_makes_smaller_groups_and_no_padding():
    weight = random_weight(parse("int4wo-128"), 4, 1408)
    first, second = weight.columns(slice(704)), weight.columns(slice(704, None))
    assert [(part.in_features, part.group_size) for part in (first, second)] == [(704, 128), (704, 64)]
    assert torch.equal(first.scales[:, -1], second.scales[:, 0])


def test_an_act_order_weight_cut_as_stored_needs_no_order():
    weight = random_weight(parse("int4wo-128"), 4, 512, reordered=True)
    part = weight.columns(weight.order[256:])
    assert (part.in_features, part.group_size, part.order) == (256, 128, None)


@pytest.mark.parametrize("width", [33, 128, 200, 640, 1408, 14336, 29568])
def test_widths_are_covered_once_and_nearly_evenly(width):
    for ranks in range(1, min(splits.max_ranks(width), 16) + 1):
        runs = splits.split_features(width, ranks)
        assert [column for run in runs for column in run] == list(range(width))
        assert len(runs) == ranks and all(run and run.start % 32 == 0 for run in runs)
        assert max(map(len, runs)) <= 1.06 * (width / ranks + 32)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (64, 8), (8, 1), (12, 12)])
def test_each_query_head_is_with_its_own_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shares = splits.split_heads(heads, kv_heads, ranks)
        assert len(shares) == ranks and [head for own, _ in shares for head in own] == list(range(heads))
        for own, own_kv in shares:
            repeated = [head for head in own_kv for _ in range(len(own) // len(own_kv))]
            assert own and repeated == [head // (heads // kv_heads) for head in own]
