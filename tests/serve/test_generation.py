import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch

from aoquant import apply_quant
from aoquant.engine.pages import PAGE_SIZE
from tests.engine.batches import lively
from tests.engine.conftest import recordings  # noqa: F401
from tests.serve.servers import (
    END,
    StepGate,
    byte_tokenizer,
    encode,
    generating,
    greedy,
    greedy_tokens,
    queued,
    unpaged,
    until,
)

HI = [{"role": "user", "content": "Hi"}]


def test_a_chat_whole_and_streamed(server, model):
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "thére"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    prompt = "system: Be brief</s>user: Hi\nthére</s>assistant: "
    reply = server.chat(messages=messages, max_completion_tokens=30, max_tokens=5)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (greedy(model, prompt, 30), "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (n := len(encode(prompt)), 30, n + 30)
    type(reply).model_validate(reply.to_dict())  # the client itself checks nothing

    first, *chunks, last = server.chat(
        messages=messages, max_tokens=30, stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant" and last.choices == []
    assert last.usage.to_dict() == usage.to_dict() | {
        "prompt_tokens_details": {"cached_tokens": (n - 1) // PAGE_SIZE * PAGE_SIZE}
    }
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert len(chunks) > 5 and len({type(c).model_validate(c.to_dict()).id for c in (first, *chunks, last)}) == 1
    with server.openai.chat.completions.stream(model=reply.model, messages=messages, max_tokens=30) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].message.content == choice.message.content
    assert server.chat(messages=[*HI, choice.message.model_dump(), *HI], max_tokens=1).usage.completion_tokens == 1


def test_every_form_of_prompt(server, model):
    expected = [greedy(model, text, 16) for text in ("<s>One", "<s>And two")]
    for prompt in (["One", "And two"], [encode("<s>One"), encode("<s>And two")]):
        reply = server.complete(prompt=prompt, n=2, temperature=0)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(n, expected[n // 2]) for n in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12, 64)
    assert server.text(encode("<s>One"), 16) == expected[0]
    streamed = ["", ""]
    for chunk in server.complete(prompt=["One", "And two"], stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_stop_string_ends_the_answer_and_is_left_out(server, model):
    whole = greedy(model, "<s>Hi", 40)
    stop = next(whole[at : at + 2] for at in range(3, len(whole)) if whole[at : at + 2].isascii())
    reply = server.complete(prompt="Hi", max_tokens=40, stop=["never", stop])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")
    assert reply.usage.completion_tokens < 40
    chunks = server.complete(prompt="Hi", max_tokens=40, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_an_end_token_ends_the_answer(model):
    model, third = copy.deepcopy(model), greedy_tokens(model, "<s>Hi", 3)[2]
    model.lm_head.weight.data[END] = 1.01 * model.lm_head.weight.data[third]
    with generating(model) as server:
        ignoring = {"extra_body": {"ignore_eos": True}}
        replies = [server.complete(prompt="Hi", **more) for more in ({}, ignoring, ignoring | {"stop": "</s>"})]
    found = [(reply.choices[0].finish_reason, reply.usage.completion_tokens) for reply in replies]
    assert found == [("stop", 3), ("length", 16), ("stop", 3)]


def test_seeds_repeat_and_choices_differ(server):
    def answers(**options):
        return [choice.message.content for choice in server.chat(messages=HI, max_tokens=8, **options).choices]

    three = answers(n=3, seed=-7)
    assert len(set(three)) == 3 and three == answers(n=3, seed=-7) and three[:1] == answers(temperature=1, seed=-7)
    assert not set(three) & set(answers(n=3, seed=8)) and answers(temperature=2) != answers(temperature=2)
    assert answers(top_p=0) == answers(temperature=2, extra_body={"top_k": 1}) == answers(temperature=0) == answers()


def test_the_generation_config_gives_the_defaults(model):
    model = copy.deepcopy(model)
    model.generation_config.update(repetition_penalty=3.0, max_new_tokens=25)
    expected = model.generate(torch.tensor([encode("user: Hi</s>assistant: ")]))[0, -25:]
    model.generation_config.update(no_repeat_ngram_size=2)
    with pytest.warns(UserWarning, match="sets no_repeat_ngram_size"):
        starting = generating(model)
    with starting as server:
        found = server.chat(messages=HI).choices[0].message.content
    assert found == byte_tokenizer().decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "a" * 127}, "128 tokens and 1 new"),
        ({"prompt": "a" * 90_000}, "far more than"),
        ({"prompt": "Hi", "max_tokens": 126}, "lower max_tokens"),
        ({"prompt": [[5], [5, 259]]}, "token 259 is not among"),
        ({"prompt": [-(10**30)]}, "is not among"),
        ({"prompt": ["a", "b"], "n": 65}, "over 128 choices"),
    ],
    ids=range(6),
)
def test_what_the_model_cannot_take_is_refused_before_it_runs(server, model, options, words):
    with StepGate(server) as gate, pytest.raises(openai.BadRequestError, match=words):
        server.complete(**options, stream=True)
    assert not gate.steps


def test_a_templates_variables_refusals_and_absence(model):
    template = "{{ raise_exception('No system') if messages[0].role == 'system' }}{{ 'Think' if think }}"
    with generating(model, byte_tokenizer(template)) as server:
        reply = server.chat(messages=HI, max_tokens=4, extra_body={"chat_template_kwargs": {"think": True}})
        assert reply.choices[0].message.content == greedy(model, "Think", 4)
        for options, words in [
            ({"messages": HI}, "prompt is empty"),
            ({"messages": [{"role": "system", "content": ""}]}, "No system"),
            ({"messages": HI, "extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "cannot set"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                server.chat(**options)
    with generating(model, byte_tokenizer(None)) as server, pytest.raises(openai.BadRequestError, match="no chat"):
        server.chat(messages=HI)


def test_a_long_prompt_does_not_shorten_its_neighbours_answer(server, model):
    long, short = "a" * 120, partial(server.text, "Hi", 40)
    with ThreadPoolExecutor() as pool, StepGate(server) as gate:
        futures = queued(
            server, gate, pool, [partial(server.text, "Go", 1), partial(server.complete, prompt=long), short]
        )
        _, full, other = (future.result() for future in futures)
    assert [(0, 121), (0, 3)] in gate.steps and other == greedy(model, "<s>Hi", 40)
    assert (full.usage.total_tokens, full.choices[0].text) == (128, greedy(model, "<s>" + long, 7))


def test_a_newcomer_joins_a_long_answer_which_is_neither_read_again_nor_changed(server, model):
    long = partial(server.text, "Hi", 60, temperature=1.5, seed=1, extra_body={"ignore_eos": True})
    with ThreadPoolExecutor() as pool, StepGate(server, pause=0.005) as gate:
        gate.open()
        first = pool.submit(long)
        until(lambda: len(gate.steps) > 3)
        second = server.text("Yo", 8)
        first.result()
    sizes = gate.sizes
    assert sizes.count(2) == 8 and sizes[-1] == 1
    assert sum(count for step in gate.steps for _, count in step) == (3 + 59) + (3 + 7)
    assert (first.result(), second) == (long(), greedy(model, "<s>Yo", 8))


def ask(server, number):
    """One of many different requests, of which every fourth is bad."""
    prompt, count = f"Client {number} " + "?" * number, 3 + number % 13
    if number % 4 == 3:
        bad = [{"prompt": [999]}, {"prompt": "a" * 200}, {"prompt": "a", "best_of": 2}, {"prompt": "a" * 200_000}]
        return server.raw("/v1/completions", bad[number // 4 % 4])[0]
    if number % 4 == 2:
        return server.text(prompt, count, temperature=number / 10, top_p=0.9, seed=number)
    if number % 4 == 1:
        return "".join(chunk.choices[0].text for chunk in server.complete(prompt=prompt, max_tokens=count, stream=True))
    return server.text(prompt, count)


@pytest.mark.parametrize("path", ["paged", "plain"])
def test_32_clients_share_batches_and_each_gets_what_it_gets_alone(path):
    model = apply_quant(lively("llama", vocab_size=259), "int4wo-32", kernel="reference")
    with generating(model if path == "paged" else unpaged(model)) as server, ThreadPoolExecutor(32) as pool:
        assert server.worker.engine.runner.path == path
        with StepGate(server) as gate:
            futures = [pool.submit(ask, server, number) for number in range(32)]
            until(lambda: server.load("running") + server.load("waiting") == 24)
            gate.open()
            together = [future.result() for future in futures]
        assert together == [ask(server, number) for number in range(32)]
        until(lambda: server.worker.load() == {"requests": 0, "running": 0, "waiting": 0})
    assert together[3::4] == [400, 400, 400, 413] * 2
    assert together[:32:4] == [greedy(model, f"<s>Client {n} " + "?" * n, 3 + n % 13) for n in range(0, 32, 4)]
    sizes = gate.sizes
    assert max(sizes) == 8 and sum(sizes) / len(sizes) > 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_captured_steps_serve_every_batch_size(model, device, request):
    if device == "cpu":
        request.getfixturevalue("recordings")
    model, prompts = copy.deepcopy(model).to(device), [f"Row {'x' * n}" for n in range(6)]
    expected = [greedy(model, f"<s>{prompt}", 4) for prompt in prompts]
    with generating(model, max_batch_size=6) as server:
        for count in (3, 1, 5, 4, 6):
            reply = server.complete(prompt=prompts[:count], max_tokens=4)
            assert [choice.text for choice in reply.choices] == expected[:count]
        sampled = partial(server.text, count=4, temperature=1.5, seed=1)
        assert sampled(prompts[:3]) == sampled(prompts[0]) != expected[0]
        assert server.worker.engine.runner.path == "captured"


def test_a_chats_next_turn_reads_only_what_is_new(model):
    messages = [{"role": "user", "content": "a" * 2 * PAGE_SIZE}]
    with generating(model, max_length=8 * PAGE_SIZE + 128) as server:
        first = server.chat(messages=messages, max_tokens=4, n=2, temperature=0)
        messages += [{"role": "assistant", "content": "Yes"}, *HI]
        with StepGate(server) as gate:
            gate.open()
            second = server.chat(messages=messages, max_tokens=4, n=2, temperature=0)
    prompt = f"user: {'a' * 2 * PAGE_SIZE}</s>assistant: Yes</s>user: Hi</s>assistant: "
    cached = first.usage.prompt_tokens // PAGE_SIZE * PAGE_SIZE
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, cached]
    assert gate.steps[0][0] == (cached, len(encode(prompt)) - cached)
    assert [choice.message.content for choice in second.choices] == [greedy(model, prompt, 4)] * 2


def test_a_model_whose_rows_would_affect_each_other_takes_one_at_a_time():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    model = lively("llama", vocab_size=259, max_position_embeddings=16, rope_parameters=rope)
    with pytest.warns(UserWarning, match="one sequence at a time"):
        starting = generating(model)
    with starting as server:
        assert server.complete(prompt=["a" * 90, "Hi"], max_tokens=8).choices[1].text == greedy(model, "<s>Hi", 8)


@pytest.mark.parametrize("drafter", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_leave_the_text_as_it_is_and_the_usage_counts_them(model, server, drafter):
    drafting = {drafter: model if drafter == "assistant_model" else 4, "num_assistant_tokens_schedule": "constant"}
    options = {"prompt": ["abcabc" * 5, "Hi"], "max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}
    expected = server.complete(**options)
    stop = next(letter for letter in expected.choices[0].text[9:] if letter.isalnum())
    with generating(model, drafting=drafting) as drafted:
        found = drafted.complete(**options)
        assert drafted.complete(**options, stop=stop).choices == server.complete(**options, stop=stop).choices
    assert found.choices == expected.choices and found.usage.completion_tokens == 120
    details = found.usage.completion_tokens_details
    assert expected.usage.completion_tokens_details is None
    assert details.rejected_prediction_tokens or details.accepted_prediction_tokens > 100


def test_coalesced_tokens_do_not_wait_for_the_next_step(model):
    """The fifth step is stuck until the client has the tokens of the first four."""
    bias, seen, text = {str(encode("a")[0]): 100}, threading.Event(), ""
    with generating(model) as server, StepGate(server, lambda _: len(gate.steps) == 5 and not seen.wait(60)) as gate:
        gate.open()
        for chunk in server.complete(prompt="Hi", n=8, max_tokens=9, logit_bias=bias, stream=True):
            if (text := text + chunk.choices[0].text) == "a" * 8 * 4:
                seen.set()
    assert text == "a" * 8 * 9 and gate.sizes == [8] * 9
