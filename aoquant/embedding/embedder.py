"""`embed`: one pooled vector for each text, from a float or quantized embedding model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aoquant.checkpoint.load.loader import load
from aoquant.embedding.pooling import PoolerConfig, read_pooler_config
from aoquant.hub import file_stamps, repo
from aoquant.hub.tokenizer import check_texts, load_tokenizer
from aoquant.models.origin import folder_of, revision_of
from aoquant.models.running import context_limit, evaluating
from aoquant.models.state import loaded_state
from aoquant.utils.compat.transformers import is_from_transformers
from aoquant.utils.progress import progress
from aoquant.utils.texts import numbered


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), dtype=states.dtype, device=states.device)
    return weights @ states / weights.sum()


# Each takes the `[seq_len, hidden_size]` hidden states of one text, unpadded, and the position of the first.
_POOLERS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}
_NO_LIMIT = 2**31


def embed(
    model: str | os.PathLike[str] | PreTrainedModel,
    texts: str | Iterable[str],
    *,
    tokenizer: Any = None,
    batch_size: int = 32,
    prompt: str | None = None,
    prompt_name: str | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
    max_length: int | None = None,
    **load_options: Any,
) -> np.ndarray:
    """One float32 row for each text, in the order given; a single string gives a single vector.

    `model` is a loaded transformers model, or a hub name or folder that is passed to `aoquant.load` with
    `load_options`. Its own files decide the prompt, pooling, normalization and length, unless an argument does.
    """
    rows = check_texts([texts] if isinstance(texts, str) else texts)
    _check_count("batch_size", batch_size)
    choices: dict[str, Any] = {"prompt": prompt, "prompt_name": prompt_name, "pooling": pooling, "normalize": normalize}
    embedder = Embedder(model, tokenizer=tokenizer, max_length=max_length, **choices, **load_options)
    vectors = embedder.encode(rows, batch_size)
    return vectors[0] if isinstance(texts, str) else vectors


class Embedder:
    """A model with its tokenizer and pooling. The arguments are `embed`'s, and are checked before a model loads."""

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        *,
        tokenizer: Any = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
        **load_options: Any,
    ) -> None:
        if max_length is not None:
            _check_count("max_length", max_length)
        folder = _folder(model, load_options)
        stamps = repo.stamps(folder) if folder else {}
        self.config = _with_overrides(read_pooler_config(folder) if folder else PoolerConfig(), pooling, normalize)
        self.prefix = _prefix(self.config, prompt, prompt_name)
        if tokenizer is None:
            if folder is None:
                raise ValueError("the model was not loaded from files, so its tokenizer is unknown. Pass tokenizer=.")
            name = str(model.name_or_path) if isinstance(model, PreTrainedModel) else os.fspath(model)
            tokenizer = load_tokenizer(name, folder, load_options.get("trust_remote_code", False))
        self.tokenizer = tokenizer

        self.model = model if isinstance(model, PreTrainedModel) else load(os.fspath(model), **load_options)
        if folder and not load_options.get("force_download"):  # the tokenizer is to be of the weights' own version
            file_stamps.check_unchanged(folder, stamps)
        self.backbone = _backbone(self.model)
        self.config.pooling = self.config.pooling or [_guess_pooling(self.backbone)]
        self.max_length = _max_length(self.backbone, tokenizer, self.config, max_length)
        self.pool_start = 0  # the index of the first pooled token
        if self.prefix and not self.config.pool_prompt:
            (ids,) = self.tokenize([""], self.max_length)
            self.pool_start = len(ids) - sum(last in tokenizer.all_special_ids for last in ids[-1:])

    def tokenize(self, texts: list[str], max_length: int) -> list[list[int]]:
        prompted = [(self.prefix + text).lower() if self.config.lower_case else self.prefix + text for text in texts]
        return self.tokenizer(prompted, truncation=True, max_length=max_length, padding=False)["input_ids"]

    def encode(self, texts: list[str], batch_size: int) -> np.ndarray:
        # Only the lengths are kept, so memory does not grow with the tokens. One extra token shows truncation.
        chunks = (texts[offset : offset + 1024] for offset in range(0, len(texts), 1024))
        lengths = [len(ids) for chunk in chunks for ids in self.tokenize(chunk, self.max_length + 1)]
        if truncated := [row for row, length in enumerate(lengths) if length > self.max_length]:
            warnings.warn(f"truncated to {self.max_length} tokens: {_text_numbers(truncated)}.", stacklevel=3)
        if empty := [row for row, length in enumerate(lengths) if length <= self.pool_start]:
            warnings.warn(f"no tokens to pool, so a vector of zeros: {_text_numbers(empty)}.", stacklevel=3)

        # Longest first, so that a batch that does not fit in memory fails at once.
        order = sorted(set(range(len(texts))) - set(empty), key=lambda row: -lengths[row])
        vectors = None
        with progress("Embedding", len(order), "text") as bar:
            for offset in range(0, len(order), batch_size):
                batch = order[offset : offset + batch_size]
                pooled = self.forward(self.tokenize([texts[row] for row in batch], self.max_length))
                if bad := [row for row, ok in zip(batch, np.isfinite(pooled).all(1), strict=True) if not ok]:
                    raise ValueError(
                        f"the model gave NaN or infinite values for {_text_numbers(sorted(bad))}. "
                        "If it is in float16, load it in bfloat16 or float32."
                    )
                if vectors is None:
                    vectors = np.zeros((len(texts), pooled.shape[1]), np.float32)
                vectors[batch] = pooled
                bar.update(len(batch))
        return np.zeros((len(texts), self.embedding_dim()), np.float32) if vectors is None else vectors

    def embedding_dim(self) -> int:
        """The embedding dimension, found by running the model once."""
        return self.forward([[0] * (self.pool_start + 1)]).shape[1]

    @torch.no_grad()
    def forward(self, batch: list[list[int]]) -> np.ndarray:
        # Padded on the right whatever the tokenizer prefers: each text then has the positions that it has alone.
        seq_len, pad, device = max(map(len, batch)), self.tokenizer.pad_token_id or 0, self.backbone.device
        ids = torch.tensor([row + [pad] * (seq_len - len(row)) for row in batch], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (seq_len - len(row)) for row in batch], device=device)
        no_cache = {"use_cache": False} if getattr(self.backbone.config, "use_cache", False) else {}
        with evaluating(self.backbone):
            states = self.backbone(input_ids=ids, attention_mask=mask, **no_cache)[0]
        vectors = torch.stack([self.pool(own[: len(row)]) for own, row in zip(states, batch, strict=True)]).cpu()
        for step in self.config.steps:
            vectors = step(vectors)
        if self.config.normalize:
            vectors = nn.functional.normalize(vectors)
        return vectors[:, : self.config.dimensions].numpy()

    def pool(self, states: Tensor) -> Tensor:
        pooled = states[self.pool_start :].float()
        return torch.cat([_POOLERS[mode](pooled, self.pool_start) for mode in self.config.pooling])


def _text_numbers(rows: list[int]) -> str:
    return f"{numbered('text', [row + 1 for row in rows])} (counting from 1)"


def _check_count(name: str, number: object) -> None:
    if not isinstance(number, Integral) or int(number) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {number!r:.60}.")


def _folder(model: object, load_options: dict[str, Any]) -> Path | None:
    """The folder of the model's config and tokenizer, or None for a model that was built in memory."""
    if isinstance(model, str | os.PathLike):
        options = {name: load_options.get(name) for name in repo.OPTIONS}
        return repo.locate(model, code=load_options.get("trust_remote_code", False), **options)
    if not isinstance(model, PreTrainedModel):
        advice = " A SentenceTransformer has its own `encode`, quantized or not." if hasattr(model, "encode") else ""
        raise TypeError(f"embed takes a transformers model or its name, not a {type(model).__name__}.{advice}")
    if load_options:
        raise TypeError(
            f"embed got {', '.join(load_options)} with a model that is already loaded. "
            "Options of aoquant.load need the model's name; to quantize this one, call apply_quant."
        )
    if (known := loaded_state(model).source) and Path(known).is_dir():
        return Path(known)
    if not model.name_or_path:
        return None
    return folder_of(model) or repo.locate(model.name_or_path, revision=revision_of(model))  # for its error


def _with_overrides(config: PoolerConfig, pooling: str | None, normalize: bool | None) -> PoolerConfig:
    modes = config.pooling if pooling is None else [str(pooling).strip().lower()]
    if unknown := [mode for mode in modes if mode not in _POOLERS]:
        raise ValueError(f"unknown pooling {unknown[0]!r:.60}. The modes are: {', '.join(_POOLERS)}.")
    if normalize and (kept := config.dimensions):  # the model's own Normalize precedes truncation; this follows it
        config = replace(config, steps=[*config.steps, lambda vectors: vectors[:, :kept]])
    return replace(config, pooling=modes, normalize=config.normalize if normalize is None else normalize)


def _prefix(config: PoolerConfig, prompt: str | None, name: str | None) -> str:
    if prompt is not None and name is not None:
        raise ValueError("give a prompt or the name of one, not both.")
    if prompt is not None:
        return check_texts([prompt], "prompt")[0]
    if (name := name or config.default_prompt_name) is None:
        return ""
    if name not in config.prompts:
        raise ValueError(f"the model has no prompt named {name!r:.60}. It has: {', '.join(config.prompts) or 'none'}.")
    return config.prompts[name] or ""


def _backbone(model: PreTrainedModel) -> Any:
    """The backbone: the part that turns tokens into hidden states, without a head or a decoder."""
    if "AutoModel" in getattr(model.config, "auto_map", {}) and is_from_transformers(type(model)):
        warnings.warn(
            f"{model.name_or_path} brings its own code, which was not run, so the vectors may differ from its "
            "authors'. Allow it with trust_remote_code.",
            stacklevel=4,
        )
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def _guess_pooling(model: PreTrainedModel) -> str:
    causal = getattr(model.config, "is_causal", True) and any(getattr(m, "is_causal", False) for m in model.modules())
    mode = "lasttoken" if causal else "mean"
    warnings.warn(
        f"{model.name_or_path or 'the model'} has no modules.json to name its pooling mode, so {mode!r} is used. "
        "Pass the pooling mode to be sure.",
        stacklevel=4,
    )
    return mode


def _max_length(backbone: PreTrainedModel, tokenizer: Any, config: PoolerConfig, max_len: int | None) -> int:
    max_positions = context_limit(backbone.config) or _NO_LIMIT
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        max_positions -= padding + 1  # RoBERTa and its kin count positions from after the padding id
    if max_len is None:
        return min(config.max_length or int(tokenizer.model_max_length), max_positions)
    if not (min_len := tokenizer.num_special_tokens_to_add() + 1) <= max_len <= max_positions:
        raise ValueError(f"max_length is {max_len}, and this model takes from {min_len} to {max_positions} tokens.")
    return max_len
