"""Tool calls and reasoning, from a scripted model through the `openai` client."""

import json

import openai
import pytest

from tests.serve.scripted import ASKED, CITY, CLOCK, QWEN, WEATHER, both_ways, call, scripted, tokenizer_with
from tests.serve.servers import generating

OSLO, ROME = (("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome"))
FORCED = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OPENED = {"extra_body": {"chat_template_kwargs": {"opened": True}}}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def test_a_question_a_call_its_result_and_the_answer(thinker):
    thinker.says[:] = [f"<think>\nI need a tool.\n</think>\n\n{call('Oslo')}", "No, it snows."]
    first = thinker.chat(messages=ASKED, tools=[WEATHER, CLOCK], tool_choice="auto")
    (asked,) = (message := first.choices[0].message).tool_calls
    assert (message.content, first.usage.completion_tokens_details.reasoning_tokens) == (None, 18)
    result = {"role": "tool", "tool_call_id": asked.id, "content": "-3 °C"}
    (last,) = thinker.chat(messages=[*ASKED, message.model_dump(), result], tools=[WEATHER, CLOCK]).choices
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("No, it snows.", None, "stop")
    assert json.dumps(WEATHER) in thinker.heard[-1] and '"name": "clock"' in thinker.heard[-1]
    assert (
        f"I need a tool.\n</think>\n\n{call('Oslo')}<|im_end|>\n<|im_start|>user\n<tool_response>\n-3 °C"
        in thinker.heard[-1]
    )


@pytest.mark.parametrize(
    ("says", "options", "wanted"),
    [
        (f"I'll look.\n\n{call('Oslo')}\n{call('Rome')}", {}, ("I'll look.", "", [OSLO, ROME], "tool_calls")),
        (f"{call('Oslo')}\n{call('Rome')}", {"parallel_tool_calls": False}, ("", "", [OSLO], "tool_calls")),
        (call("Oslo").removesuffix("</tool_call>"), {}, ("", "", [OSLO], "tool_calls")),
        ("a <tool b\n\nc", {}, ("a <tool b\n\nc", "", [], "stop")),
        ("<think>\nHm\n</think>\n\nNo", {}, ("<think>\nHm\n</think>\n\nNo", "", [], "stop")),
        (call("Oslo"), {"tool_choice": "none"}, (call("Oslo"), "", [], "stop")),
        (call("Oslo"), {"max_tokens": 9}, ('<tool_call>\n{"name"', "", [], "length")),
        ("So <tool_call>{oops</tool_call> on", {}, ("So <tool_call>{oops</tool_call> on", "", [], "stop")),
        ("<tool_call>[1]</tool_call>", {}, ("<tool_call>[1]</tool_call>", "", [], "stop")),
        (f"{call('Oslo')}<tool_call>{{", {}, ("<tool_call>{", "", [OSLO], "tool_calls")),
        (FORCED, {"tool_choice": "required", "stop": "city"}, ("", "", [OSLO], "tool_calls")),
        (FORCED, {"tool_choice": "required", "max_tokens": 7}, ('{"name"', "", [], "length")),
        (FORCED, {"tool_choice": CLOCK}, ("", "", [("clock", "{}")], "tool_calls")),
        (call("Oslo"), {"response_format": AS_CITY}, ("", "", [OSLO], "tool_calls")),
        (ROME[1], {"response_format": AS_CITY}, (ROME[1], "", [], "stop")),
    ],
    ids=range(15),
)
def test_what_the_model_says_and_what_the_client_gets(qwen, says, options, wanted):
    assert both_ways(qwen, says, tools=[WEATHER, CLOCK], **options) == wanted


@pytest.mark.parametrize(
    ("says", "options", "wanted"),
    [
        ("<think>\nOne\n\ntwo\n</think>\n\nNo", {}, ("No", "One\n\ntwo", [], "stop")),
        ("Hm\n</think>\n\nNo", OPENED, ("No", "Hm", [], "stop")),
        ("Hmmmm", OPENED | {"max_tokens": 3}, ("", "Hmm", [], "length")),
        (f"<think>{call('Oslo')}</think>No", {"tools": [WEATHER]}, ("No", call("Oslo"), [], "stop")),
        (f"<think>t</think>\n\n{ROME[1]}", {"response_format": AS_CITY}, (ROME[1], "t", [], "stop")),
        (ROME[1], {"response_format": AS_CITY}, (ROME[1], "", [], "stop")),
        (f"<think></th¦ink>a</think>{ROME[1]}", {"response_format": AS_CITY}, (ROME[1], "</think>a", [], "stop")),
        (
            f"Hm</think>{FORCED}",
            OPENED | {"tools": [WEATHER], "tool_choice": "required"},
            ("", "Hm", [OSLO], "tool_calls"),
        ),
    ],
    ids=range(8),
)
def test_reasoning_is_split_off(thinker, says, options, wanted):
    assert both_ways(thinker, says, **options) == wanted


def test_unless_reasoning_is_split_off_json_comes_without_it(qwen):
    assert both_ways(qwen, ROME[1], response_format=AS_CITY, **OPENED) == (ROME[1], "", [], "stop")
    assert qwen.heard[-1].endswith("<think>\n</think>\n\n")


def test_a_marker_within_json_is_only_text():
    says = '{"a": "<think> <tool_call>{}</tool_call>"}'
    with scripted(tokenizer_with(markers=[]), split_reasoning=True) as server:
        found = both_ways(server, f"<think>Hm</think>{says}", response_format={"type": "json_object"})
    assert found == (says, "Hm", [], "stop")


# For each family: how its template writes a call, and what its model then says.
FAMILIES = {
    "qwen3_5": (
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
        "{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        "<tool_call>{{ f.name }}{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    ),
    "gpt_oss": (
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}',
    ),
    "llama3": (
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<|eot_id|>',
        '{"name": "weather", "parameters": {"city": "Oslo"}}',
    ),
    "mistral": (
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}</s>",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    ),
}


def writing_calls(way):
    return QWEN.replace("<tool_call>\n{{ call.function | tojson }}\n</tool_call>", "{% set f = call.function %}" + way)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_chat_template_tells_how_calls_are_written(family):
    way, says = FAMILIES[family]
    with scripted(tokenizer_with(writing_calls(way), special=["[TOOL_CALLS]", "<|channel|>", "<|message|>"])) as server:
        assert both_ways(server, says, tools=[WEATHER]) == ("", "", [OSLO], "tool_calls")
        text, _, calls, reason = both_ways(server, says, tools=[WEATHER], max_tokens=len(says.partition("slo")[0]) - 20)
    assert text and says.startswith(text) and (calls, reason) == ([], "length")


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = tokenizer_with()
    calls = {"open": "CALL", "close": "END", "content": "json", "repeats": True, "transform": {"function": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    with scripted(tokenizer, split_reasoning=True) as server:
        assert both_ways(server, f"((Hm))CALL{FORCED}END", tools=[WEATHER]) == ("", "Hm", [OSLO], "tool_calls")


def test_calls_that_no_parser_knows_must_be_forced():
    with scripted(tokenizer_with(writing_calls("{{ f.name }}({{ f.arguments }})"))) as server:
        with pytest.raises(openai.BadRequestError, match="cannot parse the way"):
            server.chat(messages=ASKED, tools=[WEATHER])
        assert both_ways(server, FORCED, tools=[WEATHER], tool_choice="required")[2] == [OSLO]


def test_a_template_with_no_place_for_tools_takes_forced_calls_and_their_results():
    plain = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}|{% endfor %}"
    with scripted(tokenizer_with(plain)) as server:
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            server.chat(messages=ASKED, tools=[WEATHER])
        server.says[:] = [FORCED, "No"]
        message = server.chat(messages=ASKED, tools=[WEATHER], tool_choice="required").choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
        server.chat(messages=[*ASKED, message, result, *ASKED], tools=[WEATHER], tool_choice="none")
    question = ASKED[0]["content"]
    assert json.dumps(WEATHER["function"]) in server.heard[0]
    assert server.heard[1] == f"user: {question}\nResult of weather({OSLO[1]}):\nSnow\n{question}|"


def test_what_a_model_has_no_words_for_is_refused(model, server):
    with pytest.raises(ValueError, match="no known markers"):
        generating(model, split_reasoning=True)
    with pytest.raises(openai.BadRequestError, match="no reasoning_effort"):
        server.chat(messages=ASKED, reasoning_effort="low")
