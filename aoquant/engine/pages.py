"""The page pool: which pages of the KV cache are in use, and which prefixes the others still hold."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from aoquant.kernels.cuda.attention.attention import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Numbers of pages, or of slots of recurrent state, from 0 up, so that memory is needed only for the first `size`.

    A page that nobody uses keeps its prefix until it is needed, the least recently used first. Only the first `retain`
    pages are worth making for that. `capacity` is for the `Allocator`, which decides when the pool grows.
    """

    def __init__(self, capacity: int, retain: int = 0) -> None:
        self.capacity, self.retain = capacity, retain
        self.clear()

    def clear(self) -> None:
        """Start again with no pages, so that a step asks for no memory that an earlier one failed to get."""
        self._users: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused pages that hold a prefix, the oldest first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        """How many unused pages hold no prefix."""
        return len(self._free)

    @property
    def unused(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.unused

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def is_published(self, page: int) -> bool:
        return page in self._digest_of

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def take(self, may_evict: bool) -> int:
        """A page to write: a free one, or else one that holds a prefix, or else a new one."""
        if self._free:
            page = self._free.pop()
        elif self._idle and may_evict:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        else:
            page = self.size
            self._users.append(0)
        self._users[page] = 1
        return page

    def grow(self, count: int) -> list[int]:
        """So many new pages to write."""
        self._users += [1] * count
        return list(range(self.size - count, self.size))

    def share(self, digests: Iterable[bytes]) -> list[int]:
        """Use the pages with these names, which the pool must hold."""
        pages = [self._page_of[digest] for digest in digests]
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests, unless another page holds the same."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        for page in reversed(pages):  # so that a prefix loses its end first
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
                self._idle.move_to_end(page, last=not evict_first)
            else:
                self._free.append(page)

    def forget(self, digest: bytes) -> None:
        if (page := self._page_of.pop(digest, None)) is not None:
            del self._digest_of[page]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free.extend(self._idle)
        self._idle, self._page_of, self._digest_of = OrderedDict(), {}, {}

    def shrink(self) -> None:
        """Give up all but the first `retain` pages. None may be in use."""
        assert not self.used
        for page in range(self.retain, self.size):
            self._idle.pop(page, None)
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
        self._free = sorted((page for page in self._free if page < self.retain), reverse=True)
        del self._users[self.retain :]
