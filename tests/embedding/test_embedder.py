import os
import random
import shutil
import string
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import aoquant
from aoquant.embedding import embedder as embed_module
from tests.pretrained import embedding_model, letter_tokenizer, write_json
from tests.tiny_models import VOCABULARY, tiny

MINILM = os.environ.get("AOQUANT_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
TEXTS = ["A cat.", "The Sky is blue because air scatters short waves.", "Hi", "Rain fell all day.", "A cat."]
SENTENCES = [
    *TEXTS,
    "",
    "Quantization trades a little accuracy for a lot of memory.",
    "Où est la gare ? 车站在哪里？",
    "def add(a, b): return a + b",
    "The committee postponed its vote until the auditors had reported. " * 6,
    "Whisk two eggs with sugar, then fold in the flour.",
    "Interest rates rose for the third time this year.",
]
LAST_TOKEN = {"pooling_mode_lasttoken": True}


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return embedding_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(embed_module, "load", lambda *_, **__: pytest.fail("the model was loaded"))


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@torch.no_grad()
def states_alone(model, tokenizer, text):
    return model(input_ids=torch.tensor([tokenizer(text)["input_ids"]]))[0][0].double().numpy()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_qwen_gives_the_last_token_of_each_text_run_alone(tmp_path, family, side):
    # The end token is also the padding, as in Qwen's own tokenizers.
    embedding_model(tmp_path, family, LAST_TOKEN, template="$A </s>", padding_side=side, pad_token="</s>")
    model, tokenizer = transformers.AutoModel.from_pretrained(tmp_path), letter_tokenizer("$A </s>")
    expected = np.stack([states_alone(model, tokenizer, text)[-1] for text in TEXTS])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    close(aoquant.embed(tmp_path, TEXTS, batch_size=3), expected)
    assert 0.999 < cosines(aoquant.embed(tmp_path, TEXTS, torchao_config="int8wo"), expected).min() < 1


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_cls_token": True},
        {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
        {"pooling_mode": "mean_sqrt_len_tokens"},
        {"pooling_mode": ["weightedmean", "lasttoken", "mean", "cls"], "include_prompt": False},
    ],
    ids=str,
)
def test_pooling_and_prompts_match_sentence_transformers(st, tmp_path, pooling):
    embedding_model(tmp_path, pooling=pooling, after=())
    prompts = {"query": "Query: ", "document": "Passage: "}
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "document"})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 100, "do_lower_case": True})
    theirs, ours = st.SentenceTransformer(str(tmp_path), device="cpu"), aoquant.load(tmp_path, device_map="cpu")
    for options in [{}, {"prompt_name": "query"}, {"prompt": "Find: "}, {"prompt": ""}]:
        close(aoquant.embed(ours, TEXTS, batch_size=2, **options), theirs.encode(TEXTS, **options), 5e-5)


def test_dense_modules_as_sentence_transformers_saves_them_today(st, bert, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    first, pooling, normalize = st.SentenceTransformer(str(bert), device="cpu")
    norm = modules.LayerNorm(48)
    torch.nn.init.normal_(norm.norm.weight)
    last = modules.Dense(48, 24, bias=False, activation_function=torch.nn.Identity())
    steps = [first, pooling, modules.Normalize(), modules.Dense(128, 48), modules.Dropout(), norm, last, normalize]
    theirs = st.SentenceTransformer(modules=steps, device="cpu", truncate_dim=16)
    theirs.save(str(tmp_path), create_model_card=False)
    close(aoquant.embed(tmp_path, TEXTS), theirs.encode(TEXTS))
    close(aoquant.embed(tmp_path, TEXTS, normalize=True), theirs.encode(TEXTS, normalize_embeddings=True))


def test_an_encoder_decoder_model_uses_its_encoder():
    model, tokenizer = tiny("t5"), letter_tokenizer("$A </s>")
    expected = [states_alone(model.encoder, tokenizer, text).mean(0) for text in TEXTS]
    close(aoquant.embed(model, TEXTS, tokenizer=tokenizer, pooling="mean"), expected)


def test_batches_are_sorted_by_length_and_rows_keep_their_order():
    model, tokenizer, rng = tiny("bert"), letter_tokenizer("<s> $A"), random.Random(0)
    texts = ["".join(rng.choices(string.ascii_letters, k=rng.randrange(40))) for _ in range(23)]
    expected = [states_alone(model, tokenizer, text).mean(0) for text in texts]
    lengths = []
    model.register_forward_pre_hook(lambda _, __, kw: lengths.append(kw["attention_mask"].sum(1)), with_kwargs=True)
    for batch_size in (1, 5, 64):
        lengths.clear()
        close(aoquant.embed(model, iter(texts), tokenizer=tokenizer, pooling="mean", batch_size=batch_size), expected)
        assert torch.cat(lengths).tolist() == sorted((len(text) + 1 for text in texts), reverse=True)
        assert len(lengths[0]) == min(batch_size, len(texts))


def test_truncation_keeps_the_end_token_and_is_reported(tmp_path):
    embedding_model(tmp_path, "qwen3", LAST_TOKEN, template="$A </s>")
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 6})
    with pytest.warns(UserWarning, match=r"truncated to 6 tokens: texts 2, 4 \("):
        vectors = aoquant.embed(tmp_path, ["abcde", "abcdef", "abcd", "abcde" * 999])
    close(vectors[[1, 3]], vectors[[0, 0]])
    assert abs(vectors[2] - vectors[0]).max() > 1e-3


def test_roberta_has_two_positions_fewer_than_its_config_says():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.RobertaModel(
        transformers.RobertaConfig(vocab_size=VOCABULARY, max_position_embeddings=20, **sizes)
    )
    options = {"tokenizer": letter_tokenizer(), "pooling": "mean"}
    with pytest.warns(UserWarning, match="truncated to 18 tokens"):
        aoquant.embed(model, ["a" * 50], **options)
    with pytest.raises(ValueError, match="takes from 1 to 18 tokens"):
        aoquant.embed(model, ["a"], max_length=19, **options)


def test_a_text_with_no_tokens_keeps_its_row(tmp_path):
    model = aoquant.load(embedding_model(tmp_path, "qwen2", LAST_TOKEN, template="$A"))
    with pytest.warns(UserWarning, match=r"vector of zeros: text 2 \("):
        vectors = aoquant.embed(model, ["one", "", "two"])
    close(vectors, [aoquant.embed(model, "one"), np.zeros(128), aoquant.embed(model, "two")])
    assert aoquant.embed(model, []).shape == (0, 128)


@pytest.mark.parametrize(("family", "mode"), [("qwen2", "lasttoken"), ("bert", "mean")])
def test_a_model_without_the_files_says_which_pooling_it_gets(family, mode):
    model, tokenizer = tiny(family), letter_tokenizer()
    with pytest.warns(UserWarning, match=f"no modules.json .* '{mode}' is used"):
        guessed = aoquant.embed(model, TEXTS, tokenizer=tokenizer)
    states = [states_alone(model.base_model, tokenizer, text) for text in TEXTS]
    close(guessed, [own[-1] if mode == "lasttoken" else own.mean(0) for own in states])


def test_arguments_override_the_files_and_a_model_in_training_is_left_so(bert):
    model = aoquant.load(bert, device_map="cpu")
    expected = [states_alone(model, letter_tokenizer("<s> $A </s>"), text)[0] for text in TEXTS]
    model.train().embeddings.eval()
    close(aoquant.embed(model, TEXTS, pooling="CLS", normalize=False), expected)
    assert model.encoder.training and not model.embeddings.training


def test_the_tokenizer_is_chosen_by_the_models_name_and_not_by_its_cache_folder(bert, monkeypatch):
    spy = mock.Mock(return_value=letter_tokenizer())
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", spy)
    monkeypatch.setattr(embed_module.repo, "locate", lambda *_, **__: bert)
    monkeypatch.setattr(embed_module, "load", lambda _: tiny("bert"))
    aoquant.embed("org/model", TEXTS)
    assert spy.call_args.kwargs["config"].name_or_path == "org/model"


def test_overflow_is_an_error():
    model = tiny("bert")
    model.embeddings.word_embeddings.weight.data[letter_tokenizer().convert_tokens_to_ids("z")] = torch.inf
    with pytest.raises(ValueError, match=r"NaN or infinite values for text 2 \("):
        aoquant.embed(model, ["a", "z"], tokenizer=letter_tokenizer(), pooling="mean")


@pytest.mark.parametrize("format", ["compressed-tensors", "awq"])
def test_a_saved_copy_embeds_as_the_quantized_model_does(tmp_path, format):
    source = embedding_model(tmp_path / "float", "qwen2", LAST_TOKEN, template="$A </s>")
    model = aoquant.load(source, torchao_config="int4wo-32")
    aoquant.save(model, tmp_path / "saved", format=format)
    close(
        aoquant.embed(tmp_path / "saved", TEXTS, quantization=format, dtype=torch.float32), aoquant.embed(model, TEXTS)
    )


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (["a", float("nan")], {}, TypeError, "text 2 .* is nan, not a string"),
        ({"a", "b"}, {}, TypeError, "not a set"),
        (None, {}, TypeError, "not a NoneType"),
        (["a", "cut \ud83d"], {}, ValueError, "text 2 .* not a whole character"),
        (["a"], {"batch_size": 0}, ValueError, "batch_size must be"),
        (["a"], {"max_length": 1.5}, ValueError, "max_length must be"),
        (["a"], {"pooling": "average"}, ValueError, "unknown pooling 'average'. The modes are: cls"),
        (["a"], {"prompt_name": "query"}, ValueError, "no prompt named 'query'"),
        (["a"], {"prompt_name": "query", "prompt": "q"}, ValueError, "not both"),
    ],
)
def test_bad_arguments_are_refused_before_loading(bert, no_loading, texts, options, error, message):
    with pytest.raises(error, match=message):
        aoquant.embed(bert, texts, **options)


def test_a_loaded_model_is_not_left_float_without_a_word():
    with pytest.raises(TypeError, match=r"torchao_config .* call apply_quant"):
        aoquant.embed(tiny("bert"), TEXTS, torchao_config="int8wo")
    with pytest.raises(ValueError, match="Pass tokenizer="):
        aoquant.embed(tiny("bert"), TEXTS)


def modules_of(*types):
    return [{"path": "1_Pooling" if n else "", "type": kind} for n, kind in enumerate(types)]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", modules_of("custom_st.Transformer", "sentence_transformers.models.Pooling"), "custom_st"),
        ("modules.json", modules_of(*(f"sentence_transformers.{k}" for k in ("Transformer", "Pooling", "CNN"))), "CNN"),
        (
            "modules.json",
            modules_of(*(f"sentence_transformers.{k}" for k in ("Transformer", "Pooling", "Dense"))),
            "weights",
        ),
        ("modules.json", [{"a": 1}], "not a list of modules"),
        ("sentence_bert_config.json", {"config_kwargs": {"is_causal": False}}, "config_kwargs"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "unknown pooling 'median'"),
        ("1_Pooling/config.json", None, "config.json is missing"),
        ("tokenizer*", None, "has no tokenizer"),
    ],
)
def test_files_that_are_not_followed_are_refused_before_loading(bert, tmp_path, no_loading, file, content, message):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    for path in list(tmp_path.glob(file)):
        path.unlink()
    if content is not None:
        write_json(tmp_path / file, content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        aoquant.embed(tmp_path, TEXTS)


@pytest.mark.real
def test_minilm_matches_sentence_transformers_in_float_and_stays_close_at_int8(st):
    texts = [*SENTENCES, "A long text is cut at the model's own limit. " * 40]
    theirs = st.SentenceTransformer(MINILM, device="cpu")
    expected = theirs.encode(texts)
    with pytest.warns(UserWarning, match="truncated to 256 tokens: text 13 "):
        close(aoquant.embed(MINILM, texts, device_map="cpu", batch_size=4), expected, 1e-4)
        quantized = aoquant.embed(MINILM, texts, device_map="cpu", batch_size=4, torchao_config="int8wo")
    assert cosines(quantized, expected).mean() >= 0.999
    assert abs(quantized - expected).max() > 1e-4

    aoquant.apply_quant(theirs, "int8wo")
    assert sum(weight.scheme == "int8wo" for weight in aoquant.report(theirs).weights) >= 36
    close(theirs.encode(texts), quantized, 2e-3)
    with pytest.raises(TypeError, match="its own `encode`"):
        aoquant.embed(theirs, texts)


@pytest.mark.real
@pytest.mark.parametrize(
    ("device", "kernel"),
    [pytest.param("cuda", "marlin", marks=pytest.mark.gpu), pytest.param("cpu", "cpu", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo"])
def test_minilm_gives_the_same_embeddings_through_a_fast_kernel(device, kernel, string):
    def embeddings(kernel):
        model = aoquant.load(MINILM, torchao_config=string, kernel=kernel, dtype=torch.bfloat16, device_map=device)
        assert {weight.kernel for weight in aoquant.report(model).weights if weight.scheme} == {kernel}
        # Alone, most of these have at most 16 tokens, and so take the launch for few rows; together they do not.
        return np.concatenate([aoquant.embed(model, SENTENCES, batch_size=size) for size in (1, 32)])

    # Six layers of bf16 rounding cost about 1e-4, where int4 itself costs 5e-2.
    assert cosines(embeddings(kernel), embeddings("reference")).min() > 0.9995
