import io
import json

import pytest

import aoquant
from tests.pretrained import embedding_model, language_model

LINES = [f"Line {n} says that {n} times {n} is {n * n}." for n in range(12)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("model"), initializer_range=0.1)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    return tmp_path / "text.txt"


def measured(folder, string, text):
    model = aoquant.load(folder, torchao_config=string)
    return aoquant.evaluate(model, text, reference=aoquant.load(folder), window=64)


def test_a_row_for_each_string(command, folder, text):
    flags = "--torchao-config", "none", "int8wo", "--torchao-config", "INT4WO", "int8wo", "--window", 64, "--layers"
    status, out, _ = command("eval", "--model", folder, "--text", text, *flags)
    header, plain, int8, int4, *rest = out.splitlines()
    expected = measured(folder, "int4wo-128", text)
    assert status == 0 and header.split() == ["config", "size", "perplexity", "KL", "divergence", "top-1", "agreement"]
    assert plain.split()[::3] == ["none", f"{expected.reference_perplexity:.2f}"] and int8.startswith("int8wo")
    assert int4.startswith("int4wo-128") and f"{expected.kl:.5f} ± {expected.standard_errors['kl']:.5f}" in int4
    assert rest[-1].split()[::2] == ["model.layers.1", f"{expected.layers['model.layers.1']:.2%}"]


def test_an_fp8_kv_cache_is_measured_against_the_float_model(command, folder, text):
    flags = "--kv-cache-dtype", "fp8", "--window", 64, "--json"
    row, model = json.loads(command("eval", "--model", folder, "--text", text, *flags)[1]), aoquant.load(folder)
    expected = aoquant.evaluate(model, text, reference=model, window=64, kv_cache_dtype="fp8")
    assert row["config"] == "none + fp8 KV" and row["kl"] == expected.kl > 0


def test_a_saved_checkpoint_against_its_reference_on_piped_text(command, folder, text, tmp_path, monkeypatch):
    aoquant.save(aoquant.load(folder, torchao_config="int4wo-64"), saved := tmp_path / "int4")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.read_bytes())))
    _, out, _ = command("eval", "--model", saved, "--reference", folder, "--text", "-", "--window", 64, "--json")
    row = json.loads(out)
    assert row["config"] == "as saved" and row["samples"] == measured(folder, "int4wo-64", text).samples
    _, out, _ = command("eval", "--model", saved, "--text", text)
    assert "perplexity" in out and "KL" not in out
    status, _, err = command("eval", "--model", saved, "--text", text, "--torchao-config", "int4wo-64")
    assert status == 1 and "is quantized already" in err


@pytest.mark.filterwarnings("default")
def test_a_method_applies_to_the_quantized_rows(command, folder, text):
    flags = "--torchao-config", "none", "int4wo-64", "--method", "gptq", "--calibration", text, "--window", 64, "--json"
    _, out, err = command("eval", "--model", folder, "--text", text, *flags)
    plain, calibrated = map(json.loads, out.splitlines())
    assert plain["kl"] is None and calibrated["kl"] < measured(folder, "int4wo-64", text).kl and "flatters" in err


def test_finished_rows_outlive_a_failure(command, folder, text):
    status, out, err = command("eval", "--model", folder, "--text", text, "--torchao-config", "int8wo", "auto-1bit")
    assert status == 1 and "int8wo" in out and "the smallest that this model can be made" in err


def test_an_embedding_model(command, text, tmp_path):
    model = embedding_model(tmp_path / "bert")
    status, out, _ = command("eval", "--model", model, "--text", text, "--torchao-config", "none", "int8wo")
    assert status == 0 and out.split()[:6] == ["config", "size", "cosine", "neighbours", "kept", "int8wo"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        (b" \n", [], "holds no text"),
        (b"fine\n" * 100_000 + b"caf\xe9", [], "line 100001: byte 0xe9"),
        (b'{"text": "a"}\n' * 50_000 + b'{"text": }', [], "line 50001, column 10: not valid JSON"),
        (b'{"body": "a"}\n', [], "no field 'text'"),
        (b"fine", ["--torchao-config", "int8wo", "int5wo"], "unknown config string"),
        (b"fine", ["--torchao-config", "auto-4.5"], "A budget is bits a parameter"),
        (b"fine", ["--window", "1"], "at least 2"),
        (b"fine", ["--method", "gptq"], "--method needs a --torchao-config"),
        (b"fine", ["--kv-cache-dtype", "fp8", "--layers"], "Leave --layers out"),
    ],
    ids=range(10),
)
def test_bad_input_is_refused_before_loading(refusal, folder, tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in refusal("eval", "--model", folder, "--text", tmp_path / "text", *flags)
