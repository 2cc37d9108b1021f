"""Choosing each next token on the device.

Every setting and position is a tensor at a fixed address, so one captured `pick` serves all calls of its `kind`.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aoquant.engine.prompts import Prompts
from aoquant.engine.settings import Sampling, Settings
from aoquant.kernels.cuda.sampling.greedy import Sequences

NOT_FINITE = -1  # recorded in place of a token whose logits were NaN or infinite
_FEW = 128  # a top-k up to this needs no sort of the whole vocabulary


class Sampler:
    """The sequences of one batch, and how they grow."""

    def __init__(self, batch: int, vocabulary: int, max_length: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.tokens = zeros(batch, max_length)
        self.starts = zeros(batch)
        self.last = zeros(batch, 1)  # the newest tokens, which the model has not seen yet
        self.column = zeros(1)  # where they stand
        self.length = 0  # the host's count of the filled columns
        self.kind = 0  # how many candidates are ranked; 0 is greedy
        self._seen = zeros(batch, vocabulary, dtype=torch.bool)
        self._ends_from = zeros(vocabulary)  # the first column that each token may take
        self._noise = zeros(batch, vocabulary, dtype=torch.float32)
        self._numbers = zeros(3, batch, 1, dtype=torch.float32)  # each row's penalty, temperature and top-p
        self._top_k = zeros(batch, 1)  # the rank of each row's last candidate
        self._generator: torch.Generator | None = None
        self._own_generator = torch.Generator(device)
        self._seeded: list[tuple[int, int, int]] = []  # each row with a seed of its own, that seed, and its start
        self._greedy = zeros(0)  # the rows that take no noise while others do

    def start(self, prompts: Prompts, settings: Settings) -> None:
        ids, starts = prompts
        self.length, vocabulary = ids.shape[1], self._seen.shape[1]
        self.tokens[:, : self.length] = ids
        self.starts.copy_(starts)
        self.column.fill_(self.length - 1)
        # Padding, and ids that the model reads but cannot write, go to a spare column.
        real = (torch.arange(self.length, device=ids.device) >= starts[:, None]) & (ids < vocabulary)
        seen = self._seen.new_zeros(len(ids), vocabulary + 1).scatter_(1, ids.where(real, vocabulary), True)
        self._seen.copy_(seen[:, :-1])
        self._ends_from.zero_()
        if settings.min_new_tokens:
            self._ends_from[[end for end in settings.ends if end < vocabulary]] = self.length + settings.min_new_tokens

        self._set_sampling(settings.sampling)

    def _set_sampling(self, sampling: Sampling | tuple[Sampling, ...]) -> None:
        vocabulary, device = self._seen.shape[1], self._seen.device
        rows = [sampling] if isinstance(sampling, Sampling) else sampling
        top_k = [min(row.top_k or vocabulary, vocabulary) if row.temperature else 1 for row in rows]
        ranked = min(_FEW, vocabulary) if max(top_k) <= _FEW else vocabulary
        self.kind = ranked if any(row.temperature for row in rows) else 0
        self._top_k.copy_(torch.tensor(top_k)[:, None] - 1)
        numbers = [
            [row.repetition_penalty for row in rows],
            [min(max(row.temperature, 1e-30), 1e30) for row in rows],
            [math.inf if row.top_p == 1 else row.top_p for row in rows],  # a rounded sum may pass 1 early
        ]
        self._numbers.copy_(torch.tensor(numbers)[..., None])
        self._greedy = self.starts.new_tensor([index for index, row in enumerate(rows) if not row.temperature])
        if isinstance(sampling, Sampling):
            seed, self._seeded = sampling.seed, []
            self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        else:
            places = enumerate(zip(rows, self.starts.tolist(), strict=True))
            self._seeded = [(at, row.seed, start) for at, (row, start) in places if row.seed is not None]
            self._generator = None

    def sequences(self) -> Sequences:
        """What a greedy `pick` reads and writes, for a launch that does the same."""
        return Sequences(self._seen, self._numbers[0], self._ends_from, self.tokens, self.last, self.column)

    def so_far(self) -> Prompts:
        return Prompts(self.tokens[:, : self.length].clamp(min=0), self.starts)

    def draw(self) -> None:
        """Make the randomness for one `pick`. It stays out of a graph, so that any generator can supply it."""
        if not self.kind:
            return
        self._noise.exponential_(generator=self._generator)
        for row, seed, start in self._seeded:
            # From the seed and the position alone, so that a row draws the same in any batch, also one joined midway.
            self._own_generator.manual_seed(hash((seed, self.length - start)))
            self._noise[row].exponential_(generator=self._own_generator)
        if len(self._greedy):
            self._noise.index_fill_(0, self._greedy, 1)  # or it would choose among ties

    def pick(self, logits: Tensor) -> None:
        """Append a token to each row, from `[B, V]` logits. Nothing here waits for the device."""
        logits, penalty, column = logits.float(), self._numbers[0], self.column + 1
        finite = logits.amax(1, keepdim=True).isfinite()
        logits = torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        logits = logits.masked_fill(column < self._ends_from, -math.inf)
        # The largest of p / Exp(1) is distributed as p.
        scores = self._probabilities(logits) / self._noise.clamp(min=1e-30) if self.kind else logits
        chosen = scores.argmax(1, keepdim=True)
        self.tokens.index_copy_(1, column, chosen.masked_fill(~finite, NOT_FINITE))
        self._seen.scatter_(1, chosen, True)
        self.last.copy_(chosen)
        self.column.copy_(column)

    def _probabilities(self, logits: Tensor) -> Tensor:
        """Top-k and then top-p, each of which keeps every token that ties with its last."""
        ranked = logits.topk(self.kind).values
        best, temperature, top_p = ranked[:, :1], self._numbers[1], self._numbers[2]
        weights = ((logits - best) / temperature).exp() * (logits >= ranked.gather(1, self._top_k))
        reached = ((ranked - best) / temperature).exp().cumsum(1) / weights.sum(1, keepdim=True)
        final = (reached < top_p).sum(1, keepdim=True).minimum(self._top_k)
        return weights * (logits >= ranked.gather(1, final))
