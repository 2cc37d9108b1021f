"""The processes that `benchmarks.serving` starts, on random weights: `aoquant serve`, and `generate_batch`.

python -m benchmarks.serving_models {serve,json,simulate,peer} SHAPE DEVICE [flags of aoquant serve]
"""

import json
import random
import string
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import aoquant
from aoquant.cli import main as command
from aoquant.models.shapes import SHAPES
from benchmarks.serving import ANSWER_TOKENS, TINY, random_prompt

PEER_PROMPTS = 64
# Seconds that an H100 takes for Llama-3-8B at int4wo-128.
STEP, PER_SEQUENCE, PER_PROMPT_TOKEN = 1.95e-3, 5.5e-5, 2.5e-5


def random_model(shape, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**(TINY if shape == "tiny" else SHAPES[shape]))
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def word_tokenizer(vocab_size):
    """A byte-level tokenizer, as Llama 3's is, in which every id is a word."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{n}": n for n in range(vocab_size)}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def json_tokenizer(vocab_size):
    """One that can spell JSON: every byte, an end token, and random words, of which some bring punctuation."""
    rng, tokens = random.Random(0), dict.fromkeys(["<a>", "<b>", "</s>", *sorted(ByteLevel.alphabet())])
    while len(tokens) < vocab_size:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 9)))
        marks = "".join(rng.choices('",:{}[]0123456789.', k=rng.randint(1, 3)))
        tokens[rng.choices(["Ġ" + word, word, marks], [6, 3, 1])[0]] = None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


class SimulatedRunner:
    """A runner that computes nothing, and whose steps end when an H100's would. It leaves only the host's work."""

    path, paged, runs_ahead = "simulated", True, True

    def __init__(self):
        self._end = 0

    def prepare(self, *_):
        return None

    warm_up = shrink = affordable_pages = prepare

    def forward(self, batch, previous):
        seconds = STEP + sum(PER_SEQUENCE + PER_PROMPT_TOKEN * (chunk.count - 1) for chunk in batch.chunks)
        self._end = max(self._end, time.perf_counter()) + seconds
        return self._end


class SimulatedTokens(NamedTuple):
    end: float
    tokens: list

    @classmethod
    def sample(cls, end, requests):
        return cls(end, [request.length % TINY["vocab_size"] for request in requests])

    def tolist(self):
        time.sleep(max(0, self.end - time.perf_counter()))
        return self.tokens


def serve(model, flags, role):
    """The real command, but that its weights come from memory."""

    def load(name, torchao_config=None, **_):
        return aoquant.apply_quant(model, torchao_config) if torchao_config else model

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model.config.save_pretrained(folder)
        (json_tokenizer if role == "json" else word_tokenizer)(model.config.vocab_size).save_pretrained(folder)
        if role == "json":
            model.generation_config.eos_token_id = None  # the shape's own is a word here
        stack.enter_context(mock.patch("aoquant.checkpoint.load.loader.load", load))
        if role == "simulate":
            stack.enter_context(mock.patch("aoquant.engine.paths.every", lambda *_: ([SimulatedRunner()], "asked for")))
            stack.enter_context(mock.patch("aoquant.engine.engine.Sampler", lambda: SimulatedTokens.sample))
        return command(["serve", "--model", folder, "--port", "0", *flags])


def peer(model):
    """`generate_batch` takes one length for all its answers, which is the mean of the load's."""
    rng, count = random.Random(0), sum(ANSWER_TOKENS) // 2
    prompts = [random_prompt(rng, model.config.vocab_size) for _ in range(PEER_PROMPTS)]
    config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0)
    # Its default cache takes nearly all the free memory, which on a CPU is not its own.
    small = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    start = time.perf_counter()
    results = model.generate_batch(prompts, config, small if model.device.type == "cpu" else None)
    seconds = time.perf_counter() - start
    lengths = [len(result.generated_tokens) for result in results.values()]
    if lengths != [count] * PEER_PROMPTS:
        sys.exit(f"generate_batch gave answers of {lengths} tokens, and not {PEER_PROMPTS} of {count}")
    figures = {"transformers": transformers.__version__, "requests": PEER_PROMPTS, "seconds": round(seconds, 1)}
    print(json.dumps(figures | {"tokens/s, its start included": round(sum(lengths) / seconds, 1)}))


def main():
    role, shape, device, *flags = sys.argv[1:]
    model = random_model(shape, device)
    print(f"device: {torch.cuda.get_device_name() if device == 'cuda' else device}", file=sys.stderr)
    return peer(model) if role == "peer" else serve(model, flags, role)


if __name__ == "__main__":
    sys.exit(main())
