import json

import pytest

from aoquant.serve.bodies import Chat, Completion, Embeddings
from aoquant.serve.errors import ApiError

LEAST = {
    Chat: {"messages": [{"role": "user", "content": "Hi"}]},
    Completion: {"prompt": "Hi"},
    Embeddings: {"input": "Hi"},
}


def parse(kind, **fields):
    return kind.parse(json.dumps(LEAST[kind] | fields).encode())


def said(content, **more):
    return {"messages": [{"role": "user", "content": content} | more]}


def test_what_asks_for_nothing_changes_nothing():
    idle = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "user": "me", "seed": None, "stop": ""}
    chat = {"tools": [], "tool_choice": "auto", "logprobs": False, "response_format": {"type": "text"}, "store": True}
    assert parse(Chat, **idle, **chat, **said("Hi", tool_calls=None, annotations=[], refusal=None)) == parse(Chat)
    assert parse(Completion, **idle, echo=False, best_of=1, suffix="", logprobs=None) == parse(Completion)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_that_was_saved_by_an_editor(encoding):
    assert Completion.parse('{\r\n"prompt": "é"\r\n}\r\n'.encode(encoding)).prompt == ["é"]


@pytest.mark.parametrize(
    ("kind", "fields", "param", "words"),
    [
        (Chat, {"tools": [{"type": "function"}]}, "tools", "not supported"),
        (Chat, {"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        (Chat, {"logprobs": True}, "logprobs", "not supported"),
        (Chat, {"frequency_penalty": 0.5}, "frequency_penalty", "Leave it out"),
        (Chat, {"temprature": 0}, "temprature", "Did you mean temperature"),
        (Chat, {"messages": []}, "messages", "at least 1"),
        (Chat, {"messages": None}, "messages", "required"),
        (Chat, {"messages": ["Hi"]}, "messages[0]", "JSON object"),
        (Chat, said("Hi", role="tool"), "messages[0].role", "assistant"),
        (Chat, said(None, tool_calls=[{"id": "1"}]), "tool_calls", "not supported"),
        (Chat, said([{"type": "image_url"}]), "messages[0].content", "image_url"),
        (Chat, said([{"type": "text"}]), "messages[0].content", "needs a string"),
        (Chat, said("\ud83d"), "messages[0].content", "half of a character"),
        (Completion, {"logprobs": 0}, "logprobs", "not supported"),
        (Completion, {"echo": True}, "echo", "not supported"),
        (Completion, {"prompt": []}, "prompt", "token ids"),
        (Completion, {"prompt": [1, True]}, "prompt", "token ids"),
        (Completion, {"prompt": [[1], []]}, "prompt", "token ids"),
        (Completion, {"temperature": float("nan")}, "temperature", "finite"),
        (Completion, {"temperature": "0"}, "temperature", "number"),
        (Completion, {"top_p": 90}, "top_p", "equal to 1"),
        (Completion, {"max_tokens": 0}, "max_tokens", "equal to 1"),
        (Completion, {"stop": [5]}, "stop[0]", "string"),
        (Completion, {"stop": ["a"] * 33}, "stop", "at most 32"),
        (Completion, {"n": 129}, "n", "128"),
        (Embeddings, {"input": ["a"] * 2049}, "input", "at most 2048"),
        (Embeddings, {"encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_a_refusal_names_the_field(kind, fields, param, words):
    with pytest.raises(ApiError, match=words) as caught:
        parse(kind, **fields)
    assert (caught.value.status, caught.value.param) == (400, param) and param in str(caught.value)


@pytest.mark.parametrize("data", [b"", b"{'prompt': 1}", b'{"prompt": "\xe9"}', b"[]", b"[" * 100_000], ids=len)
def test_what_is_no_json_object(data):
    with pytest.raises(ApiError, match="JSON"):
        Completion.parse(data)
