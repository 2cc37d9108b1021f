"""The prefix cache's names: a digest for each whole page of a request, of all that its contents depend on."""

from __future__ import annotations

import hashlib
from array import array

from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.request import Media, Request


def digests_of(request: Request, count: int) -> list[bytes]:
    """The request's own list of its pages' names, with at least `count`. Each covers the pages before it too."""
    digests = request.digests
    for index in range(len(digests), count):
        page = range(index * PAGE_SIZE, (index + 1) * PAGE_SIZE)
        digest = hashlib.blake2b(digests[-1] if digests else bytes([request.long_rope]), digest_size=16)
        digest.update(array("q", request.tokens[page.start : page.stop]))
        if request.media and (parts := _media_parts(request.media, request.tokens, page)):
            digest.update(repr(parts).encode())
        digests.append(digest.digest())
    return digests


def _media_parts(media: Media, tokens: list[int], page: range) -> list[object]:
    """Nothing for a page that is read as plain text would be, so that the two share it."""
    spans = [span for span in media.spans if span.start in page]
    seen = range(page.start, max([page.stop, *(span.stop for span in spans)]))  # a span's tokens see its end
    parts: list[object] = [(start, digest) for start, digest in sorted(media.digests.items()) if start in seen]
    parts += [(span, media.spans_in_full_layers, tokens[span.start : span.stop]) for span in spans]
    given = [] if media.positions is None else media.positions[:, seen.start : seen.stop].T.tolist()
    positions = [axes if len(set(axes)) > 1 else axes[0] for axes in given]
    positions += [at + media.offset for at in seen[len(given) :]]
    return parts if positions == list(seen) else [*parts, positions]
