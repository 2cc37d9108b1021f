"""The fit to the float model: how much of it is made, judged on tokens that it never saw."""

import pytest
import torch

from aoquant.core.scheme import STRINGS
from aoquant.quantize.calibration.correction import ErrorCorrection
from aoquant.quantize.calibration.methods import quantize_stack

ROWS, LENGTH, WIDTH = 16, 32, 128


def compared(inputs, gaps, batch=ROWS):
    comparison = ErrorCorrection()
    for x, d in zip(inputs.split(batch * LENGTH), gaps.split(batch * LENGTH), strict=True):
        comparison.add(x, d, len(x) // LENGTH)
    return comparison


def fitted(matrix, seen, cross_term, ridge):
    lacking = None if cross_term is None else cross_term[None]
    return quantize_stack("best", matrix[None], STRINGS["int8wo"], [seen], lacking, ridge).dequantize()[0]


@pytest.mark.parametrize("batch", [1, 3, ROWS])
def test_the_sums_are_of_all_rows_however_they_are_batched(batch):
    inputs = torch.randn(ROWS * LENGTH, WIDTH)
    gaps = inputs[:, :40] / 10
    seen, cross_term, ridge = compared(inputs, gaps, batch).finish()
    assert (seen.tokens, ridge) == (len(inputs), 1)
    for ours, left in ((seen.hessian, inputs), (cross_term, gaps)):
        torch.testing.assert_close(ours.double(), left.double().T @ inputs.double(), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("of_inputs", [False, True])
def test_gaps_that_the_inputs_do_not_explain_are_not_learnt(of_inputs):
    inputs, gaps = torch.randn(2, ROWS * LENGTH, WIDTH)
    assert compared(inputs, gaps).finish(torch.randn(64, WIDTH) if of_inputs else None)[1] is None


def test_what_holds_only_within_a_row_is_not_learnt():
    inputs, gaps = torch.randn(2, ROWS, WIDTH).repeat_interleave(LENGTH, 1)
    _, cross_term, ridge = compared(inputs, gaps).finish()
    assert cross_term is None or ridge == 64


def test_a_weak_signal_is_gained_where_a_plain_fit_would_lose():
    inputs, matrix, signal = torch.randn(ROWS * LENGTH, WIDTH), *torch.randn(2, 64, WIDTH)
    gaps = inputs @ signal.T + 30 * torch.randn(len(inputs), 64)
    seen, cross_term, ridge = compared(inputs, gaps).finish()
    chosen, plain = ((fitted(matrix, seen, cross_term, each) - matrix - signal).norm() for each in (ridge, 1))
    assert chosen < 0.85 * signal.norm() and plain > signal.norm()


def test_with_no_row_to_hold_out_the_fit_is_the_most_cautious():
    inputs = torch.randn(3 * LENGTH, WIDTH)
    assert compared(inputs, inputs).finish()[2] == 64


def test_no_gap_moves_nothing():
    inputs = torch.randn(ROWS * LENGTH, WIDTH)
    assert compared(inputs, torch.zeros_like(inputs)).finish()[1] is None
