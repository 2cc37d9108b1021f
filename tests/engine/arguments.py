"""The arguments that people pass to `generate`, and a check that two loops do the same with them."""

import string
from dataclasses import replace
from functools import cache

import tokenizers
import torch
import transformers
from transformers import GenerationConfig

from aoquant.engine.torch_runner import TorchRunner
from tests.engine.batches import padded


class Streamer:
    def __init__(self):
        self.pieces = []

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.pieces.append("end")


class AheadRunner(TorchRunner):
    """It is given a step before the host knows the tokens of the last, as a GPU's runner is."""

    runs_ahead = True

    def forward(self, batch, previous):
        chunks = [replace(chunk, source=None) for chunk in batch.chunks]
        for chunk, source in zip(chunks, (each.source for each in batch.chunks), strict=True):
            if source is not None:
                chunk.drafts = previous[source : source + chunk.count].tolist()
        return super().forward(replace(batch, chunks=chunks), None)


@cache
def letters():
    """A tokenizer with one character for each of a tiny model's tokens."""
    characters = [*string.ascii_letters, *map(chr, range(0x400, 0x400 + 160 - 52))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(characters)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="a", padding_side="left")


def favour_odd(ids, scores):
    scores[:, 1::2] += ids.shape[1]  # in place, and from the ids
    return scores


def _ends(free):
    return {"eos_token_id": [int(free[0, 1]), int(free[1, 4]), int(free[2, 2])]}


_DICT = {"return_dict_in_generate": True, "output_scores": True}
_HOT = {"do_sample": True, "temperature": 3.0}
# Each takes the tokens that greedy search gives with no options.
CASES = {
    "eos": _ends,
    "max_length": lambda free: {"max_new_tokens": None, "max_length": 17},
    "min_new_tokens": lambda free: {"min_new_tokens": 4, **_ends(free)},
    "min_length": lambda free: {"min_length": 17, **_ends(free)},
    "min_p of 1": lambda free: {"min_p": 1.0, **_HOT, "max_new_tokens": 5},
    "generation_config": lambda free: {"generation_config": GenerationConfig(**_ends(free))},
    "logits_processor": lambda free: {"logits_processor": transformers.LogitsProcessorList([favour_odd])},
    "stopping_criteria": lambda free: {"stopping_criteria": [lambda ids, _: ids[:, -1] == free[0, 2]], **_ends(free)},
    "criteria without eos": lambda free: {"stopping_criteria": [lambda ids, _: ids[:, -1] == free[:, 3]]},
    "stop_strings": lambda free: {"stop_strings": letters().batch_decode(free[:, 2:4]), "tokenizer": letters()},
    "prefix_allowed_tokens_fn": lambda free: {"prefix_allowed_tokens_fn": lambda row, ids: [row + 3, len(ids)]},
    "sequences": lambda free: {"return_dict_in_generate": True, **_ends(free)},
    "scores": lambda free: {**_DICT, "output_logits": True, "repetition_penalty": 1.5, **_ends(free)},
    "warpers": lambda free: {**_DICT, **_HOT, "top_k": 30, "top_p": 0.9, "min_p": 0.2, "num_return_sequences": 2},
    "other warpers": lambda free: {**_HOT, "typical_p": 0.8, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01, "top_h": 0.9},
    "ngrams": lambda free: {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.2},
    "words": lambda free: {"bad_words_ids": free[:1, 1:3].tolist(), "sequence_bias": [[[9], 3.0]]},
    "suppression": lambda free: {"suppress_tokens": free[0].tolist(), "begin_suppress_tokens": free[:, 0].tolist()},
    "forced": lambda free: {"forced_eos_token_id": 9, "remove_invalid_values": True, "max_time": 99.0},
    "decay": lambda free: {"exponential_decay_length_penalty": (1, 3.0), "eos_token_id": 9},
    "renormalize": lambda free: {**_DICT, "renormalize_logits": True},
    "guidance": lambda free: {"guidance_scale": 3.0, "negative_prompt_ids": free[:, :2]},
    "watermark": lambda free: {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
}


def assert_same_output(ours, theirs, case):
    """The results and the streams agree, and the case's arguments do change the result."""
    free = theirs(**padded(), max_new_tokens=8)
    results, streams = [], [Streamer(), Streamer()]
    for generate, streamer in zip((ours, theirs), streams, strict=True):
        options = {"max_new_tokens": 8, **CASES[case](free[:, 13:])}
        torch.manual_seed(3)
        results.append(generate(**padded(), **options, streamer=streamer))
    found, expected = results
    assert type(found) is type(expected) and streams[0].pieces == streams[1].pieces
    if isinstance(expected, torch.Tensor):
        assert found.tolist() == expected.tolist() != free.tolist()
        return found, expected
    assert found.sequences.tolist() == expected.sequences.tolist()
    for name in ("scores", "logits"):
        torch.testing.assert_close(found.get(name), expected.get(name), atol=1e-4, rtol=1e-4)
    return found, expected
