"""Log-probabilities and the fields that shape sampling, against the model's own forward pass."""

import copy
from collections import Counter
from contextlib import nullcontext

import openai
import pytest
import torch

from aoquant.serve import intake
from tests.serve.servers import END, StepGate, byte_tokenizer, encode, generating, greedy_tokens, unpaged

HI = [{"role": "user", "content": "Hi"}]


@torch.no_grad()
def logprobs_of(model, ids):
    return model(torch.tensor([ids])).logits[0].double().log_softmax(1)


def test_a_chats_logprobs_whole_and_streamed(server, model):
    prompt, options = "user: Hi</s>assistant: ", {"messages": HI, "max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    new, reply = greedy_tokens(model, prompt, 12), server.chat(**options)
    wanted = logprobs_of(model, encode(prompt) + new)[-13:-1].topk(3).values
    entries = type(reply).model_validate(reply.to_dict()).choices[0].logprobs.content
    assert [each.logprob for each in entries] == pytest.approx(wanted[:, 0].tolist(), abs=1e-4)
    assert [top.logprob for each in entries for top in each.top_logprobs] == pytest.approx(
        wanted.flatten().tolist(), abs=1e-4
    )
    assert (
        bytes(byte for each in entries for byte in each.bytes).decode(errors="replace")
        == reply.choices[0].message.content
    )
    chunks = [chunk.choices[0].logprobs for chunk in server.chat(**options, stream=True)]
    streamed = [each for own in chunks if own for each in own.content]
    assert [(each.token, pytest.approx(each.logprob, abs=1e-4)) for each in streamed] == [
        (e.token, e.logprob) for e in entries
    ]


@pytest.mark.parametrize("path", ["paged", "plain"])
def test_an_echo_scores_its_prompt_even_if_that_is_cached(server, model, path):
    text = "Ça va, and a page or two of text"
    ids = encode(f"<s>{text}")
    new = greedy_tokens(model, f"<s>{text}", 2)
    wanted = logprobs_of(model, ids + new)[:-1]
    own = wanted.gather(1, torch.tensor(ids + new)[1:, None])[:, 0].tolist()
    with nullcontext(server) if path == "paged" else generating(unpaged(model)) as server:
        continued = server.text(text, 2)
        (choice,) = server.complete(prompt=text, max_tokens=2, echo=True, logprobs=1).choices
        alone = server.complete(prompt=[ids, ids[:1]], max_tokens=0, echo=True, logprobs=0)
        assert server.text(text, 2, echo=True) == choice.text == text + continued
    found = choice.logprobs
    assert found.token_logprobs == pytest.approx([None, *own], abs=1e-4) and found.top_logprobs[0] is None
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(wanted.amax(1).tolist(), abs=1e-4)
    assert found.tokens[:4] == ["<s>", "\\xc3", "\\x87", "a"] and found.text_offset[:-1] == [
        0,
        0,
        *range(len(text) + 1),
    ]
    assert [each.text for each in alone.choices] == [f"<s>{text}", "<s>"] and alone.usage.completion_tokens == 0
    assert alone.choices[0].logprobs.token_logprobs == pytest.approx([None, *own[:-2]], abs=1e-4)


def test_biases_and_penalties_survive_a_batch_that_fails(server, model):
    biases, new = {token: 20 for token in encode("abc")}, []
    while len(new) < 14:
        scores = logprobs_of(model, encode("<s>Hi") + new)[-1]
        scores[list(biases)] += 20
        for token, times in Counter(new).items():
            scores[token] -= 1.5 * times + 2
        new.append(int(scores.argmax()))
    options = {"logit_bias": biases, "frequency_penalty": 1.5, "presence_penalty": 2, "logprobs": 0, "max_tokens": 14}
    with StepGate(server, fails=lambda chunks: len(chunks) == 2 and chunks[0].start == 9) as gate:
        gate.open()
        choices = server.complete(prompt=["Hi", "Hi"], **options).choices
    assert [(each.text, len(each.logprobs.tokens)) for each in choices] == [(byte_tokenizer().decode(new), 14)] * 2
    assert 1 in gate.sizes and len(set(new)) > 1


def test_min_p_min_tokens_and_stop_token_ids(server, model):
    def ending(**extra):
        reply = server.complete(prompt="Hi", max_tokens=9, logprobs=0, extra_body=extra)
        assert len(reply.choices[0].logprobs.tokens) == reply.usage.completion_tokens
        return reply.choices[0].finish_reason, reply.usage.completion_tokens

    (letter,), third = encode("a"), greedy_tokens(model, "<s>Hi", 3)[2]
    assert ending(stop_token_ids=[third]) == ("stop", 3)
    assert ending(logit_bias={END: 100}, min_tokens=4) == ("stop", 5)
    assert ending(logit_bias={letter: 100}, stop="aa", min_tokens=4) == ("stop", 5)
    hot = {"temperature": 5, "seed": 0}
    assert server.text("Hi", 9, **hot, extra_body={"min_p": 1}) == server.text("Hi", 9) != server.text("Hi", 9, **hot)


def test_the_generation_configs_least_length_holds_but_not_for_json(model):
    model = copy.deepcopy(model)
    model.generation_config.min_new_tokens = 6
    with generating(model) as server:
        assert server.complete(prompt="Hi", logit_bias={END: 100}).usage.completion_tokens == 7
        format = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
        assert server.chat(messages=HI, response_format=format).choices[0].message.content == "1"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logit_bias": {"259": 1}}, "token 259 is not among"),
        ({"stop_token_ids": [-1]}, "is not among"),
        ({"min_tokens": 17}, "Raise max_tokens"),
        ({"logprobs": 20, "n": 3}, "could hold 1008 log-probabilities"),
    ],
    ids=range(4),
)
def test_what_the_model_cannot_do_is_refused(server, monkeypatch, fields, words):
    monkeypatch.setattr(intake, "MAX_LOGPROBS", 1000)
    with pytest.raises(openai.BadRequestError, match=words):
        server.complete(prompt="Hi", extra_body=fields)
