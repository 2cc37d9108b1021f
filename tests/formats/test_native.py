import pytest
import torch

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.formats import FormatError
from aoquant.formats.module_tensors import json_tensor
from tests.formats.writing import write
from tests.weights import random_weight


@pytest.mark.parametrize(
    ("scheme", "suffix", "harm", "message"),
    [
        (Scheme("iq4", 32), "weight_spec", lambda _: json_tensor({"element": "iq2", "in_features": 64}), "no scheme"),
        (Scheme("iq4", 32), "weight_spec", lambda _: json_tensor({"element": "iq4", "in_features": 63}), "63 inputs"),
        (Scheme("iq4", 32), "weight_order", torch.zeros_like, "not a permutation"),
        (Scheme("int4", 32, False), "weight_zeros", lambda zeros: zeros | 16, "does not fit 4 bits"),
        (Scheme("nvfp4", 16), "weight_scales", lambda scales: (-scales.float()).to(scales.dtype), "negative"),
        (Scheme("nvfp4", 16), "weight_row_scales", lambda scales: scales[1:], "needs float32"),
    ],
)
def test_a_weight_comes_back_unless_it_is_damaged(scheme, suffix, harm, message):
    weight = random_weight(scheme, 8, 64, reordered=True)
    written, config, _ = write("native", {"proj": weight})
    format, tensors = formats.from_config(config), written["proj"]
    assert format.read("proj", tensors).same_as(weight)
    with pytest.raises(FormatError, match=message):
        format.read("proj", tensors | {suffix: harm(tensors[suffix])}, (8, 64))


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(FormatError, match="upgrade"):
        formats.from_config({"quant_method": "aoquant-native", "version": 2})
