"""`Decoder`: generation for a transformers model, with as little as possible left for the host to do."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor

from aoquant.engine import causal, media, processors, prompts, settings
from aoquant.engine.drafters.session import NEEDS_HOST, speculating
from aoquant.engine.driver import Driver, EngineLogits
from aoquant.engine.engine import Engine
from aoquant.engine.request import Media
from aoquant.engine.speculation import options as speculation
from aoquant.engine.speculation.speculator import Outcome
from aoquant.models.running import context_limit


class Decoder:
    """Generates with a causal language model, float or quantized. The model itself is left as it is.

    Args:
        model: A transformers model, on the device where it will run.
        max_length: The most tokens in a prompt and its answer together. The model's own limit applies if it is lower.
        compile: True always uses `torch.compile`, and False never. The default is to use it on a CUDA GPU, for the
            models that the fused step cannot run.
        kv_cache_dtype: `"fp8"` halves a 16-bit KV cache, at a small loss. A model whose path cannot is refused.
    """

    def __init__(
        self, model: Any, max_length: int = 4096, *, compile: bool | None = None, kv_cache_dtype: str = "auto"
    ) -> None:
        causal.check_model(model)
        max_length = settings.number("max_length", max_length, int, 2)
        if not isinstance(compile, bool | None):
            raise TypeError(f"compile must be True, False or None, not {compile!r:.60}")
        max_length = min(max_length, context_limit(model.config) or max_length)
        max_num_seqs = 256 if model.device.type == "cuda" else 64
        self._model = model  # the engine does not keep it alive
        limits: dict[str, Any] = {"max_num_seqs": max_num_seqs, "cached_tokens": max_length, "repeatable": True}
        self._engine = Engine(model, max_length, compile, fp8_kv=settings.is_fp8(kv_cache_dtype), **limits)
        self._lock, self._taken = threading.RLock(), False
        self._outcome: Outcome | None = None

    @property
    def max_length(self) -> int:
        return self._engine.limits.max_length

    @property
    def path(self) -> str:
        """How a token is made: `"fused"`, `"paged"`, `"compiled+captured"`, `"captured"`, `"compiled"` or `"plain"`."""
        return self._engine.runner.path

    @property
    def reason(self) -> str:
        """Why `path` is what it is."""
        return self._engine.reason

    @property
    def speculation(self) -> Outcome | None:
        """Of the last call, if it had a drafter: `tokens_per_step`, `drafted`, `accepted`, and why it was off."""
        return self._outcome

    def __repr__(self) -> str:
        name = type(self._model).__name__
        return f"Decoder({name}, max_length={self.max_length}): {self.path}, because {self.reason}"

    def generate(self, input_ids: Any, *, attention_mask: Any = None, streamer: Any = None, **options: Any) -> Any:
        """The prompts followed by their new tokens, `[batch, length]` on the model's device, as `model.generate` gives.

        Args:
            input_ids: A `[batch, length]` tensor, a list of ids, or a list of such lists of any lengths.
            attention_mask: 0 for padding, which may be on either side.
            streamer: One of transformers' streamers, or anything with `put(tokens)` and `end()`.
            **options: `seed`, and the arguments of `model.generate` for greedy search and sampling, which default to
                the model's generation config. Any of `temperature`, `top_k`, `top_p`, `min_p` and the like turns
                sampling on, unless the temperature is 0. With `return_dict_in_generate` the result has `sequences`,
                and `scores` or `logits` if they are asked for, but no KV cache. On the `fused` and `paged` paths, also
                what a processor gives for images, videos and sounds, such as `pixel_values`, and one drafter:
                `prompt_lookup_num_tokens`, `assistant_model` or `use_mtp`.

        Raises:
            ValueError: Before any work, for an option that is not supported or a prompt that is too long.
        """
        model, engine, vocabulary = self._model, self._engine, causal.vocabulary(self._model)
        names = media.input_names(model)
        inputs = {
            name: value for name in (*names, *settings.TYPE_IDS) if (value := options.pop(name, None)) is not None
        }
        options = settings.merge(vars(model.generation_config), options)
        pads, ends = settings.token_ids(options, "pad_token_id"), settings.token_ids(options, "eos_token_id")
        pad = (*pads, *ends, 0)[0]
        given, mask = prompts.read(input_ids, attention_mask, pad, bool(pads) and pad not in ends)
        for name in inputs.keys() & settings.TYPE_IDS:
            inputs[name] = prompts.type_ids(name, inputs[name], given)
            if name not in names and inputs[name].any():
                raise settings.UnsupportedError(
                    f"Decoder.generate takes {name}= only if all are 0. Use model.generate."
                )
        longest, copies = int(mask.sum(1).max()), options.get("num_return_sequences", 1)
        wanted = settings.resolve(options, longest, self.max_length, given.shape[1] - longest)
        given, mask = (each.repeat_interleave(copies, 0) for each in (given, mask))
        ids, starts = prompts.align(given, mask, vocabulary)
        rules = processors.host_rules(model, options, wanted, ids, starts) if settings.needs_host(options) else None
        drafts = speculation.read(options, model)

        driver = Driver(ids, starts, pad, streamer)
        with self._lock:
            if self._taken:
                raise RuntimeError("a Decoder cannot be called from within its own call. Use a second Decoder there.")
            if streamer is not None:
                streamer.put(given)
            try:
                self._taken = True
                with engine.running(), speculating(engine, drafts, NEEDS_HOST if rules else None) as self._outcome:
                    found = self._media(given[::copies], mask[::copies], inputs)
                    driver.media = [each for each in found for _ in range(copies)]
                    if rules:
                        driver.lockstep(EngineLogits(engine, driver, vocabulary), rules, model.device)
                    else:
                        driver.sample(engine, wanted, self._outcome)
            finally:
                self._taken = False
                if streamer is not None:
                    streamer.end()  # also after a failure, or a reader in another thread would wait forever
        sequences = driver.after(given).to(model.device)
        return driver.output(sequences) if options.get("return_dict_in_generate") else sequences

    def _media(self, ids: Tensor, mask: Tensor, inputs: dict[str, Any]) -> list[Media | None]:
        try:
            if self._engine.runner.paged:
                return media.read(self._model, ids.masked_fill(~mask, 0), mask, inputs)
            if all(media.is_idle(*item) for item in inputs.items()):
                return [None] * len(ids)
            reason = f"only the fused and paged paths can, and the path is {self.path} since {self.reason}"
        except settings.UnsupportedError as error:
            reason = str(error)
        raise settings.UnsupportedError(
            f"Decoder.generate cannot read this call's media: {reason}. Use model.generate."
        )
