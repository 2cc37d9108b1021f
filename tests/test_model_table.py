"""docs/models.md against what the code does. `python -m tests.model_table` brings it up to date."""

import pytest
import torch

from aoquant.engine import families
from tests import model_table

STORED = model_table.stored()


def test_it_lists_every_family_that_the_engine_knows():
    known = {name.removesuffix("_text") for name in (*families._FAMILIES, *families._VISION_LANGUAGE)}
    assert known == {name for name, cells in STORED.items() if cells[1] == "`paged`"}
    assert STORED.keys() == model_table.BUILDERS.keys()


@pytest.mark.parametrize("name", STORED)
def test_the_paths_are_current(name):
    with torch.no_grad():
        assert model_table.path_cells(model_table.BUILDERS[name]()) == STORED[name][:2]


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_calibration_and_export_are_current(name):
    assert model_table.cells(name) == STORED[name]
