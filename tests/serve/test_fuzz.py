"""Requests with one value replaced are answered or refused, and never break the server."""

import copy
import random

import pytest

from tests.serve.scripted import ASKED, CITY, WEATHER, call

CALLS = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
TURNS = [*ASKED, {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": CALLS}]
TURNS += [{"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Snow"}]}]
ITEMS = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
ITEMS += [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}]
ITEMS += [{"type": "function_call", "call_id": "1", **CALLS[0]["function"]}]
ITEMS += [{"type": "function_call_output", "call_id": "1", "output": "Snow"}]
SHAPING = {"max_tokens": 3, "min_tokens": 1, "logit_bias": {"5": 1}, "stop_token_ids": [5], "presence_penalty": 1}
BODIES = {
    "chat/completions": {"messages": TURNS, "tools": [WEATHER], "tool_choice": "auto", "logprobs": True, **SHAPING},
    "completions": {"prompt": ["é", [5]], "echo": True, "logprobs": 2, "response_format": {"type": "text"}, **SHAPING},
    "responses": {
        **{"input": ITEMS, "instructions": "Be brief", "max_output_tokens": 3, "seed": 1, "reasoning": {}},
        **{"tools": [{"type": "function", "name": "weather", "parameters": CITY}], "tool_choice": "auto"},
        **{"text": {"format": {"type": "text"}}, "include": ["message.output_text.logprobs"]},
    },
}
ODD = [None, True, 0, -1, 10**30, 1.5, float("nan"), "", "text", "\ud83d", [], [None], [[]], [{}], {}, {"type": []}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("route", BODIES)
def test_no_value_breaks_the_server(thinker, server, route, count):
    served = server if route == "completions" else thinker  # a scripted model cannot score a prompt
    rng, statuses = random.Random(count), set()
    for _ in range(count):
        owner, key = rng.choice(list(places(body := copy.deepcopy(BODIES[route]))))
        owner[key], thinker.says[:] = rng.choice(ODD), [call("Oslo")] * 2
        status, reply = served.raw(f"/v1/{route}", body)
        assert status in (200, 400), (body, reply)
        statuses.add(status)
    assert statuses == {200, 400} and served.worker.engine.runner.path == "paged"
