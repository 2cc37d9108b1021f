"""A batch, which is the work of one step, and the interface of the runners that do it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from aoquant.engine.request import Media, Request

if TYPE_CHECKING:
    from torch import Tensor

MAX_DRAFTS = 7  # in one chunk
MAX_VERIFIED = 64  # tokens in a step that has drafts
# Waits for the last step, and gives the token that it sampled for each request that this step goes on with.
PendingFn: TypeAlias = Callable[[], Mapping[Request, int]]


@dataclass(slots=True)
class Chunk:
    """A run of one request's tokens: its newest token, a whole prompt, or part of one."""

    request: Request
    start: int  # the position of the first, which is how many are in the KV cache before it
    count: int
    wants_logits: bool  # it ends with the request's last token
    source: int | None = None  # if its tokens are still on the device, the first one's row among the last step's
    # With recurrent layers: the slot whose state it goes on from, or None for zeros, and those that take the state
    # after each of its last tokens. One of those may be the slot that it reads.
    read_slot: int | None = None
    write_slots: tuple[int, ...] = ()
    num_logits: int = 1  # if it wants logits, for how many of its last tokens
    drafts: Sequence[int] = ()  # its last tokens, if they are guesses that follow the request's own

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def ids(self) -> list[int]:
        """Its token ids, with stand-ins if it has a `source`, and for those whose embeddings are replaced."""
        if self.source is not None:
            return [0] * self.count
        ids = self.request.tokens[self.start : self.end]
        ids += self.drafts
        if media := self.request.media:
            for place in media.places[self._places(media)]:
                ids[place - self.start] = media.stand_in
        return ids

    @property
    def embeds(self) -> tuple[list[int], Tensor] | None:
        """The indices in the chunk of the tokens whose embeddings are replaced, and those embeddings."""
        media = self.request.media
        if media is None or not (places := media.places[own := self._places(media)]):
            return None
        return [place - self.start for place in places], media.embeds[own]

    @property
    def rope_start(self) -> int:
        """The position at which RoPE turns its first token, unless it has `rope_positions`."""
        return self.start + self.request.media.offset if self.request.media else self.start

    @property
    def rope_positions(self) -> Tensor | None:
        """`[axes, count]` on the CPU, or None if they count up from `rope_start` on every axis."""
        media = self.request.media
        if media is None or media.positions is None or self.start >= media.positions.shape[1]:
            return None
        positions = media.positions.new_tensor(range(self.rope_start, self.rope_start + self.count))
        positions, given = positions.repeat(len(media.positions), 1), media.positions[:, self.start : self.end]
        positions[:, : given.shape[1]] = given
        return positions

    def last_seen(self, windowed: bool) -> list[int] | None:
        """The last position that each token sees in a layer with or without a window. None if that is its own."""
        media = self.request.media
        if media is None or not (windowed or media.spans_in_full_layers):
            return None
        spans = [span for span in media.spans if self.start <= span.start < self.end]
        seen = list(range(self.start, self.end))
        for span in spans:
            seen[span.start - self.start : span.stop - self.start] = [span.stop - 1] * len(span)
        return seen if spans else None

    def _places(self, media: Media) -> slice:
        return slice(bisect_left(media.places, self.start), bisect_left(media.places, self.end))


@dataclass(frozen=True)
class Batch:
    """Chunks with no padding and no shared position. Those with a `source` come first."""

    chunks: list[Chunk]
    decoding: bool  # every chunk is one token and perhaps drafts, of a request that was running before, past any media
    num_pages: int = 0  # every page's number is below this
    num_slots: int = 0  # and every slot's of recurrent state
    num_window_pages: int = 0  # and every page's of the windowed layers

    @property
    def sampled(self) -> list[Request]:
        """The request of each row of the logits."""
        return requests_of(self.chunks)


def requests_of(chunks: list[Chunk]) -> list[Request]:
    """The request of each row of the chunks' logits."""
    requests: list[Request] = []
    for chunk in chunks:
        if chunk.wants_logits:
            requests += [chunk.request] * chunk.num_logits
    return requests


class Needs(NamedTuple):
    """What a paged runner needs beside `Request.pages`. Costs are memory, as a multiple of one such page's."""

    slot_cost: float = 0.0  # of a slot of recurrent state, or 0 if it has no recurrent layers
    window: int = 0  # the widest of the layers that use `Request.window_pages`, or 0 if none does
    window_cost: float = 0.0  # of one of their pages
    long_from: int = 0  # a request of more tokens than this has `long_rope`; 0 for none


def needs_of(runner: Runner) -> Needs:
    return getattr(runner, "needs", Needs())


class Runner(Protocol):
    """One way to run a model, with the KV cache that it needs.

    A runner that is not `paged` is given whole prompts, and then one token at a time. Every step has a chunk for each
    of its requests that goes on, so one that is missing has left. A paged one may have `needs`, a `Needs`.
    """

    path: str
    paged: bool
    runs_ahead: bool  # whether the host can queue a step before it knows the tokens of the one before

    def prepare(self, model: Any) -> None:
        """Do what must come before the first step, such as compiling. It is called once."""

    def warm_up(self, num_pages: int) -> None:
        """Do now what later steps would wait for, and reserve so many pages if that makes them faster."""

    def affordable_pages(self) -> int | None:
        """What the cache's memory and the memory that is free now come to, in pages, or None for no limit."""

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """The `[len(batch.sampled), vocabulary]` logits, valid until the next call.

        `previous` holds the tokens that the last step sampled, on the device. Nothing should wait for the device.
        """

    def shrink(self, num_pages: int) -> None:
        """Free what only the requests so far needed, which have all left. Pages below `num_pages` stay.

        A runner that needs window pages or slots is also given `num_window_pages` and `num_slots`, in that order.
        """
