"""A batch, which is the work of one step, and the interface of the runners that do it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from aoquant.engine.request import Request

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Chunk:
    """A run of one request's tokens: its newest token, a whole prompt, or part of one."""

    request: Request
    start: int  # the position of the first, which is how many are in the KV cache before it
    count: int
    wants_logits: bool  # it ends with the request's last token
    source: int | None = None  # if its one token is still on the device, that token's row among the last step's
    # With recurrent layers: the slot whose state it goes on from, or None for zeros, and those that take the state
    # after each of its last tokens. One of those may be the slot that it reads.
    read_slot: int | None = None
    write_slots: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def ids(self) -> list[int]:
        """Its token ids, with a stand-in for one that has a `source`."""
        return self.request.tokens[self.start : self.end] if self.source is None else [0]


@dataclass(frozen=True)
class Batch:
    """Chunks with no padding and no shared position. Those with a `source` come first."""

    chunks: list[Chunk]
    decoding: bool  # every chunk is one token, of a request that was running before
    num_pages: int = 0  # every page's number is below this
    num_slots: int = 0  # and every slot's of recurrent state

    @property
    def sampled(self) -> list[Request]:
        """The request of each row of the logits."""
        return [chunk.request for chunk in self.chunks if chunk.wants_logits]


class Runner(Protocol):
    """One way to run a model, with the KV cache that it needs.

    A runner that is not `paged` is given whole prompts, and then one token at a time. Every step has a chunk for each
    of its requests that goes on, so one that is missing has left.
    """

    path: str
    paged: bool
    runs_ahead: bool  # whether the host can queue a step before it knows the tokens of the one before

    def prepare(self, model: Any) -> None:
        """Do what must come before the first step, such as compiling. It is called once."""

    def warm_up(self, num_pages: int) -> None:
        """Do now what later steps would wait for, and reserve so many pages if that makes them faster."""

    def affordable_pages(self) -> int | None:
        """How many pages the memory that is free now would allow in all, or None for no limit."""

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """The `[len(batch.sampled), vocabulary]` logits, valid until the next call.

        `previous` holds the tokens that the last step sampled, on the device. Nothing should wait for the device.
        """

    def shrink(self, num_pages: int) -> None:
        """Free what only the requests so far needed, which have all left. Pages below `num_pages` stay."""
