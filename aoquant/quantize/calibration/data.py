"""The calibration data: `calibration=` in any of its forms, as unpadded sequences of token ids."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from aoquant.models import running
from aoquant.quantize.calibration import generated_text, journal
from aoquant.quantize.calibration.blocks import work_device
from aoquant.utils import texts, windows

T = TypeVar("T")
Item = str | list[Mapping[str, object]] | Tensor  # a text, a conversation or a sequence of token ids
WINDOW = 512
MAX_TOKENS = 128 * WINDOW  # of text; token ids are all used
_MIN_TOKENS = 1000
_FORMS = "a list of strings, of conversations or of rows of token ids, or the path of a text or JSON Lines file"
_TOKEN_IDS = "Pass token ids: calibration=tokenizer(texts)['input_ids']."


def read(calibration: Any) -> list[Item] | None:
    """The items of `calibration=`. This needs no model, so that a bad file is refused before one is loaded."""
    if calibration is None:
        return None
    if isinstance(calibration, str | os.PathLike):
        if calibration != "-" and not os.path.exists(os.path.expanduser(calibration)):
            raise FileNotFoundError(
                f"there is no calibration file {os.fspath(calibration)!r:.200}. For text, pass a list of strings."
            )
        found = texts.read_samples(calibration if calibration == "-" else Path(calibration))
    elif isinstance(calibration, Mapping) and "input_ids" in calibration:
        found = [calibration]
    elif isinstance(calibration, Mapping | set | bytes) or hasattr(calibration, "columns"):
        raise TypeError(f"calibration= takes {_FORMS}, not a {type(calibration).__name__}.")
    elif isinstance(calibration, Iterable):
        found = list(calibration if isinstance(calibration, Sized) else islice(calibration, MAX_TOKENS))
    else:
        raise TypeError(f"calibration= takes {_FORMS}, not {calibration!r:.60}.")
    if found and (_is_message(found[0]) or isinstance(found[0], Integral) or getattr(found[0], "ndim", None) == 0):
        found = [found]  # one conversation, or one row
    items = [item for number, record in enumerate(found, 1) for item in _items(record, f"calibration item {number}")]
    if not (items := [item for item in items if len(item.strip() if isinstance(item, str) else item)]):
        raise ValueError("calibration= holds no text. Leave it out to have the model write its own.")
    return items


def _is_message(record: object) -> bool:
    return isinstance(record, Mapping) and "role" in record


def _items(record: Any, where: str) -> list[Item]:
    """A record's strings, conversations, and token id tensors."""
    mask = None
    if isinstance(record, Mapping):
        keys = {str(key).strip().lower(): key for key in record}
        if (key := next((keys[name] for name in ("input_ids", "messages", "text") if name in keys), None)) is None:
            raise ValueError(f"{where} has no field 'text', 'messages' or 'input_ids' among {list(record)!r:.200}.")
        record, mask = record[key], record.get("attention_mask")
    if isinstance(record, str):
        if not record.isascii() and any("\ud800" <= letter <= "\udfff" for letter in record):
            raise ValueError(f"{where} holds half of a character. It was cut inside one, or read in a wrong encoding.")
        return [record]
    if isinstance(record, list | tuple) and record and all(map(_is_message, record)):
        return [list(record)]
    if _is_nested(record):
        masks = [None] * len(record) if mask is None else mask
        pairs = ({"input_ids": row, "attention_mask": kept} for row, kept in zip(record, masks, strict=True))
        return [item for pair in pairs for item in _items(pair, where)]
    try:
        ids = torch.as_tensor(record, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        ids = None
    if ids is None or ids.ndim != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
        raise TypeError(f"{where} is {record!r:.60}, which is not a string, a conversation or a row of token ids.")
    if mask is not None and (mask := torch.as_tensor(mask, device="cpu")).shape != ids.shape:
        raise ValueError(f"{where} has {len(ids)} token ids, and an attention mask of shape {list(mask.shape)}.")
    return [ids.long() if mask is None else ids[mask != 0].long()]


def _is_nested(record: object) -> bool:
    if isinstance(record, list | tuple) and record:
        return isinstance(record[0], list | tuple) or getattr(record[0], "ndim", 0) > 0
    return getattr(record, "ndim", 0) > 1


class Samples:
    """A model's calibration tokens, which are tokenized or generated on first use."""

    def __init__(self, model: Any, calibration: object) -> None:
        self.model, self.items = model, read(calibration)
        self._notes: list[str] = []
        self._window = min(WINDOW, running.context_limit(model) or WINDOW)

    def rows(self) -> list[Tensor]:
        if self.items is None:
            self._notes = ["the model wrote its own calibration text"]
            return self._generate(*self._written_shape())
        if (tokens := sum(map(len, self._given))) < _MIN_TOKENS:
            warnings.warn(
                f"{tokens} calibration tokens are too few to gain much. Give 8,000 or more, or none at all.",
                stacklevel=2,
            )
        return self._given

    def count(self) -> int:
        """The number of tokens in `rows`, without generating any."""
        if self.items is not None:
            return sum(map(len, self._given))
        self._check_model()
        count, length = self._written_shape()
        return count * min(length, self._window)

    def _written_shape(self) -> tuple[int, int]:
        return (32, 256) if work_device(self.model).type == "cpu" else (128, WINDOW)

    def few(self, count: int, length: int) -> list[Tensor]:
        """At most `count` sequences of at most `length` tokens."""
        if self.items is None:
            return self._generate(count, length)
        return [row[:length] for row in _subsample(self._given, count)]

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def _check_model(self) -> bool:
        """Whether it is a language model, and not an embedding model."""
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            raise ValueError("a model with an encoder and a decoder cannot be calibrated. Leave out method=.")
        if running.token_table(self.model) is None:
            raise ValueError("calibration is on text, and this model has no token embedding. Leave out method=.")
        if offloaded := [name for name, parameter in self.model.named_parameters() if parameter.is_meta]:
            raise ValueError(f"calibration runs the model, and {offloaded[0]} is not in memory. Load it on the CPU.")
        return running.predicts_tokens(self.model)

    def _generate(self, count: int, length: int) -> list[Tensor]:
        if not self._check_model():
            raise ValueError(f"a {type(self.model).__name__} cannot write its own calibration text. Pass calibration=.")
        try:
            prefix = self._prefix
        except ValueError:
            start = getattr(getattr(self.model, "config", None), "bos_token_id", None)
            prefix = [start] if isinstance(start, int) else []
        inputs = count, min(length, self._window), prefix
        return journal.remember("text", self.model, [inputs], lambda: generated_text.write(self.model, *inputs))

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return running.own_tokenizer(self.model)
        except (ValueError, OSError) as error:
            raise ValueError(f"the model's tokenizer was not found in its files. {_TOKEN_IDS}") from error

    @property
    def _prefix(self) -> list[int]:
        """The BOS token, if the tokenizer starts each text with one."""
        start = self._tokenizer("a")["input_ids"][:1]
        return start if start == [self._tokenizer.bos_token_id] else []

    @cached_property
    def _given(self) -> list[Tensor]:
        is_causal_lm, items = self._check_model(), self.items or []
        rows: list[Any] = []
        if strings := [item for item in items if isinstance(item, str)]:
            rows += self._concatenated_windows(strings) if is_causal_lm else self._separate_texts(strings)
        for chat in _subsample([item for item in items if isinstance(item, list)], MAX_TOKENS // 8):
            rows += torch.tensor(self._conversation(chat)).split(self._window)
        if (tokens := sum(map(len, rows))) > MAX_TOKENS:
            rows = _subsample(rows, len(rows) * MAX_TOKENS // tokens)
            self._notes = [f"calibration took {sum(map(len, rows)):,} tokens from all over the text, and left the rest"]
        longest = min(running.context_limit(self.model) or 2048, 2048)
        rows += [part for item in items if isinstance(item, Tensor) for part in self._unpadded(item).split(longest)]
        if not (rows := [torch.as_tensor(row, device="cpu") for row in rows if len(row)]):
            raise ValueError("calibration= holds nothing but padding, or a single token.")
        running.check_ids(self.model, torch.cat(rows))
        return rows

    def _concatenated_windows(self, strings: list[str]) -> list[list[int]]:
        # Far more text than can be used is thinned out first, since tokenizing it would take longer than calibrating.
        pieces = [text[start : start + 8192] for text in strings for start in range(0, len(text), 8192)]
        if (num_chars := sum(map(len, strings))) > 16 * MAX_TOKENS:
            strings = _subsample(pieces, len(pieces) * 16 * MAX_TOKENS // num_chars)
        prefix = self._prefix
        rows = windows.windows(strings, lambda: self._tokenizer, self._window - len(prefix))
        return [row if row[: len(prefix)] == prefix else prefix + row for row in rows]

    def _separate_texts(self, strings: list[str]) -> list[list[int]]:
        lines = [
            line for text in strings for line in (text.split("\n") if len(strings) == 1 else [text]) if line.strip()
        ]
        length = min(self._window, self._tokenizer.model_max_length)
        return self._tokenizer(_subsample(lines, MAX_TOKENS // 4), truncation=True, max_length=length)["input_ids"]

    def _conversation(self, chat: list[Mapping[str, object]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ValueError("the calibration data holds conversations, and the model has no chat template. Give text.")
        try:
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses the conversation {chat!r:.100}: {error}") from error
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _unpadded(self, ids: Tensor) -> Tensor:
        """The ids without padding at either end, but for one BOS token that doubles as padding."""
        config = getattr(self.model, "config", None)
        pad = getattr(config, "pad_token_id", None)
        pad = getattr(config, "eos_token_id", None) if pad is None else pad  # the usual stand-in
        if not isinstance(pad, int):
            return ids
        if not len(real := (ids != pad).nonzero()):
            return ids[:0]
        return ids[max(int(real[0]) - (pad == getattr(config, "bos_token_id", None)), 0) : int(real[-1]) + 1]


def _subsample(items: Sequence[T], limit: int) -> list[T]:
    count = min(len(items), max(limit, 1))
    return [items[index * len(items) // count] for index in range(count)]
