import openai
import pytest

from tests.serve.scripted import CITY, WEATHER, call
from tests.serve.servers import NAME, StepGate, greedy

TOOLS = [{"type": "function", "strict": True, **WEATHER["function"]}]


def both_ways(server, says, **options):
    """A response, whose stream gives the same."""
    server.says[:] = [says] * 2
    whole = server.respond(**options)
    with server.openai.responses.stream(model=NAME, **options) as stream:  # it raises at events that are out of order
        last = list(stream)[-1]
    server.says[:] = [says]
    events = [type(event).model_validate(event.to_dict()) for event in server.respond(**options, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert (last.type, last.response.output_text) == (f"response.{whole.status}", whole.output_text)
    assert [item.type for item in last.response.output] == [item.type for item in whole.output]
    return type(whole).model_validate(whole.to_dict())


def test_a_question_a_call_its_result_and_the_answer(thinker):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "Warm?"}]}]
    says = f"<think>\nHm\n</think>\n\nWait.{call('Oslo')}{call('Rome')}"
    first = both_ways(thinker, says, input=asked, tools=TOOLS, instructions="Be brief")
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hm", "Wait.", "completed")
    assert [(each.name, each.arguments) for each in calls] == [
        ("weather", f'{{"city": "{c}"}}') for c in ("Oslo", "Rome")
    ]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Snow"} for each in calls]
    last = both_ways(thinker, "No", input=[*asked, *first.output, *results], tools=TOOLS)
    assert (last.output_text, last.usage.output_tokens) == ("No", 3) and "system\nBe brief" in thinker.heard[0]
    assert f"assistant\n{says}<|im_end|>" in thinker.heard[-1] and thinker.heard[-1].count("Snow") == 2


def test_a_schema_a_forced_call_and_a_cut(qwen):
    format = {"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}}
    assert both_ways(qwen, "Prose", input="Hi", text=format).output_text == '{"city": "Oslo"}'
    (forced,) = both_ways(
        qwen, "Prose", input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "weather"}
    ).output
    assert forced.arguments == '{"city": "Oslo"}'
    cut = both_ways(qwen, "Prose", input="Hi", max_output_tokens=3, include=["message.output_text.logprobs"])
    assert (cut.output_text, cut.incomplete_details.reason) == ("Pro", "max_output_tokens")
    assert [each.token for each in cut.output[0].content[0].logprobs] == list("Pro")
    assert [item.type for item in both_ways(qwen, "", input="Hi").output] == ["message"]


def test_it_answers_as_a_chat_does_and_a_stream_tells_of_a_failure(server, model):
    assert server.respond(input="Hi", max_output_tokens=20).output_text == greedy(model, "user: Hi</s>assistant: ", 20)
    with StepGate(server, fails=lambda chunks: chunks[0].start == 30) as gate:
        gate.open()
        *_, last = server.respond(input="Hi", max_output_tokens=20, stream=True)
    assert last.type == "response.failed" and "no room" in last.response.error.message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "stores no responses"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": []}, "input", "one or more"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "only 'function'"),
        ({"background": True}, "background", "not supported"),
        ({"temperature": -1}, "temperature", "equal to 0"),
        ({"max_output_tokens": 500}, "input", "lower max_output_tokens"),
    ],
    ids=range(9),
)
def test_a_refusal_names_this_routes_field(server, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        server.respond(**{"input": "Hi"} | fields)
    assert caught.value.param == param
