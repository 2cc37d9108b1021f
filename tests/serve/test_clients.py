"""Real clients, a real model and real chat templates.

`AOQUANT_TEST_CLIENTS` names a Python that has `openai-agents`, `lm-eval[api]` and, for its templates, `trl`.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from aoquant.hub import repo
from aoquant.serve.chat_format import ChatFormat
from tests.serve.schemas import sampled_replies
from tests.serve.scripted import ASKED, WEATHER, both_ways, call, scripted, tokenizer_with
from tests.serve.servers import NAME, generating

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(__file__).parent / "clients"
# They talk to the test's server, and to nothing else.
QUIET = dict.fromkeys(["OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1")
QUIET |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE"], "1")
QUIET |= {"OPENAI_API_KEY": "none", "no_proxy": "127.0.0.1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="module")
def python():
    if not (path := os.environ.get("AOQUANT_TEST_CLIENTS")):
        pytest.skip("AOQUANT_TEST_CLIENTS names no Python with the clients")

    def run(*arguments):
        done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, env=os.environ | QUIET)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.splitlines()[-1]

    return run


@pytest.fixture(scope="module")
def template(python):
    package = python("-c", "import importlib.util; print(importlib.util.find_spec('trl').origin)")
    return lambda name: (Path(package).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@pytest.fixture(scope="module")
def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with generating(
        model, transformers.AutoTokenizer.from_pretrained(SMOLLM2), max_length=1024, max_batch_size=16
    ) as server:
        yield server


@pytest.mark.real
def test_a_forced_loop_on_smollm2(smollm2):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    message = smollm2.chat(messages=messages, tools=[WEATHER], tool_choice="required").choices[0].message
    (asked,) = message.tool_calls
    assert json.loads(asked.function.arguments) == {"city": "Oslo"}
    messages += [message, {"role": "tool", "tool_call_id": asked.id, "content": "It is snowing in Oslo."}]
    (answer,) = smollm2.chat(messages=messages, tools=[WEATHER], tool_choice="none", max_tokens=64).choices
    assert "snow" in answer.message.content


@pytest.mark.real
def test_an_agents_forced_loop_on_smollm2(python, smollm2):
    runs = json.loads(python(PROGRAMS / "agent.py", smollm2.port, NAME, "required"))
    assert [(asked, "snow" in answer) for asked, answer in runs] == [(["Oslo"], True)] * 4


def test_an_agents_own_choice_on_a_scripted_model_with_qwens_template(python, template):
    with scripted(tokenizer_with(template("qwen3")), split_reasoning=True) as server:
        server.says[:] = [f"<think>\nI need a tool.\n</think>\n\n{call('Oslo')}", "It snows."] * 4
        assert json.loads(python(PROGRAMS / "agent.py", server.port, NAME, "auto")) == [[["Oslo"], "It snows."]] * 4
    for prompt in server.heard[1::2]:
        assert f"{call('Oslo')}<|im_end|>\n<|im_start|>user\n<tool_response>\nIt is snowing in Oslo." in prompt


@pytest.mark.real
def test_100_sampled_replies_of_smollm2_are_valid_or_marked_as_cut(smollm2):
    valid = sampled_replies(smollm2, messages=[{"role": "user", "content": "Make up some JSON."}], max_tokens=48)
    print(f"valid under each schema: {valid}")
    assert sum(valid) > 70


@pytest.mark.real
def test_the_harness_scores_the_server_as_it_scores_the_model(python, smollm2):
    served, own = json.loads(python(PROGRAMS / "harness.py", smollm2.port, NAME, repo.locate(SMOLLM2)))
    pairs = zip(served.pop("logprobs"), own.pop("logprobs"), strict=True)
    print(f"{served['metrics']}, with log-probabilities within {(worst := max(abs(a - b) for a, b in pairs)):.1g}")
    assert served == own and worst < 1e-3 and {*served["greedy"]} == {True, False}


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "qwen3_5_think",
        "gemma4",
        "glm4_7",
        "gptoss",
        "llama3_1",
        "mistral_medium_3_5",
    ],
)
def test_a_call_that_a_real_template_writes_is_read_and_taken_back(template, name):
    tokenizer = tokenizer_with(template(name), markers=[], end="</s>")
    calls = [{"id": "a" * 9, "type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}]
    turns = [*ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]
    asked, called = (tokenizer.apply_chat_template(own, tools=[WEATHER], tokenize=False) for own in (ASKED, turns))
    assert ChatFormat(tokenizer).shows_calls
    with scripted(tokenizer) as server:
        says = called.removeprefix(asked)
        assert both_ways(server, says, tools=[WEATHER])[2:] == ([("weather", '{"city": "Rome"}')], "tool_calls")
        server.says[:] = [says, "No"]
        message = server.chat(messages=ASKED, tools=[WEATHER]).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
        server.chat(messages=[*ASKED, {"role": "assistant", "tool_calls": message.tool_calls}, result], tools=[WEATHER])
    assert re.search("warm in Oslo.*weather.*Rome.*Snow", server.heard[-1], re.DOTALL)
