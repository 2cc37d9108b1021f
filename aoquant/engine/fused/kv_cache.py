"""The fused runner's KV cache, in slabs of pages. It grows by a slab at a time, and no page ever moves."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.spec import ModelSpec

# A layer's pages of one slab lie together, so that attention touches few of the GPU's 2 MB memory pages.
_SLAB_PAGES = 32


class KvCache:
    """The first slab's first page is for padding to write to. The pool's page 0 comes after it."""

    def __init__(self, spec: ModelSpec) -> None:
        own, self._like = spec.layers[0].mixer, spec.norm.weight
        self._shape = len(spec.layers), _SLAB_PAGES, 2, own.num_kv_heads, PAGE_SIZE, own.head_dim
        self._slabs: list[Tensor] = []
        self.reserve(0)
        self.layer_stride = self._slabs[0].stride(0)  # in values
        self.slot_bytes = own.head_dim * self._like.itemsize
        self.padding_page = self._slabs[0].data_ptr()

    @property
    def num_pages(self) -> int:
        return len(self._slabs) * _SLAB_PAGES - 1

    def reserve(self, num_pages: int) -> None:
        if num_pages > self.num_pages:
            count = _slabs_for(num_pages) - len(self._slabs)
            self._keep(self._slabs + [self._like.new_empty(self._shape) for _ in range(count)])

    def shrink(self, num_pages: int) -> None:
        if _slabs_for(num_pages) < len(self._slabs):
            self._keep(self._slabs[: _slabs_for(num_pages)])

    def read(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values of one request."""
        parts = [self._slabs[(page + 1) // _SLAB_PAGES][:, (page + 1) % _SLAB_PAGES] for page in pages]
        return list(torch.cat(parts, 3)[:, :, :, :length])

    def _keep(self, slabs: list[Tensor]) -> None:
        starts = np.array([slab.data_ptr() for slab in slabs], np.int64)
        offsets = np.arange(_SLAB_PAGES) * slabs[0].stride(1) * slabs[0].itemsize
        self._slabs, self.addresses = slabs, (starts[:, None] + offsets).ravel()[1:]  # of each page


def _slabs_for(num_pages: int) -> int:
    return num_pages // _SLAB_PAGES + 1
