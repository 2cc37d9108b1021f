import pytest

from tests.parallel.world import Worlds


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    world = Worlds(tmp_path_factory.mktemp("world"))
    yield world
    world.close()
