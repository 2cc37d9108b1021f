import numpy as np
import openai
import pytest
import torch
from sentence_transformers import SentenceTransformer

from aoquant.embedding.embedder import Embedder
from aoquant.serve.embedding import Embedding
from tests.pretrained import embedding_model, letter_tokenizer
from tests.serve.servers import Gate, serving

TEXTS = ["A longer text", "Hi", "", "Another one", "x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return embedding_model(tmp_path_factory.mktemp("bert"), model_max_length=20)


@pytest.fixture(scope="module")
def encode(folder):
    return SentenceTransformer(str(folder), device="cpu").encode


@pytest.fixture(scope="module")
def embedder(folder):
    return Embedder(folder)


@pytest.fixture(scope="module")
def server(embedder):
    with serving(Embedding(embedder, max_batch_size=3, max_requests=8)) as server:
        yield server


def assert_vectors(reply, expected):
    assert [row.index for row in reply.data] == list(range(len(expected)))
    np.testing.assert_allclose([row.embedding for row in reply.data], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_vectors_are_sentence_transformers_in_the_order_given(server, embedder, encode, options):
    with Gate(embedder.model) as gate:
        gate.open()
        assert_vectors(reply := server.embed(input=TEXTS, **options), encode(TEXTS))
    assert [size for size, _ in gate.shapes] == [3, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(text) + 2 for text in TEXTS)


def test_one_text_ids_fewer_dimensions_and_truncation(server, encode):
    ids = letter_tokenizer("<s> $A </s>")("Hi")["input_ids"]
    for given in ("Hi", ids, [ids]):
        assert_vectors(server.embed(input=given), encode(["Hi"]))
    assert_vectors(server.embed(input=TEXTS, dimensions=8), encode(TEXTS, truncate_dim=8, normalize_embeddings=True))
    for cut, kept in [(-1, 18), (5, 3)]:
        assert_vectors(server.embed(input="a" * 30, extra_body={"truncate_prompt_tokens": cut}), encode(["a" * kept]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": ["a" * 18, "a" * 19]}, r"input\[1\] has more than 20 tokens"),
        ({"input": [[50, 60, 70]]}, "not from its tokenizer"),
        ({"input": [1, 160, 2]}, "token 160"),
        ({"input": "Hi", "dimensions": 129}, "only 128"),
        ({"input": "Hi", "extra_body": {"truncate_prompt_tokens": 2}}, "from 3 to 20"),
    ],
    ids=range(5),
)
def test_what_would_give_a_wrong_vector_is_refused(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.embed(**options)


def test_nan_is_an_error_and_so_is_asking_for_text(server, embedder, monkeypatch):
    monkeypatch.setattr(embedder.config, "steps", [lambda vectors: vectors * torch.nan])
    with pytest.raises(openai.InternalServerError, match="NaN"):
        server.embed(input="Hi")
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        server.text("Hi", 1)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("filler", ["", "語" * 3000], ids=["words", "few tokens at the ends"])
def test_only_as_much_of_a_long_text_is_tokenized_as_gives_the_same_tokens(folder, monkeypatch, side, filler):
    embedder = Embedder(folder, tokenizer=letter_tokenizer("<s> $A </s>", truncation_side=side), max_length=20)
    text = filler + " ".join(map(str, range(12_000))) + filler
    tokenize, sizes = embedder.tokenize, []
    expected = embedder.forward(tokenize([text], 20))
    monkeypatch.setattr(embedder, "tokenize", lambda texts, most: sizes.append(len(texts[0])) or tokenize(texts, most))
    with serving(Embedding(embedder, max_batch_size=1, max_requests=8)) as server:
        assert_vectors(server.embed(input=text, extra_body={"truncate_prompt_tokens": -1}), expected)
        with pytest.raises(openai.BadRequestError, match="more than 20 tokens"):
            server.embed(input=text)
    assert max(sizes) < 10_000
