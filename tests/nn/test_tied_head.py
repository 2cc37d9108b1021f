"""Quantizing a tied head without its embedding table makes a model larger, however it is asked for."""

import warnings

import pytest

import aoquant
from aoquant.cli import main
from tests.pretrained import language_model
from tests.tiny_models import tiny

WAYS = [("int8wo", ["lm_head"]), ({"*": "int8wo", "lm_head": "int4wo-32"}, None)]
WARNING = r"lm_head.weight is tied to model.embed_tokens.weight, .* adds memory .* 'model.embed_tokens' in include="


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize(("config", "include"), WAYS)
def test_apply_quant_and_load_warn(folder, config, include):
    with pytest.warns(UserWarning, match=WARNING):
        aoquant.apply_quant(tiny("llama", tie_word_embeddings=True), config, include=include)
    with pytest.warns(UserWarning, match=WARNING):
        aoquant.load(folder, torchao_config=config, include=include)


def test_the_command_warns_once(folder, tmp_path, capsys):
    flags = ["--model", folder, "--torchao-config", "int8wo", "--include", "lm_head", "--output", tmp_path / "out"]
    assert main(["quantize", *map(str, flags)]) == 0
    assert capsys.readouterr().err.count("tied to model.embed_tokens") == 1


@pytest.mark.parametrize(
    ("tied", "include"), [(True, ["lm_head", "model.embed_tokens"]), (True, None), (False, ["lm_head"])]
)
def test_the_remedy_the_default_and_an_untied_head_do_not(tied, include):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = aoquant.apply_quant(tiny("llama", tie_word_embeddings=tied), "int8wo", include=include)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
