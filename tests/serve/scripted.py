"""A served model that says what it is told to, with a chat template in Qwen's format."""

from contextlib import contextmanager
from weakref import WeakKeyDictionary

import tokenizers
import torch
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.engine.batches import lively
from tests.serve.servers import generating

QWEN = (
    "{% if tools %}<|im_start|>system\n<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>"
    "<|im_end|>\n{% endif %}{% for turn in messages %}"
    "{% if turn.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ turn.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if opened %}<think>\n{% endif %}{% endif %}"
)
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The sky", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASKED = [{"role": "user", "content": "Is it warm in Oslo?"}]


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def tokenizer_with(template=QWEN, special=("<|im_start|>",), markers=MARKERS, end="<|im_end|>"):
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(markers))
    ends = {"eos_token": end, "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)


@contextmanager
def scripted(tokenizer=None, **options):
    """Each sequence says the next of `server.says`, as far as a grammar lets it. No token spans a "¦" in that.

    `server.heard` lists the prompts.
    """
    tokenizer, scripts = tokenizer or tokenizer_with(), WeakKeyDictionary()
    model = lively("qwen3", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096)

    def forward(batch, previous):
        logits = torch.zeros(len(batch.sampled), len(tokenizer))
        for row, request in enumerate(batch.sampled):
            if request not in scripts:
                server.heard.append(tokenizer.decode(request.tokens))
                scripts[request] = [id for part in server.says.pop(0).split("¦") for id in tokenizer.encode(part)]
            rest = [*scripts[request][len(request.new_tokens) :], tokenizer.eos_token_id]
            logits[row, rest[0]] = 30
        return logits

    with generating(model, tokenizer, max_length=4096, **options) as server:
        server.says, server.heard, server.worker.engine.runner.forward = [], [], forward
        yield server


def summary(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or []]
    return message.content or "", getattr(message, "reasoning_content", None) or "", calls, choice.finish_reason


def both_ways(server, says, **options):
    """The summary of a reply, which is the same whole and streamed."""
    server.says[:], options = [says] * 2, {"messages": ASKED} | options
    whole, state = server.chat(**options), ChatCompletionStreamState()
    type(whole).model_validate(whole.to_dict())  # the client itself checks nothing
    for chunk in server.chat(**options, stream=True):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole.choices[0])
    return summary(whole.choices[0])
