"""The shape and options of one attention layer, and the layout of its part of a page. `heads.cuh` is its other half."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.attention import fp8_cache

PAGE_SIZE = 16  # tokens
MAX_HEAD_DIM = 512


class HeadNorm(NamedTuple):
    """An RMSNorm of queries, keys or values."""

    eps: float
    weighted: bool = True
    plus_one: bool = False
    wide: bool = False  # of all a token's heads at once


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope_dim: int
    window: int = 0  # how many tokens each one sees, or 0 for all before it
    norms: tuple[HeadNorm | None, ...] = (None, None, None)  # of queries, keys and values
    interleaved: bool = False
    gated: bool = False
    sinks: bool = False
    float32_sinks: bool = False  # or they have the activations' dtype
    soft_cap: float = 0.0
    own_kv: bool = True  # or it reads what an earlier layer has cached
    fp8: bool = False
    hidden_size: int = 0  # the model's, which decides how the kernels share an SM

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def padded_dim(self) -> int:
        return max(64, 1 << (self.head_dim - 1).bit_length())

    @property
    def item_bytes(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def slot_bytes(self) -> int:
        """From one token's key to the next one's."""
        return -(-self.head_dim * self.item_bytes // 16) * 16

    @property
    def scales_bytes(self) -> int:
        """Of one KV head in a page."""
        return 2 * PAGE_SIZE * 4 * self.fp8

    @property
    def page_bytes(self) -> int:
        """Of the part that the layer reads."""
        return self.num_kv_heads * (2 * PAGE_SIZE * self.slot_bytes + self.scales_bytes)

    @property
    def config(self) -> dict[str, bool | int | float]:
        """The constants that the kernels are compiled with."""
        names = "num_heads num_kv_heads head_dim padded_dim rope_dim window "
        names += "interleaved gated sinks float32_sinks own_kv fp8"
        config = {name.upper(): getattr(self, name) for name in names.split()}
        norms = {kind: norm for kind, norm in enumerate(self.norms) if norm}
        for flag in "weighted", "plus_one", "wide":
            config[flag.upper()] = sum(getattr(norm, flag) << kind for kind, norm in norms.items())
        for name, norm in zip(("Q_EPS", "K_EPS", "V_EPS"), self.norms, strict=True):
            config[name] = float(norm.eps if norm else 0)
        scores = {"SCALE": float(self.scale), "SOFT_CAP": float(self.soft_cap)}
        return {**config, **scores, "NORMED": sum(1 << kind for kind in norms), "PAGE_SIZE": PAGE_SIZE}

    def read(self, parts: Tensor, dtype: torch.dtype) -> Tensor:
        """The keys and values in `[pages, page_bytes]` bytes, as `[2, num_kv_heads, pages * PAGE_SIZE, head_dim]`."""
        if not self.fp8:
            states = parts.view(dtype).unflatten(1, (2, self.num_kv_heads, PAGE_SIZE, self.head_dim))
            return states.movedim(0, 2).flatten(2, 3)
        heads = parts.unflatten(1, (self.num_kv_heads, -1))
        codes = heads[..., : -self.scales_bytes].unflatten(2, (2, PAGE_SIZE, -1))[..., : self.head_dim]
        scales = heads[..., -self.scales_bytes :].view(torch.float32).unflatten(2, (8, 2, 2)).movedim(2, 4).flatten(3)
        states = fp8_cache.dequantize(codes.view(torch.float8_e4m3fn), scales[..., None], dtype)
        return states.permute(2, 1, 0, 3, 4).flatten(2, 3)
