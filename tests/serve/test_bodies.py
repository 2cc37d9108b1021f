import json

import pytest

from aoquant.serve.bodies import Chat, Completion, Embeddings
from aoquant.serve.errors import ApiError

TOOL = {"type": "function", "function": {"name": "f"}}
LEAST = {
    Chat: {"messages": [{"role": "user", "content": "Hi"}]},
    Completion: {"prompt": "Hi"},
    Embeddings: {"input": "Hi"},
}


def parse(kind, **fields):
    return kind.parse(json.dumps(LEAST[kind] | fields).encode())


def said(content, **more):
    return {"messages": [{"role": "user", "content": content} | more]}


def called(arguments):
    return said(None, role="assistant", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def forced(parameters):
    return {"tools": [TOOL | {"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("parameters", "others"),
    [
        ({}, False),
        ({"type": "object", "properties": {}}, False),
        ({"title": "F", "properties": {"a": {}}, "required": ["a"]}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, None),
        ({"properties": {"a": {}}, "allOf": [{"required": ["b"]}]}, None),
        ({"type": "object"}, None),
    ],
)
def test_a_forced_call_invents_no_arguments(parameters, others):
    (function,) = parse(Chat, **forced(parameters)).forced
    assert function.arguments_schema.get("additionalProperties") is others


def test_what_asks_for_nothing_changes_nothing():
    idle = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "user": "me", "seed": None, "stop": ""}
    chat = {"tools": [], "tool_choice": "auto", "logprobs": False, "response_format": {"type": "text"}, "store": True}
    found = parse(Chat, **idle, **chat, **said("Hi", tool_calls=None, annotations=[], refusal=None))
    assert found.model_dump() == parse(Chat).model_dump()
    found = parse(Completion, **idle, echo=False, best_of=1, suffix="", logprobs=None)
    assert found.model_dump() == parse(Completion).model_dump()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_that_was_saved_by_an_editor(encoding):
    assert Completion.parse('{\r\n"prompt": "é"\r\n}\r\n'.encode(encoding)).prompt == ["é"]


@pytest.mark.parametrize(
    ("kind", "fields", "param", "words"),
    [
        (Chat, {"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        (Chat, {"tools": [TOOL | {"type": "web_search"}]}, "tools[0].type", "function"),
        (Chat, {"tools": [{"type": "function", "function": {"name": 'a"'}}]}, "tools[0].function.name", "pattern"),
        (Chat, {"tools": [{"type": "function", "name": "f"}]}, "name", "inside the tool's 'function'"),
        (Chat, {"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "schema", "'json_schema'"),
        (Chat, forced({"type": "string"}), "tools", "of the type 'object'"),
        (Chat, {"tools": [TOOL, TOOL]}, "tools", "same name"),
        (Chat, {"tools": [TOOL] * 129}, "tools", "at most 128"),
        (Chat, {"tool_choice": "required"}, "tool_choice", "is empty"),
        (Chat, {"tool_choice": "any"}, "tool_choice", "'required'"),
        (Chat, {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice", "has no 'g'"),
        (Chat, {"tools": [TOOL], "tool_choice": "required", "ignore_eos": True}, "ignore_eos", "Leave it out"),
        (Chat, {"response_format": {"type": "json_schema"}}, "response_format", "needs one"),
        (Chat, {"response_format": {"type": "json_object"}, "min_tokens": 2}, "min_tokens", "Leave it out"),
        (Chat, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (Chat, {"frequency_penalty": 2.5}, "frequency_penalty", "equal to 2"),
        (Chat, {"logit_bias": {"yes": 1}}, "logit_bias", "token ids"),
        (Chat, {"logit_bias": {"5": 101}}, "logit_bias[5]", "equal to 100"),
        (Chat, {"functions": [{"name": "f"}]}, "functions", "Leave it out"),
        (Chat, {"temprature": 0}, "temprature", "Did you mean temperature"),
        (Chat, {"messages": []}, "messages", "at least 1"),
        (Chat, {"messages": None}, "messages", "required"),
        (Chat, {"messages": ["Hi"]}, "messages[0]", "JSON object"),
        (Chat, said("Hi", role="function"), "messages[0].role", "assistant"),
        (Chat, said(None), "messages[0].content", "required"),
        (Chat, said("Hi", tool_calls=[TOOL]), "messages[0]", "only an assistant"),
        (Chat, called("{"), "messages[0].tool_calls[0].function.arguments", "must be JSON"),
        (Chat, called("[]"), "messages[0].tool_calls[0].function.arguments", "dictionary"),
        (Chat, said([{"type": "input_audio"}]), "messages[0].content", "input_audio"),
        (Chat, said([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "messages[0].content", "fetches no URL"),
        (Chat, said([{"type": "text"}]), "messages[0].content", "needs a string"),
        (Chat, said("\ud83d"), "messages[0].content", "half of a character"),
        (Completion, {"logprobs": 21}, "logprobs", "equal to 20"),
        (Completion, {"best_of": 2}, "best_of", "not supported"),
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
