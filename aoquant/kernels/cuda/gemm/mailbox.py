"""Buffers that a GEMV can poll, and so read as soon as they are written and not once their writer has ended."""

from __future__ import annotations

import math
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_issued: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Mailboxes:
    """One step's buffers. Each is filled with bits that no kernel's result has, and is written only once."""

    def __init__(self) -> None:
        self.size = 0  # the values that a step may take; whoever will take some adds them
        self._free: Tensor | None = None

    def refill(self, like: Tensor | None) -> None:
        """Begin a step, which has none without `like`. A launch without PDL must follow, so that the fill has ended."""
        self._free = None if like is None else like.new_full([self.size], -1, dtype=torch.int16).view(like.dtype)

    def take(self, shape: tuple[int, ...]) -> Tensor | None:
        size = math.prod(shape)
        if self._free is None or size % 8 or size > len(self._free):
            return None
        mailbox, self._free = self._free[:size].view(shape), self._free[size:]
        _issued[id(mailbox)] = mailbox
        return mailbox


def is_mailbox(x: Tensor) -> bool:
    return _issued.get(id(x)) is x
