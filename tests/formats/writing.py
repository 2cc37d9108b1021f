"""Plan and write a few weights at once."""

import torch

from aoquant import formats
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import STRINGS
from aoquant.core.spec import Spec
from tests.weights import exact


def rounded(string, out_features, in_features):
    """With a row of zeros and a row with no negative weight, whose zero points are 0."""
    matrix = torch.randn(out_features, in_features) * 0.03
    matrix[0], matrix[1] = 0, matrix[1].abs()
    return round_to_nearest(matrix, STRINGS[string])


def write(format, weights, floats=(), dtype=torch.float32):
    writer = formats.plan(format, {name: Spec.of(weight) for name, weight in weights.items()}, dtype, floats)
    tensors = {name: writer.write(name, weight) for name, weight in weights.items()}
    return tensors, writer.config, writer.notes


def assert_values(found, weight):
    """Equal but for one rounding to the tool's float type. A wrong code or zero point is a whole step."""
    info = torch.finfo(found.dtype)
    torch.testing.assert_close(found.double(), exact(weight), rtol=info.eps, atol=info.tiny * info.eps)
