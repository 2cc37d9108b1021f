"""`Decoder`: generation for a transformers model, with as little as possible left for the host to do."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import causal, prompts, settings
from aoquant.engine.engine import Engine, check_finite
from aoquant.models.running import context_limit

_RUN_AHEAD = 8  # tokens between two looks at the device: more would waste steps past the end, and stream in bursts


class Decoder:
    """Generates with a causal language model, float or quantized. The model itself is left as it is.

    Args:
        model: A transformers model, on the device where it will run.
        max_length: The most tokens in a prompt and its answer together. The model's own limit applies if it is lower.
        compile: True always uses `torch.compile`, and False never. The default is to use it on a CUDA GPU, for the
            models that the fused step cannot run.
    """

    def __init__(self, model: Any, max_length: int = 4096, *, compile: bool | None = None) -> None:
        causal.check_model(model)
        max_length = settings.number("max_length", max_length, int, 2)
        if not isinstance(compile, bool | None):
            raise TypeError(f"compile must be True, False or None, not {compile!r:.60}")
        self._engine = Engine(model, min(max_length, context_limit(model.config) or max_length), compile)
        self._lock = threading.Lock()

    @property
    def max_length(self) -> int:
        return self._engine.max_length

    @property
    def path(self) -> str:
        """How a token is made: `"fused"`, `"compiled+captured"`, `"captured"`, `"compiled"` or `"plain"`."""
        return self._engine.step.path

    @property
    def reason(self) -> str:
        """Why `path` is what it is."""
        return self._engine.reason

    def __repr__(self) -> str:
        name = type(self._engine.model).__name__
        return f"Decoder({name}, max_length={self.max_length}): {self.path}, because {self.reason}"

    def generate(self, input_ids: Any, *, attention_mask: Any = None, streamer: Any = None, **options: Any) -> Tensor:
        """The prompts followed by their new tokens, `[batch, length]` on the model's device, as `model.generate` gives.

        Args:
            input_ids: A `[batch, length]` tensor, a list of ids, or a list of such lists of any lengths.
            attention_mask: 0 for padding, which may be on either side.
            streamer: One of transformers' streamers, or anything with `put(tokens)` and `end()`.
            **options: `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`,
                `repetition_penalty`, `eos_token_id` and `pad_token_id`, which default to the model's generation config,
                and `seed`. Any of `temperature`, `top_k` and `top_p` turns sampling on, unless the temperature is 0.

        Raises:
            ValueError: Before any work, for an option that is not supported or a prompt that is too long.
        """
        model = self._engine.model
        options = settings.merge(vars(model.generation_config), options)
        pads, ends = settings.token_ids(options, "pad_token_id"), settings.token_ids(options, "eos_token_id")
        pad = (*pads, *ends, 0)[0]
        given, mask = prompts.read(input_ids, attention_mask, pad, bool(pads) and pad not in ends)
        wanted = settings.resolve(options, int(mask.sum(1).max()), self.max_length)
        batch = prompts.align(given, mask, causal.vocabulary(model), model.device)

        columns = [given]
        with self._lock, self._engine.running():
            if streamer is not None:
                streamer.put(given)
            try:
                for tokens in self._tokens(batch, wanted, pad):
                    columns.append(tokens[:, None])
                    if streamer is not None:
                        streamer.put(tokens)
            finally:
                if streamer is not None:
                    streamer.end()  # also after a failure, or a reader in another thread would wait forever
        return torch.cat(columns, 1).to(model.device)

    def _tokens(self, batch: prompts.Prompts, wanted: settings.Settings, pad: int) -> Iterator[Tensor]:
        """Each new column, on the CPU. The device runs every row to the last one's end, and is not told of ends."""
        ends, ended = torch.tensor(wanted.ends, dtype=torch.long), torch.zeros(len(batch.ids), dtype=torch.bool)
        for tokens in self._columns(batch, wanted):
            tokens = tokens.masked_fill(ended, pad)
            check_finite(tokens)
            yield tokens
            ended |= torch.isin(tokens, ends)
            if ended.all():
                return

    def _columns(self, batch: prompts.Prompts, wanted: settings.Settings) -> Iterator[Tensor]:
        engine, read = self._engine, batch.ids.shape[1]
        stop = read + wanted.max_new_tokens
        sampler = engine.start(batch, wanted)
        while True:
            yield from sampler.tokens[:, read : sampler.length].cpu().unbind(1)
            if (read := sampler.length) == stop:
                return
            for _ in range(min(_RUN_AHEAD if engine.step.runs_ahead else 1, stop - read)):
                engine.advance(sampler)


class RowDecoder(Decoder):
    """For rows that have nothing to do with each other: each has its own sampling, and the caller ends them."""

    def columns(self, rows: list[list[int]], wanted: settings.Settings) -> Generator[list[int], None, None]:
        """The next token of every row, or its `NOT_FINITE`, up to `max_new_tokens` times. Close it to stop sooner."""
        model = self._engine.model
        batch = prompts.align(*prompts.read(rows, None, 0, False), causal.vocabulary(model), model.device)
        with self._lock, self._engine.running():
            for tokens in self._columns(batch, wanted):
                yield tokens.tolist()
