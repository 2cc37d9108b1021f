from functools import cache

import pytest

from aoquant.engine import paths
from tests.engine.arguments import AheadRunner
from tests.engine.speculation.models import Mtp


@pytest.fixture
def ahead(monkeypatch):
    """Makes the CPU's runner take a step before the host knows the tokens of the last, and cost what a GPU's does."""
    monkeypatch.setattr(paths, "TorchRunner", AheadRunner)


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    return cache(lambda name: Mtp(name, tmp_path_factory.mktemp(name)))
