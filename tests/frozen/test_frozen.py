"""What users stored with 0.1.0 opens whole, and what they wrote against it still runs. `make.py` wrote the files."""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

import aoquant
from tests.frozen import interface, observed

FOLDER = Path(__file__).parent / "v0.1.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def result(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def whole_model(name):
    if name.startswith("transformers-") and Version(transformers.__version__) < Version(EXPECTED["transformers"]):
        pytest.skip("transformers does not read the pickles of its later versions")
    return torch.load(FOLDER / name, weights_only=False)


def assert_output(model, name, bound):
    wanted = load_file(FOLDER / "outputs.safetensors")[name]
    assert (observed.output(model) - wanted).norm() < bound * wanted.norm()


@pytest.mark.parametrize("name", EXPECTED["folders"])
def test_a_saved_folder_gives_the_model_that_was_saved(name):
    model = aoquant.load(FOLDER / name, dtype=torch.float16, device_map="cpu")
    assert observed.digests(model) == EXPECTED["folders"][name]["digests"]
    assert aoquant.report(model).plan == EXPECTED["folders"][name]["plan"]
    assert_output(model, name, 0.02)  # another CPU's kernel may round 8-bit activations the other way


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_a_pickled_model_has_its_values_and_its_report(name):
    model = whole_model(name)
    assert observed.digests(model) == EXPECTED["pickles"][name]["digests"]
    assert observed.decisions(model) == EXPECTED["pickles"][name]["decisions"]
    with observed.one_rank():
        assert_output(model, name, 0.005)
        assert_output(pickle.loads(pickle.dumps(model)), name, 0.005)


@pytest.mark.parametrize("name", ["transformers-awq.pt", "transformers-moe.pt"])
def test_a_pickled_model_can_be_saved_as_a_checkpoint(name, tmp_path):
    model = whole_model(name)
    model.save_pretrained(tmp_path)
    assert_output(aoquant.load(tmp_path, dtype=model.dtype, device_map="cpu"), name, 0.005)


def test_the_documented_members_of_parallel_layers_and_weights():
    column, row = whole_model("parallel.pt")
    assert (column.output_sizes, row.input_range) == ([32, 32], range(64))
    weight = row.part.weight
    with observed.one_rank():
        layer = aoquant.ColumnParallelLinear(weight.unpack(), dtype=torch.float32)
        torch.testing.assert_close(layer(observed.ROWS), observed.ROWS @ weight.dequantize().T, atol=0.01, rtol=0)


def test_a_plan_makes_the_same_choices():
    plan = json.loads((FOLDER / "plan.json").read_text())
    assert len(set(plan.values())) > 1
    assert aoquant.report(aoquant.load(FOLDER / "float", torchao_config=plan, device_map="cpu")).plan == plan


@pytest.mark.parametrize("name", EXPECTED["results"])
def test_a_pickled_result_has_its_fields(name):
    value = result(name)
    data = value.to_dict() if hasattr(value, "to_dict") else vars(value)
    assert {key: data[key] for key in EXPECTED["results"][name]} == EXPECTED["results"][name]


def test_pickled_results_show_themselves():
    report, comparison = result("report"), result("compare")
    assert "o_proj" in repr(report) and "o_proj" in report._repr_html_()
    assert report.plan["model.layers.0.self_attn.o_proj.weight"] == "int8wo"
    assert "int4wo-32" in repr(comparison) and list(comparison.to_pandas().index[1:]) == ["int8wo", "int4wo-32"]
    assert f"{EXPECTED['results']['evaluate']['perplexity']:.2f}" in repr(result("evaluate"))


def test_pickled_configs_quantize():
    assert result("config") == aoquant.config("int4wo-32")
    config = result("AoQuantConfig")
    assert isinstance(config, aoquant.AoQuantConfig)
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "float", quantization_config=config)
    found = {w.name.split(".")[-2]: (w.scheme, w.kernel) for w in aoquant.report(model).weights}
    assert (found["up_proj"], found["q_proj"]) == (("int4wo-32", "reference"), ("int8wo", "reference"))
    assert found["o_proj"] == (None, None)


def test_pickles_open_in_a_process_that_has_not_imported_aoquant():
    script = """
import pickle
names = ["report", "config", "compare", "evaluate", "AoQuantConfig"]
print(*(type(pickle.load(open(f"{name}.pkl", "rb"))).__name__ for name in names))
import torch
print(type(torch.load("activation-scales.pt", weights_only=False)[1]).__name__)
import aoquant
print({type(getattr(aoquant, name)).__name__ for name in aoquant.__all__ if name.islower()})
"""
    script = f"import sys; sys.path.insert(0, {str(Path(aoquant.__file__).parents[1])!r})\n{script}"
    done = subprocess.run([sys.executable, "-c", script], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "Report SchemeConfig Comparison Evaluation AoQuantConfig\nScaledActivation\n{'function'}\n"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *[("apply", "apply_quant"), ("apply", "dequantize"), ("compare", "compare"), ("config", "config")],
        *[("evaluate", "evaluate"), ("report", "report"), ("decode.decoder", "Decoder"), ("parallel.shard", "shard")],
        *[("hf.embed", "embed"), ("hf.load", "load"), ("hf.save", "save"), ("cli.script", "from_args")],
        *[("cli.script", "add_arguments"), ("scheme", "Scheme"), ("weight", "Weight"), ("kernels.base", "Spec")],
        ("display.chart", "Chart"),
    ],
)
def test_a_pickled_reference_is_found_under_its_old_module(module, name):
    found = pickle.loads(f"caoquant.{module}\n{name}\n.".encode())
    assert found.__name__ == name and found is getattr(aoquant, name, found)


def test_a_module_that_never_existed_is_not_found():
    for name in ("aoquant.repo", "aoquant.hf.act", "aoquant.report.Report"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_the_public_interface_has_only_grown():
    results = [result(name) for name in EXPECTED["results"]]
    now = interface.describe([*results, result("report").weights[0], result("compare").rows[0]])
    assert interface.differences(json.loads((FOLDER / "interface.json").read_text()), now) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda model, limit=1, added=2, *, name=None, more=3: 0, False),
        (lambda model, limit=1, name=None: 0, False),
        (lambda model, limit=2, *, name=None: 0, True),
        (lambda model, added=2, limit=1, *, name=None: 0, True),
        (lambda model, *, limit=1, name=None: 0, True),
        (lambda model, limit=1, *, name=None, more: 0, True),
        (lambda module, limit=1, *, name=None: 0, True),
        (lambda model, limit=1: 0, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(later, breaks):
    old, new = ({"f()": interface.signature(each)} for each in (lambda model, limit=1, *, name=None: 0, later))
    assert bool(interface.differences(old, new)) == breaks
