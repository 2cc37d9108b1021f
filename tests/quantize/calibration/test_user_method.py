"""`method=` with a user's function."""

import copy
import io
from functools import partial

import pytest
import torch

import aoquant
from aoquant import apply_quant, report
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import STRINGS
from aoquant.models.state import state_of
from aoquant.quantize.calibration import journal, method_name
from aoquant.quantize.calibration.methods import InputStats
from aoquant.quantize.calibration.user_method import UserMethod
from tests.pretrained import language_model
from tests.tiny_models import outputs, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens")
IDS = tokens(2, 16)
LAST = "model.layers.1.mlp.down_proj.weight"


def clipped(matrix, ratio=0.7):
    grid = matrix.grid(matrix.weight * ratio)
    return grid.round(matrix.weight), grid


def quantized(model, function, string="int4wo-64"):
    return apply_quant(model, string, method=function, calibration=IDS)


def solve(function, weight, string="int4wo-32"):
    return UserMethod(function).quantize("proj", weight, STRINGS[string], InputStats.of(torch.eye(weight.shape[1])))


@pytest.mark.parametrize("string", STRINGS)
def test_the_grid_is_plain_roundings_and_any_of_its_values_is_stored_exactly(string):
    weight = torch.randn(5, 80, generator=torch.Generator().manual_seed(0)) * 0.02  # the last group is short
    assert solve(partial(clipped, ratio=1), weight, string).same_as(round_to_nearest(weight, STRINGS[string]))
    returned = []

    def shuffled(matrix):
        grid, values = matrix.grid(matrix.weight * -0.6), matrix.weight.flip(1)
        returned.append(grid.round(values))
        for columns in (3, -1, slice(30, 70), torch.tensor([79, 0, 33])):
            assert torch.equal(grid.round(values[:, columns], columns), returned[0][:, columns])
        assert grid.scales.shape == (5, -(-80 // matrix.group_size))
        return returned[0], grid

    assert torch.equal(solve(shuffled, weight, string).dequantize(), returned[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_each_matrix_is_given_by_name_and_the_model_holds_what_was_returned(family):
    model, returned = tiny(family), {}
    floats = copy.deepcopy(model.state_dict())

    def out_by_in(tensor, name, expert):
        tensor = tensor if expert is None else tensor[expert]
        return tensor.T if family == "gpt2" or (family == "gpt_oss" and "experts" in name) else tensor

    def spy(matrix):
        assert torch.equal(matrix.weight, out_by_in(floats[matrix.name], matrix.name, matrix.expert))
        assert (matrix.scheme, matrix.group_size) == ("int4wo-64", 64)
        returned[matrix.name, matrix.expert], grid = clipped(matrix)
        return returned[matrix.name, matrix.expert], grid

    weights = [weight for weight in report(quantized(model, spy)).weights if weight.scheme]
    assert {weight.name for weight in weights} == {name for name, _ in returned}
    assert all("method spy(): calibrated on 32 tokens" in " ".join(weight.notes) for weight in weights)
    assert any(expert for _, expert in returned) == (family in ("mixtral", "gpt_oss"))
    for (name, expert), values in returned.items():
        assert torch.equal(out_by_in(model.get_parameter(name).dequantize(), name, expert), values)


def test_the_statistics_are_those_of_the_inputs_after_the_earlier_blocks_whatever_the_function_overwrites():
    seen, inputs = {}, []

    def overwriting(matrix):
        seen[matrix.name] = matrix.tokens, matrix.hessian.clone(), matrix.abs_mean.clone()
        answer = clipped(matrix)
        for tensor in (matrix.weight, matrix.hessian, matrix.abs_mean, answer[1].scales):
            tensor.zero_()
        return answer

    model = aoquant.dequantize(quantized(tiny("llama"), overwriting))
    model.model.layers[1].self_attn.v_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    outputs(model, IDS)
    x = inputs[0].flatten(0, 1).double()
    count, hessian, abs_mean = seen["model.layers.1.self_attn.v_proj.weight"]
    assert count == len(x)
    torch.testing.assert_close(hessian, (x.T @ x / len(x)).float())
    torch.testing.assert_close(abs_mean, x.abs().mean(0).float())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m, values, grid: None, r"returned \(NoneType\), and must return \(values, grid\)"),
        (lambda m, values, grid: (grid, values), r"returned \(MatrixGrid, Tensor\)"),
        (lambda m, values, grid: (values.T, grid), r"shape \[4, 64\], not \[64, 4\]"),
        (lambda m, values, grid: (values.byte(), grid), "float tensor, not torch.uint8"),
        (lambda m, values, grid: (values / 0, grid), "NaN or infinity"),
        (lambda m, values, grid: (m.weight, grid), "off the grid"),
        (lambda m, values, grid: (values, m.grid()), "off the grid"),
        (lambda m, values, grid: (values * (1 + 2**-18), grid), "off the grid"),
        (lambda m, values, grid: (values.index_fill(1, torch.tensor(9), 64), grid), r"4 of the 256 .* \[0, 9\] is 64"),
        (lambda m, values, grid: m.grid(values[:, :32]), r"values for a grid must have the shape \[4, 64\]"),
        (lambda m, values, grid: m.grid(values / 0), "values for a grid hold NaN"),
        (lambda m, values, grid: grid.round(values[:, 0]), r"values to round must have the shape \[4, 64\], not \[4\]"),
    ],
)
def test_a_wrong_answer_is_refused(spoil, message):
    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ValueError, match=f"method <lambda>\\(\\) failed on proj.*{message}"):
        solve(lambda matrix: spoil(matrix, *clipped(matrix)), weight)


def test_a_grid_of_another_scheme_is_refused():
    grids = []

    def first_grid(matrix):
        grids.append(matrix.grid())
        return grids[0].round(matrix.weight), grids[0]

    solve(first_grid, torch.ones(4, 64))
    with pytest.raises(ValueError, match="another shape or scheme"):
        solve(first_grid, torch.ones(4, 64), "int8wo")


@pytest.mark.parametrize(
    ("family", "error", "raised", "message"),
    [
        ("llama", KeyError("x"), ValueError, f"failed on {LAST} with KeyError: 'x'. The model is unchanged"),
        ("mixtral", None, ValueError, r"on expert \d of model.layers.1.mlp.experts.down_proj: .* off the grid"),
        ("llama", KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failure_at_the_last_matrix_leaves_the_model_as_it_was(family, error, raised, message):
    def failing(matrix):
        if not (matrix.name.startswith("model.layers.1") and "down_proj" in matrix.name):
            return clipped(matrix)
        if error:
            raise error
        return matrix.weight, matrix.grid()

    def contents():
        return [(type(m), state_of(m), list(map(id, m.parameters(recurse=False)))) for m in model.modules()]

    model = tiny(family)
    before, logits = contents(), outputs(model)
    with pytest.raises(raised, match=message):
        quantized(model, failing)
    assert contents() == before
    assert torch.equal(outputs(model), logits)


def test_functions_of_one_name_never_share_results(tmp_path):
    one, other = partial(clipped, ratio=0.5), partial(clipped, ratio=0.9)
    with journal.keeping(tmp_path, print):
        first, second = (quantized(tiny("llama"), function) for function in (one, other))
        assert not list(tmp_path.iterdir())
    assert not first.get_parameter(LAST).unpack().same_as(second.get_parameter(LAST).unpack())
    with pytest.raises(ValueError, match=r"already quantized, and method 'clipped\(\)' needs float values"):
        quantized(first, other)


def test_a_function_is_named_and_checked_before_anything_is_loaded():
    class Search:
        def __call__(self, matrix): ...

    assert method_name(Search()) == "Search()"
    with pytest.raises(TypeError, match="must take one argument"):
        aoquant.load("nowhere", torchao_config="int8wo", method=lambda weight, hessian: weight)
    with pytest.raises(ValueError, match=r"method 'clipped\(\)' needs a config string"):
        aoquant.load("nowhere", method=clipped)


def test_load_takes_a_function_that_neither_a_checkpoint_nor_a_pickle_needs(tmp_path):
    language_model(tmp_path / "float", num_hidden_layers=1)
    model = aoquant.load(tmp_path / "float", torchao_config="nvfp4wo", method=lambda m: clipped(m), calibration=IDS)
    assert torch.equal(outputs(model), outputs(quantized(aoquant.load(tmp_path / "float"), clipped, "nvfp4wo")))
    aoquant.save(model, tmp_path / "saved")
    assert torch.equal(outputs(aoquant.load(tmp_path / "saved")), outputs(model))
    torch.save(model, file := io.BytesIO())  # a lambda cannot be pickled
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(outputs(unpickled), outputs(model))
    assert "method <lambda>()" in str(report(unpickled))


@pytest.mark.gpu
@pytest.mark.parametrize("string", ["int4wo-64", "nvfp4wo", "nf4wo-64", "fp8wo"])
def test_on_a_gpu_the_function_gets_its_tensors_there_and_may_answer_from_the_cpu(string):
    returned = {}

    def spy(matrix):
        assert matrix.weight.is_cuda and matrix.hessian.is_cuda
        values, grid = clipped(matrix)
        returned[matrix.name] = values.cpu()
        return values.cpu(), grid

    model = quantized(tiny("llama", torch.bfloat16).cuda(), spy, string)
    assert torch.equal(model.get_parameter(LAST).unpack().dequantize().cpu(), returned[LAST])


def test_a_function_may_use_autograd():
    def stepped(matrix):
        grid, values = matrix.grid(), matrix.weight.clone().requires_grad_()
        values.square().sum().backward()
        return grid.round(values - values.grad / 2), grid

    assert not quantized(tiny("llama"), stepped).get_parameter(LAST).dequantize().any()
