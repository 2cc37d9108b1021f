"""The fused runner's cache: pages for each kind of attention, and slots of recurrent state. None ever moves."""

from __future__ import annotations

from collections.abc import Hashable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.batch import Needs
from aoquant.engine.fused import attention, latent, recurrent
from aoquant.engine.spec import Attention, GatedDelta, LatentAttention, ModelSpec

MIXERS: dict[type, ModuleType] = {Attention: attention, LatentAttention: latent, GatedDelta: recurrent}
# A layer's pages of one slab lie together, so that attention touches few of the GPU's 2 MB memory pages.
_SLAB_PAGES = 32


class Store:
    """Numbered entries, each with a part for several layers, in slabs that are added as they are needed.

    The first `spare` entries of the first slab have no number. They are for padding to write to.
    """

    def __init__(self, layers: int, part_bytes: int, per_slab: int, spare: int, device: torch.device) -> None:
        self._shape, self._spare, self._device = (layers, per_slab, part_bytes), spare, device
        self.layer_stride, self.entry_bytes = per_slab * part_bytes, layers * part_bytes
        self._keep([])
        self.reserve(0)

    def __len__(self) -> int:
        return len(self.addresses)

    @property
    def padding(self) -> int:
        return int(self.lookup[-1])

    def reserve(self, count: int) -> None:
        if (missing := self._slabs_for(count) - len(self._slabs)) > 0:
            new = [torch.empty(self._shape, dtype=torch.uint8, device=self._device) for _ in range(missing)]
            self._keep(self._slabs + new)

    def shrink(self, count: int) -> None:
        if self._slabs_for(count) < len(self._slabs):
            self._keep(self._slabs[: self._slabs_for(count)])

    def read(self, entries: list[int], layer: int) -> Tensor:
        places = (divmod(entry + self._spare, self._shape[1]) for entry in entries)
        return torch.stack([self._slabs[slab][layer, index] for slab, index in places])

    def _slabs_for(self, count: int) -> int:
        return -(-(count + self._spare) // self._shape[1])

    def _keep(self, slabs: list[Tensor]) -> None:
        starts = np.array([slab.data_ptr() for slab in slabs], np.int64)
        every = (starts[:, None] + np.arange(self._shape[1]) * self._shape[2]).ravel()
        self._slabs, self.lookup = slabs, np.roll(every, -self._spare)  # in which entry -1 is the padding's
        self.addresses: list[int] = every[self._spare :].tolist()


class Kind(NamedTuple):
    """Attention layers that are alike in their sizes, window and RoPE, and so share a page table and a step's rows."""

    mixer: Attention | LatentAttention  # the first of them
    pages: Store
    windowed: bool  # its pages are a request's `window_pages`
    slot_bytes: int


class Place(NamedTuple):
    """Where a layer's part of the cache is."""

    kind: int | None  # None for a recurrent layer
    layer: int  # among the layers of its store


class KvCache:
    def __init__(self, spec: ModelSpec, fp8: bool = False) -> None:
        self._spec, self.fp8 = spec, fp8
        mixers: list[Any] = [layer.mixer for layer in spec.layers]
        groups: dict[Hashable, list[int]] = {}
        for number, mixer in enumerate(mixers):
            if getattr(mixer, "kv_source", None) is None:
                groups.setdefault(_kind_of(mixer), []).append(number)
        states = groups.pop(None, [])
        places = {number: Place(None, index) for index, number in enumerate(states)}
        for kind, group in enumerate(groups.values()):
            places |= {number: Place(kind, index) for index, number in enumerate(group)}
        self.places = [places[number if number in places else each.kv_source] for number, each in enumerate(mixers)]
        self.kinds = [self._kind(mixers[group[0]], len(group)) for group in groups.values()]
        state_bytes = max((recurrent.state_bytes(mixers[number]) for number in states), default=0)
        self.slots = Store(len(states), state_bytes, 1, 0, spec.device) if states else None

    @property
    def page_bytes(self) -> int:
        """Of one of `Request.pages`."""
        return sum(kind.pages.entry_bytes for kind in self.kinds if not kind.windowed)

    @property
    def bytes(self) -> int:
        return sum(len(store) * store.entry_bytes for store, _ in self._stores(0, 0, 0))

    def offset(self, layer: int) -> int:
        """The bytes from the address of a page or slot to the layer's part of it."""
        kind, index = self.places[layer]
        store = self.slots if kind is None else self.kinds[kind].pages
        assert store is not None
        return index * store.layer_stride

    def reserve(self, num_pages: int, num_window_pages: int = 0, num_slots: int = 0) -> None:
        for store, count in self._stores(num_pages, num_window_pages, num_slots):
            store.reserve(count)

    def shrink(self, num_pages: int, num_window_pages: int = 0, num_slots: int = 0) -> None:
        for store, count in self._stores(num_pages, num_window_pages, num_slots):
            store.shrink(count)

    def read(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values, if all have them in `pages`."""
        found = []
        for layer, (kind, index) in zip(self._spec.layers, self.places, strict=True):
            assert kind is not None and isinstance(layer.mixer, Attention) and not self.kinds[kind].windowed
            parts = self.kinds[kind].pages.read(pages, index)
            found.append(torch.stack(attention.read(layer.mixer, parts, self._spec.dtype, self.fp8))[:, :, :length])
        return found

    def _kind(self, mixer: Attention | LatentAttention, layers: int) -> Kind:
        module, spec = MIXERS[type(mixer)], self._spec
        pages = Store(layers, module.page_bytes(mixer, self.fp8), _SLAB_PAGES, 1, spec.device)
        return Kind(mixer, pages, bool(mixer.window and spec.needs.window), module.slot_bytes(mixer, self.fp8))

    def _stores(self, num_pages: int, num_window_pages: int, num_slots: int) -> list[tuple[Store, int]]:
        stores = [(kind.pages, num_window_pages if kind.windowed else num_pages) for kind in self.kinds]
        return stores if self.slots is None else [*stores, (self.slots, num_slots)]


def needs_of(spec: ModelSpec, fp8: bool) -> Needs:
    """The spec's, with the costs that they have in this cache."""
    needs, page, window_page, slot = spec.needs, 0, 0, 0
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, GatedDelta):
            slot += recurrent.state_bytes(mixer)
        elif mixer.window and needs.window:
            window_page += MIXERS[type(mixer)].page_bytes(mixer, fp8)
        else:
            page += MIXERS[type(mixer)].page_bytes(mixer, fp8)
    return needs._replace(slot_cost=slot / page, window_cost=window_page / page)


def _kind_of(mixer: Attention | LatentAttention | GatedDelta) -> Hashable:
    if isinstance(mixer, GatedDelta):
        return None
    head_dim = mixer.head_dim if isinstance(mixer, Attention) else None
    return mixer.num_heads, head_dim, mixer.cached_values, mixer.window, mixer.rope
