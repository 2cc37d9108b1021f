"""The arithmetic of each method on single matrices, against plain float64 versions."""

import pytest
import torch

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import STRINGS
from aoquant.quantize.calibration import awq, gptq, grid, methods
from aoquant.quantize.calibration.methods import InputStats, quantize_stack

INT4 = STRINGS["int4wo-32"]
SOME = ["int4wo-32", "int4wo-128", "int4wo-per_row", "int8wo", "fp8wo", "fp8dq-per_tensor"]


def inputs(tokens=600, width=150):
    """Correlated, and with a few large channels, as a real layer's are."""
    mixed = torch.randn(tokens, 12) @ torch.randn(12, width) / 2 + torch.randn(tokens, width)
    return mixed * torch.randn(width).exp()


def loss(x, ours, theirs):
    return (x.double() @ (ours - theirs).double().T).square().sum().item()


@pytest.mark.parametrize("string", ["int4wo-32", "int4wo-per_row", "int8wo"])
def test_gptq_gives_the_codes_of_the_papers_algorithm(string):
    x, matrix, scheme = inputs(), torch.randn(20, 150), STRINGS[string]
    factor, points = gptq.factorize((x.T @ x)[None], torch.tensor([600.0])), grid.min_max(matrix[None], scheme)
    steps = gptq.solve(matrix[None], factor, points)[0]

    back = factor.perm[0].argsort()
    lower = factor.lower[0].double()
    inverse, rest, expected = (lower @ lower.T)[back][:, back].inverse(), matrix.double(), torch.zeros(20, 150)
    for column in x.square().sum(0).argsort(descending=True).tolist():
        scale, low, high = (
            t[0, :, column // (scheme.group_size or 150)] for t in (points.scales, points.qmin, points.qmax)
        )
        expected[:, column] = (rest[:, column] / scale).round().clamp(low, high)
        error = rest[:, column] - expected[:, column] * scale.double()
        rest = rest - error.outer(inverse[column]) / inverse[column, column]
        inverse = inverse - inverse[:, column].outer(inverse[column]) / inverse[column, column]
    assert (steps == expected).all(1).sum() >= 19  # a tie that falls the other way changes the rest of its row


@pytest.mark.parametrize("string", SOME)
def test_with_unrelated_inputs_gptq_is_plain_rounding(string):
    matrix, scheme = torch.randn(9, 150), STRINGS[string]
    found = quantize_stack("gptq", matrix[None], scheme, [InputStats.of(torch.eye(150))])
    assert found.expert(0).same_as(round_to_nearest(matrix, scheme))


@pytest.mark.parametrize("method", ["awq", "gptq", "best"])
@pytest.mark.parametrize("string", SOME)
def test_a_method_beats_rounding_on_new_inputs_with_exact_scales_and_no_order(method, string):
    x, matrix, scheme = inputs(3000), torch.randn(64, 150) * 0.02, STRINGS[string]
    matrix[0] = 0
    weight = quantize_stack(method, matrix[None], scheme, [InputStats.of(x[:2000])]).expert(0)
    ratio = loss(x[2000:], weight.dequantize(), matrix) / loss(
        x[2000:], round_to_nearest(matrix, scheme).dequantize(), matrix
    )
    assert ratio == 1 if method == "awq" and scheme.bits == 8 else ratio < 0.9
    assert weight.order is None and not weight.dequantize()[0].any()
    if scheme.bits == 4:
        assert weight.scales.dtype == torch.bfloat16 and torch.equal(
            weight.scales.half().float(), weight.scales.float()
        )
        assert weight.scales.min() > 0 and weight.codes.max() <= 15 and weight.zeros.max() <= 15


@pytest.mark.parametrize("method", ["awq", "gptq", "best"])
def test_matrices_in_a_stack_do_not_affect_each_other(method):
    matrices, seen = torch.randn(3, 8, 150), [InputStats.of(inputs(tokens)) for tokens in (5, 200, 900)]
    together = quantize_stack(method, matrices, INT4, seen)
    for index in range(3):
        alone = quantize_stack(method, matrices[index, None], INT4, [seen[index]]).expert(0)
        assert (together.expert(index).codes == alone.codes).all(1).sum() >= 7


def test_damping_rises_only_for_the_matrix_that_needs_it():
    indefinite = torch.eye(8) - 0.5 * (1 - torch.eye(8))
    factor = gptq.factorize(torch.stack([indefinite, torch.eye(8)]), torch.tensor([1e9, 1e9]))
    added = (factor.lower @ factor.lower.mT)[:, 0, 0] - 1
    assert added.tolist() == pytest.approx([10, 0.01], rel=1e-3)


@pytest.mark.parametrize("method", ["awq", "gptq", "best"])
@pytest.mark.parametrize(
    "x", [torch.zeros(4, 64), torch.ones(1, 64), torch.eye(64)[:3] * 1e12], ids=["zero", "one", "huge"]
)
def test_degenerate_inputs_leave_the_weights_near_their_values(method, x):
    matrix = torch.randn(16, 64)
    found = quantize_stack(method, matrix[None], INT4, [InputStats.of(x)]).dequantize()[0]
    assert (found - matrix).norm() < 0.25 * matrix.norm()


def test_inputs_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        quantize_stack("gptq", torch.ones(1, 2, 32), INT4, [InputStats.of(torch.full((2, 32), torch.inf))])


def test_fitting_undoes_an_error_in_the_inputs():
    true, matrix = inputs(3000), torch.randn(16, 150)
    x = true * 0.7
    cross_term = ((true - x) @ matrix.T).T @ x
    found = quantize_stack("best", matrix[None], STRINGS["int8wo"], [InputStats.of(x)], cross_term[None]).dequantize()[
        0
    ]
    assert loss(true, found * 0.7, matrix) < 0.01 * loss(true, matrix * 0.7, matrix)


@pytest.mark.parametrize("shared", [1, 2])
def test_scales_lower_the_error_and_are_one_a_channel(shared):
    x, matrix, channels = inputs(width=128), torch.randn(64, 128), torch.arange(128) % (128 // shared)
    seen, plain = InputStats.of(x), loss(x, round_to_nearest(matrix, INT4).dequantize(), matrix)
    searched = awq.search_scales(matrix, INT4, channels, seen.abs_sums, seen.hessian)
    for scales in (searched, awq.balance_scales(matrix, INT4, channels, seen.square_sums)):
        assert len(scales) == 128 // shared
        assert (
            loss(x, round_to_nearest(matrix * scales[channels], INT4).dequantize() / scales[channels], matrix)
            < 0.7 * plain
        )


@pytest.mark.parametrize("string", ["iq4wo-32", "nf4wo-64", "nvfp4wo", "mxfp4wo"])
def test_the_lookup_finds_scales_as_good_as_exact_rounding_does(string, monkeypatch):
    generator, scheme = torch.Generator().manual_seed(0), STRINGS[string]
    matrices, costs = torch.randn(1, 32, 256, generator=generator), torch.rand(1, 256, generator=generator)

    def loss():
        found = grid.clip_by_column_cost(matrices, scheme, costs)
        errors = found.weight(found.nearest(matrices)).expert(0).dequantize() - matrices[0]
        return (errors.double().square() * costs).sum().item()

    quick = loss()
    monkeypatch.setattr(grid, "_by_lookup", lambda element, like: element.round_)
    assert quick == pytest.approx(loss(), rel=1 / grid._CELLS)


def fisher_loss(x, g, ours, theirs):
    return (g.double() @ (ours - theirs).double() @ x.double().T).square().sum().item()


@pytest.mark.parametrize(("rows", "width"), [(32, 150), (37, 150), (3, 64), (1, 20)])
def test_rows_make_up_for_each_other_as_least_squares_says(rows, width):
    x, g, matrix = inputs(width=width), inputs(width=rows), torch.randn(1, rows, width)
    columns, outputs = (gptq.factorize((each.T @ each)[None], torch.tensor([600.0])) for each in (x, g))
    points = grid.min_max(matrix, INT4)
    found = points.weight(gptq.solve(matrix, columns, points, outputs.lower)).dequantize()[0]

    hessian, height = outputs.lower[0].double() @ outputs.lower[0].double().T, -(-rows // 16)
    agreed = 0
    for end in range(rows, 0, -height):
        errors = (matrix[0, end:] - found[end:]).double()
        goal = matrix.clone()
        goal[0, :end] += torch.linalg.solve(hessian[:end, :end], hessian[:end, end:] @ errors).float()
        expected = points.weight(gptq.solve(goal, columns, points)).dequantize()[0]
        agreed += (expected == found).all(1)[max(end - height, 0) : end].sum()
    assert agreed >= rows - rows // 16  # a tie that falls the other way changes the rest of its row


@pytest.mark.parametrize("string", ["int4wo-32", "int4wo-128", "int4wo-per_row", "iq4wo-32", "nvfp4wo", "mxfp4wo"])
def test_gradients_lower_the_loss_that_they_measure_on_new_tokens(string):
    x, g, matrix, scheme = inputs(3000, 160), inputs(3000, 70), torch.randn(70, 160) * 0.02, STRINGS[string]
    seen = [InputStats.of(x[:2000])]
    one_sided, two_sided = (
        quantize_stack("best", matrix[None], scheme, seen, gradients=given).expert(0).dequantize()
        for given in (None, InputStats.of(g[:2000]))
    )
    assert fisher_loss(x[2000:], g[2000:], two_sided, matrix) < 0.7 * fisher_loss(x[2000:], g[2000:], one_sided, matrix)


@pytest.mark.parametrize("width", [128, 150, 20])
def test_an_order_by_group_keeps_each_group_whole_and_ends_with_the_largest_input(width):
    hessians = torch.stack([x.T @ x for x in (inputs(width=width), inputs(width=width))])
    hessians[:, 5, 5] *= 1e6
    perm = gptq.factorize(hessians, torch.tensor([600.0, 600.0]), group_size=32).perm
    for order in perm:
        assert sorted(order.tolist()) == list(range(width)) and order[-1] == 5
        assert all(len((part // 32).unique()) == 1 for part in order.flip(0).split(32))


@pytest.mark.parametrize("string", ["iq4wo-32", "nvfp4wo"])
def test_a_grid_that_follows_the_compensation_loses_less(string, monkeypatch):
    x, matrix = torch.randn(3000, 256) @ torch.randn(256, 256), torch.randn(256, 256) * 0.02

    def found():
        weight = quantize_stack("best", matrix[None], STRINGS[string], [InputStats.of(x)])
        return loss(x, weight.dequantize()[0], matrix)

    refitted = found()
    monkeypatch.setattr(methods, "_SMALL_GROUP", 0)
    assert refitted < 0.95 * found()
