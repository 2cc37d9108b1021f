import pytest
import transformers

import aoquant
from aoquant.hub.model_classes import model_class
from tests.checkpoint.checkpoints import assert_same_model, edit_config, float_checkpoint


def chosen(model_type, architecture, folder):
    config = transformers.AutoConfig.for_model(model_type, architectures=architecture and [architecture])
    return model_class(config, folder, False).__name__


@pytest.mark.parametrize(
    ("model_type", "architecture", "expected"),
    [
        ("kimi_k25", "KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
        ("llama", "LLaMAModel", "LlamaModel"),
        ("llama", "MineForSequenceClassification", "LlamaForSequenceClassification"),
        ("bert", "BERTForMaskedLM", "BertForMaskedLM"),
        ("llava", "LlavaLlamaForCausalLM", "AutoModelForImageTextToText"),
        ("whisper", None, "AutoModelForSpeechSeq2Seq"),
        ("bert", "HF_ColBERT", "AutoModel"),
    ],
)
def test_names_that_transformers_spells_otherwise(tmp_path, model_type, architecture, expected):
    assert chosen(model_type, architecture, tmp_path) == expected


def test_a_head_is_never_lost_without_a_word(tmp_path):
    with pytest.raises(ValueError, match=r"MineForCausalLM.*model_class="):
        chosen("vit", "MineForCausalLM", tmp_path)
    with pytest.warns(UserWarning, match=r"BertForRanking.*without its own head"):
        assert chosen("bert", "BertForRanking", tmp_path) == "AutoModel"


def test_a_respelled_model_loads_with_its_head(tmp_path):
    model = float_checkpoint(tmp_path, "llava")
    edit_config(tmp_path, architectures=["LLaVA_ForConditionalGeneration"])
    assert_same_model(aoquant.load(tmp_path), model)
