"""JSON schemas and forced calls, on a model that by itself writes random bytes."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from aoquant.serve import grammars, masks
from tests.engine.batches import lively
from tests.serve.schemas import SCHEMAS, as_format, record, sampled_replies
from tests.serve.servers import NAME, generating, greedy

HI = [{"role": "user", "content": "Hi"}]


def test_100_sampled_replies_are_valid_or_marked_as_cut(server):
    valid = sampled_replies(server, messages=HI, max_tokens=60)
    assert all(valid[:-1]) and 70 < sum(valid) < 100


def test_the_clients_own_parser_a_completion_and_any_object(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    reply = server.openai.chat.completions.parse(model=NAME, messages=HI, response_format=Verdict, stop=['"', "</s>"])
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    jsonschema.validate(
        json.loads(server.text("Hi", 30, extra_body={"response_format": as_format(SCHEMAS[3])})), SCHEMAS[3]
    )
    assert server.chat(messages=HI, response_format={"type": "json_object"}).choices[0].message.content[0] == "{"


def test_forced_calls_fit_their_own_tools_schema():
    schemas = {"tree": SCHEMAS[6], "code": SCHEMAS[3]}
    tools = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in schemas.items()]
    model = lively("llama", vocab_size=259, num_hidden_layers=1, max_position_embeddings=1024)
    with generating(model, max_length=1024) as server:
        choices = server.chat(messages=HI, tools=tools, tool_choice="required", n=8, seed=0, temperature=9).choices
    calls = [choice.message.tool_calls[0].function for choice in choices if choice.finish_reason == "tool_calls"]
    assert {call.name for call in calls} == {*schemas}
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(2500)} | {"2500": {"type": "null"}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, 'Unimplemented keys: \\["uniqueItems"\\]\\.'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#"}, "no text can satisfy it"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"enum": ["a" * 100_000]}, "over 100000 bytes"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "nests too deeply"),  # it would overflow the server's stack
        ({"type": "object", "patternProperties": {f"^a{n}$": {} for n in range(1000)}}, "takes over 1 s"),
        (
            record(a={"type": "null"}, b={"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}),
            "takes over 1 s|too many expressions",  # the CPU's speed decides which limit comes first
        ),
    ],
    ids=range(8),
)
def test_a_schema_that_cannot_be_followed_is_refused(model, schema, words):
    with generating(model, max_request_bytes=200_000) as server, pytest.raises(openai.BadRequestError) as caught:
        server.chat(messages=HI, response_format=as_format(schema))
    assert caught.value.param == "response_format" and re.search(words, caught.value.body["message"])


def test_others_are_served_while_a_schema_is_compiled(server, model, monkeypatch):
    entered, released, trial = threading.Event(), threading.Event(), grammars._try_apart

    def slow(lark):
        if "slowly" in lark:
            entered.set()
            assert released.wait(60)
        trial(lark)

    monkeypatch.setattr(grammars, "_try_apart", slow)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.chat, messages=HI, response_format=as_format({"const": "slowly"}))
        assert entered.wait(60) and server.text("Hi", 3) == greedy(model, "<s>Hi", 3)
        assert server.chat(messages=HI, response_format=as_format({"const": 1})).choices[0].message.content == "1"
        released.set()
        assert held.result().choices[0].message.content == '"slowly"'


def test_a_schema_whose_masks_are_slow_is_stopped_and_then_refused(server, monkeypatch):
    monkeypatch.setattr(masks, "_MASK_SECONDS_PER_TOKEN", -0.2)
    for words in ("could not be followed to the end: it takes too long", "too slow for an earlier request"):
        with pytest.raises(openai.BadRequestError, match=words):
            server.chat(messages=HI, response_format=as_format(record(slow={"type": "null"})))
