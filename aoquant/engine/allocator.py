"""The allocator: each request's pages, window pages and slot of recurrent state, out of one budget. It has no tensors.

A prefix can be reused as far as some page's end at which all three are held:

    pages          ■ ■ ■ ■ ■ ■ ■ ■│    all before it
    window pages   · · · · · ■ ■ ■│    those that the next token sees
    slots                        ■│    the state just there

Saving a state copies nothing. Its slot is published, and the request's next chunk reads that slot and writes another.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import takewhile

from aoquant.engine.batch import Chunk, Needs
from aoquant.engine.pages import PAGE_SIZE, PagePool, pages_for
from aoquant.engine.prefixes import digests_of
from aoquant.engine.request import Request

_REMEMBERED_PROMPTS = 4096
_KEPT_PER_SEQUENCE = 4  # states, or windows: the live one, and those of a common start, the prompt and the answer
_TEMPLATE_TOKENS = 8  # a chat's next turn may lack so many of this prompt's last tokens, such as an opening `<think>`


class Allocator:
    """The three pools of one runner.

    Args:
        pages: The pool of plain pages, whose `capacity` is the budget of all three.
        kept_sequences: For how many sequences the windows and states outlast their requests.
        repeatable: See `Scheduler`.
    """

    def __init__(self, pages: PagePool, needs: Needs, kept_sequences: int, repeatable: bool) -> None:
        kept = _KEPT_PER_SEQUENCE * kept_sequences
        self.needs, self.pages = needs, pages
        self.window_pages = PagePool(0, min(pages.retain, kept * (pages_for(needs.window) + 1)) * bool(needs.window))
        self.slots = PagePool(0, kept * bool(needs.slot_cost))
        self.pools, self._costs = (pages, self.window_pages, self.slots), (1, needs.window_cost, needs.slot_cost)
        self.reserved = 0  # pages whose memory the runner has taken in advance
        self.was_emptied = False  # the runner must free all its memory before the next step, which shares it out anew
        self._first_reuse: OrderedDict[int, tuple[int, int]] | None = OrderedDict() if repeatable else None
        self._last_read: list[int] = []  # slots that the last step reads, and no later one

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.pages.size, self.window_pages.size, self.slots.size

    def retained(self, pool: PagePool) -> int:
        """The pool's `retain`, or its share of the budget if that cannot hold all three."""
        wanted = sum(each.retain * cost for each, cost in zip(self.pools, self._costs, strict=True))
        return pool.retain if wanted <= self.pages.capacity else int(pool.retain * self.pages.capacity / wanted)

    def admit(self, request: Request, others: int, max_chunk: int) -> bool:
        """Give a request the longest prefix that is held and the rest of its pages, if there is room for them."""
        needs = self.needs
        if request.long_rope != (0 < needs.long_from < request.length):
            request.long_rope, request.digests = not request.long_rope, []
        reused, common = self._find_prefix(request)
        self._share_prefix(request, reused)
        total = pages_for(request.length)
        widest = min(total, pages_for(needs.window + max_chunk) + 2) * bool(needs.window)
        held = sum(page >= 0 for page in request.window_pages)
        wanted = [total - reused, min(widest - held, total - reused), int(bool(needs.slot_cost))]
        # A spare page for each running request keeps a newcomer from being preempted at once.
        if self._spare([wanted[0] + others, wanted[1] + others, wanted[2]]) < 0:
            self.release(request)
            alone = total + widest * needs.window_cost + needs.slot_cost
            if others or alone > self.pages.capacity or not (self.reserved or any(self.sizes)):
                return False
            self.clear()  # one pool has the memory that another needs
            self.reserved, self.was_emptied = 0, True
            return self.admit(request, others, max_chunk)
        pages, window_pages, slots = self._take(wanted)
        request.pages += pages
        self.window_pages.release(window_pages)  # they exist now, and each chunk takes its own
        self.slots.release(slots)
        prompt_end = max(request.prompt_length - _TEMPLATE_TOKENS, 0) // PAGE_SIZE
        request.checkpoints = sorted({count * PAGE_SIZE for count in (reused, common, prompt_end)})
        if self._first_reuse is not None and request.cached_tokens is None:
            self._first_reuse[_identity(request)] = reused, common
            if len(self._first_reuse) > _REMEMBERED_PROMPTS:
                self._first_reuse.popitem(last=False)
        return True

    def place(self, chunk: Chunk) -> bool:
        """Give a running request's next chunk its pages and slots, if there is room for them."""
        request, slots = chunk.request, self.slots
        if self.needs.window:
            self._slide_window(request)
        if not self.needs.slot_cost:
            has_pages = not self.needs.window and chunk.end <= len(request.pages) * PAGE_SIZE  # as in most steps
            return has_pages or self.extend(request, chunk.end) is not None
        self._save_state(request)
        slot = request.slot
        keeps = slot is None or slots.is_published(slot) or slots.is_shared(slot)
        taken = self.extend(request, chunk.end, int(keeps))
        if taken is None and keeps and slot is not None and not slots.is_shared(slot):
            slots.forget(request.digests[request.computed // PAGE_SIZE - 1])  # rather than preempt a request
            taken = self.extend(request, chunk.end)
        if taken is None:
            return False
        if taken:
            request.slot = taken[0]
            self._last_read += [] if slot is None else [slot]
        assert request.slot is not None
        chunk.read_slot, chunk.write_slots = slot, (request.slot,)
        return True

    def extend(self, request: Request, end: int, num_slots: int = 0) -> list[int] | None:
        """Give a request its pages up to a position, and the caller some slots. None if there is no room for all."""
        count = pages_for(end)
        missing_window = max(count - len(request.window_pages), 0) if self.needs.window else 0
        wanted = [max(count - len(request.pages), 0), missing_window, num_slots]
        if not (wanted[0] or wanted[1]) and num_slots <= self.slots.free:  # as for most drafts, which the GPU waits for
            return [self.slots.take(False) for _ in range(num_slots)]
        if self._spare(wanted) < 0:
            return None
        pages, window_pages, slots = self._take(wanted)
        request.pages += pages
        request.window_pages += window_pages
        return slots

    def release_read_slots(self) -> None:
        """Say that the last step has been queued, so that later ones may write the slots that it reads."""
        if self._last_read:
            self.slots.release(self._last_read)
            self._last_read = []

    def move_state(self, request: Request, slot: int) -> None:
        """Go on from a later state, which a step wrote for a draft that was accepted."""
        assert request.slot is not None
        self._save_state(request)
        self.slots.release([request.slot])
        request.slot = slot

    def publish(self, request: Request) -> None:
        """Offer the request's whole pages to later requests."""
        full = min(request.computed, len(request.tokens)) // PAGE_SIZE
        if full > request.published and (self.slots.retain or not self.needs.slot_cost):  # or no state would match
            digests = digests_of(request, full)
            for index in range(request.published, full):
                self.pages.publish(request.pages[index], digests[index])
                if self.needs.window:
                    self.window_pages.publish(request.window_pages[index], digests[index])
            request.published = full

    def release(self, request: Request) -> None:
        """Take back all that a request holds. What it has published stays for later ones, and so does its state."""
        self.pages.release(request.pages)
        self.window_pages.release([page for page in request.window_pages if page >= 0])
        if request.slot is not None:
            self._save_state(request)
            self.slots.release([request.slot])
        request.forget_progress()

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget_prefixes()

    def shrink(self) -> None:
        self.release_read_slots()
        for pool in self.pools:
            pool.shrink()

    def clear(self) -> None:
        self._last_read = []
        for pool in self.pools:
            pool.clear()

    def _find_prefix(self, request: Request) -> tuple[int, int]:
        """How many pages can be reused, and how many the request has in common with an earlier one."""
        most = (request.length - 1) // PAGE_SIZE  # the last token is always computed, for its logits
        most = 0 if request.has_unscored_prompt else most
        first = None if self._first_reuse is None else self._first_reuse.get(_identity(request))
        # Most prompts miss early, so a page's name is worked out only once those before it have been found.
        digests = (digests_of(request, index + 1)[index] for index in range(min(first[0], most) if first else most))
        reused = common = missing = 0
        for common, digest in enumerate(takewhile(self.pages.__contains__, digests), 1):
            end = common * PAGE_SIZE
            if self.needs.window and digest not in self.window_pages:
                missing = common
            has_window = not missing or missing <= self._first_seen(end)
            if has_window and (not self.needs.slot_cost or digest in self.slots) and request.cut_before(end) == end:
                reused = common
        return reused, first[1] if first else common

    def _share_prefix(self, request: Request, count: int) -> None:
        digests = request.digests[:count]
        request.pages, request.published, request.computed = self.pages.share(digests), count, count * PAGE_SIZE
        if self.needs.window:
            first = self._first_seen(request.computed)
            request.window_pages = [-1] * first + self.window_pages.share(digests[first:])
        if self.needs.slot_cost and count:
            (request.slot,) = self.slots.share(digests[-1:])

    def _first_seen(self, position: int) -> int:
        """The first window page that any token of this position's page sees."""
        return max(position // PAGE_SIZE * PAGE_SIZE + 1 - self.needs.window, 0) // PAGE_SIZE

    def _slide_window(self, request: Request) -> None:
        self.publish(request)
        pages, index = request.window_pages, self._first_seen(request.computed) - 1
        while index >= 0 and pages[index] >= 0:
            wanted = any(self._first_seen(end) <= index < end // PAGE_SIZE for end in request.checkpoints)
            self.window_pages.release([pages[index]], evict_first=not wanted)
            pages[index], index = -1, index - 1

    def _save_state(self, request: Request) -> None:
        """Publish the state if it is that of a page's end. Of those between its checkpoints a request keeps one."""
        count, rest = divmod(request.computed, PAGE_SIZE)
        if rest or request.slot is None or not self.slots.retain or request.computed > len(request.tokens):
            return
        if (digest := digests_of(request, count)[count - 1]) in self.slots:
            return
        self.slots.forget(request.latest_state)
        self.slots.publish(request.slot, digest)
        request.latest_state = b"" if request.computed in request.checkpoints else digest

    def _spare(self, wanted: list[int]) -> float:
        """What is left of the budget after taking so many from each pool, at the cost of any prefix."""
        held = growth = 0.0
        for pool, cost, count in zip(self.pools, self._costs, wanted, strict=True):
            if cost:
                size = max(pool.size, self.reserved) if pool is self.pages else pool.size
                held += size * cost
                growth += max(pool.used + count - size, 0) * cost
        return max(self.pages.capacity - held, 0) - growth

    def _take(self, wanted: list[int]) -> list[list[int]]:
        taken: list[list[int]] = [[], [], []]
        for kind, pool in enumerate(self.pools):
            if not pool.unused:  # so there is nothing to choose
                taken[kind], wanted[kind] = pool.grow(wanted[kind]), 0
            retained = self.retained(pool) if wanted[kind] else 0
            while wanted[kind]:
                is_paid = pool is self.pages and pool.size < self.reserved
                grows = is_paid or (pool.size < retained and self._spare(wanted) >= self._costs[kind])
                taken[kind].append(pool.take(not grows))
                wanted[kind] -= 1
        return taken


def _identity(request: Request) -> int:
    media = sorted(request.media.digests.items()) if request.media else ()
    return hash((request.row, *media, *request.tokens))
