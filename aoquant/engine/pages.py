"""The page pool: which pages of the KV cache are in use, and which prefixes the others still hold."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from aoquant.engine.request import Request
from aoquant.kernels.cuda.attention.attention import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def digests_of(request: Request, count: int) -> list[bytes]:
    """The names of the request's first `count` pages. Each depends on all the tokens up to the page's end."""
    digests = request.digests
    for index in range(len(digests), count):
        tokens = array("q", request.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]).tobytes()
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + tokens, digest_size=16).digest())
    return digests[:count]


class PagePool:
    """Numbers of pages, from 0 up, so that memory is needed only for the first `size`.

    A page that nobody uses keeps its prefix until it is needed, the least recently used first. Only the first `retain`
    pages are worth making for that; beyond them the pool grows when every page is in use, up to `capacity`.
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
    def used(self) -> int:
        return self.size - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return max(self.capacity, self.size) - self.used

    def take(self) -> int:
        """A page to write, which there must be."""
        if self._free:
            page = self._free.pop()
        elif self._idle and self.size >= min(self.retain, self.capacity):
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        else:
            assert self.size < self.capacity
            page = self.size
            self._users.append(0)
        self._users[page] = 1
        return page

    def share(self, digests: Iterable[bytes]) -> list[int]:
        """Use the pages of the longest prefix that is held."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests, unless another page holds the same."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix loses its end first
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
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
