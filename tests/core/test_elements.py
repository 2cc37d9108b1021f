import math
import subprocess
import sys
from typing import get_args

import pytest
import torch

from aoquant.core.elements import ELEMENTS, Codebook, ElementName, ScaleFormat
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from tests.weights import TABLES, minifloat

# Each code's value, from the definition of its dtype. e4m3fn spends the two codes of all ones on NaN.
VALUES = {
    "int4": [float(code) for code in range(16)],
    "int8": [float(code) for code in range(256)],
    "fp8": [math.nan if code & 0x7F == 0x7F else minifloat(code, 4, 3) for code in range(256)],
    **TABLES,
}


def test_every_name_has_a_row():
    assert set(get_args(ElementName)) == set(ELEMENTS) == set(VALUES)


@pytest.mark.parametrize("name", VALUES)
def test_bits_range_and_decode_follow_the_definition(name):
    element, values = ELEMENTS[name], torch.tensor(VALUES[name], dtype=torch.float64)
    assert 2**element.bits == element.max_code + 1 == len(values)
    assert element.midpoint == (len(values) // 2 if name.startswith("int") else 0)
    assert element.qmax == values.nan_to_num().max() - element.midpoint
    decoded = element.decode(torch.arange(len(values)).byte(), torch.float64)
    torch.testing.assert_close(decoded, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", VALUES)
def test_encode_takes_the_nearest_value_and_ties_go_to_the_even_code(name):
    element = ELEMENTS[name]
    values = [value - {"int4": 8, "int8": 128}.get(name, 0) for value in VALUES[name]]
    codes = [code for code, value in enumerate(values) if not math.isnan(value)]
    levels = torch.tensor(sorted({values[code] for code in codes}))
    ties = (levels[1:] + levels[:-1]) / 2
    inputs = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    expected = [values[min(codes, key=lambda code: (abs(values[code] - x), code % 2))] for x in inputs.tolist()]
    assert [values[code] for code in element.encode(inputs).tolist()] == expected
    assert element.round_(inputs) is inputs
    assert inputs.tolist() == expected


def test_a_codebook_may_be_uneven_and_unsorted():
    generator = torch.Generator().manual_seed(0)
    table, inputs = torch.randn(16, generator=generator), torch.randn(40, 50, generator=generator).T
    codebook = Codebook(4, table.max().item(), ScaleFormat.FLOAT32, values=tuple(table.tolist()))
    nearest = (inputs.double().unsqueeze(-1) - table.double()).abs().argmin(-1)
    assert torch.equal(codebook.encode(inputs), nearest.byte())


@pytest.mark.parametrize("scheme", [Scheme("int8", symmetric=False), Scheme("int8", 32, False)], ids=str)
def test_rounding_refuses_schemes_that_only_checkpoints_bring(scheme):
    with pytest.raises(ValueError, match="only read from checkpoints"):
        round_to_nearest(torch.ones(2, 32), scheme)


def test_parsing_a_config_string_does_not_import_torch():
    code = "import sys; from aoquant.core.scheme import parse; parse('int4wo').bits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
