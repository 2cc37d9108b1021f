import pytest

from tests.parallel import cases


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    ("string", "reordered"), [("int4wo", False), ("int4wo", True), ("int8wo", False), ("fp8wo", False), (None, False)]
)
@pytest.mark.parametrize("case", [cases.column_layer, cases.row_layer])
def test_layers_give_the_float64_product(world, case, size, string, reordered):
    world.run(size, case, string, reordered)


def test_misuse_is_refused(world):
    world.run(3, cases.layer_refusals)


def test_layers_trace_as_one_graph(world):
    world.run(2, cases.traced_layers)


def test_the_documented_example(world):
    world.run(4, cases.documented_example)
