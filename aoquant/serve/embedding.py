"""Embeddings: a request as rows, and batches of rows through an `Embedder`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from aoquant.embedding.embedder import Embedder
from aoquant.engine import causal
from aoquant.hub import limits, repo
from aoquant.serve import bodies
from aoquant.serve.errors import ApiError, not_finite, too_long
from aoquant.serve.worker import MAX_PADDED_TOKENS, Job, Row, Worker, check_ids

_SPARE_TOKENS = 256  # between those that are kept and the cut, which changes the tokens next to it
_TOKEN_CHARACTERS = 8  # few texts average more


def is_reranker(folder: Path, config: Any) -> bool:
    """Whether a model scores pairs of texts. Its hidden states would pool to vectors that mean nothing."""
    general = folder / "config_sentence_transformers.json"
    if general.is_file() and limits.read_json(general).get("model_type") == "CrossEncoder":
        return True
    if any(str(module.get("type")).endswith("Pooling") for module in repo.modules(folder)):
        return False
    names = config.architectures or []
    classifies = any(name.endswith("ForSequenceClassification") for name in names)
    return any("Rank" in name or "Rerank" in name for name in names) or (classifies and config.num_labels <= 2)


class Embedding(Worker[Row]):
    """The worker for an embedding model. Each row's job gets `(index, vector)`."""

    def __init__(self, embedder: Embedder, *, max_batch_size: int, max_requests: int) -> None:
        super().__init__(embedder.max_length, max_batch_size, max_requests)
        self._embedder, self._vocab_size = embedder, causal.vocabulary(embedder.backbone)
        self.dimensions = embedder.embedding_dim()

    def _probe(self) -> None:
        self._embedder.embedding_dim()

    def rows(self, job: Job, body: bodies.Embeddings) -> tuple[list[Row], int]:
        """A row for each input, and how many tokens they have."""
        if (body.dimensions or 0) > self.dimensions:
            raise ApiError(400, f"dimensions: this model's vectors have only {self.dimensions}.", "dimensions")
        cut = self.max_length if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
        least = max(self._embedder.tokenizer.num_special_tokens_to_add(), self._embedder.pool_start) + 1
        if cut is not None and not least <= cut <= self.max_length:
            message = f"truncate_prompt_tokens must be from {least} to {self.max_length}, or -1 for the latter."
            raise ApiError(400, message, "truncate_prompt_tokens")
        rows = [Row(job, index, self._encode(item, cut, f"input[{index}]")) for index, item in enumerate(body.input)]
        return sorted(rows, key=lambda row: len(row.tokens)), sum(len(row.tokens) for row in rows)  # for less padding

    def _encode(self, item: str | list[int], cut: int | None, param: str) -> list[int]:
        if isinstance(item, str):
            limit = cut or self.max_length + 1
            (ids,) = self._embedder.tokenize([self._enough_of(item, limit)], limit)
        elif not self._is_framed(ids := item):
            raise ApiError(
                400,
                f"{param}: these ids lack the tokens that this model puts around a text, so they are not from its "
                "tokenizer. Send the text (in LangChain, with check_embedding_ctx_length=False).",
                param,
            )
        if len(ids) > (cut or self.max_length):
            remedy = "Split it, or send it as text with truncate_prompt_tokens=-1 to embed only its start."
            raise too_long(f"{param} has more than {cut or self.max_length} tokens. {remedy}", param)
        if len(ids) <= self._embedder.pool_start:
            raise ApiError(400, f"{param} has no tokens.", param)
        check_ids(ids, self._vocab_size, param)
        return ids

    def _enough_of(self, text: str, limit: int) -> str:
        """A part of the text that truncates to the same `limit` tokens. Megabytes take seconds to tokenize."""
        wanted = limit + _SPARE_TOKENS
        size = wanted * _TOKEN_CHARACTERS
        while 2 * size < len(text):
            part = text[-size:] if self._embedder.tokenizer.truncation_side == "left" else text[:size]
            if len(self._embedder.tokenize([part], wanted)[0]) == wanted:
                return part
            size *= 4
        return text

    def _is_framed(self, ids: list[int]) -> bool:
        """Whether the ids have the special tokens that a text gets. Some clients send the ids of OpenAI's models."""
        (empty,) = self._embedder.tokenize([""], self.max_length)
        return {*empty} & {*self._embedder.tokenizer.all_special_ids} <= {*ids[: len(empty)], *ids[-len(empty) :]}

    def _has_room(self, batch: list[Row], row: Row) -> bool:
        padded = (len(batch) + 1) * max(len(each.tokens) for each in (*batch, row))
        return not batch or (super()._has_room(batch, row) and padded <= MAX_PADDED_TOKENS)

    def _step(self, batch: list[Row]) -> None:
        for row, vector in zip(batch, self._embedder.forward([row.tokens for row in batch]), strict=True):
            row.done = True
            self.token_counts["prompt"] += len(row.tokens)
            if np.isfinite(vector).all():
                row.job.call_soon(row.job.put, [(row.index, vector)])
            else:
                row.job.fail(not_finite())
