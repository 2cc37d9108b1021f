"""Grouped-query attention as a fused mixer: the norm, the projections, RoPE, the KV cache and attention itself."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.engine.fused.projection import Projection
from aoquant.engine.spec import Attention
from aoquant.kernels.cuda.attention import attention
from aoquant.kernels.cuda.attention.attention import MAX_GROUP, MAX_HEAD_DIM, PAGE_SIZE, Heads, Layer, PagedAttention
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.kernels.cuda.runtime import Gpu

Kernels = PagedAttention


def why_not(spec: Attention) -> str | None:
    if spec.head_dim % 8 or spec.head_dim > MAX_HEAD_DIM:
        return f"it needs a head_dim that 8 divides, of at most {MAX_HEAD_DIM}, not {spec.head_dim}"
    if spec.num_heads > MAX_GROUP * spec.num_kv_heads:
        return f"it needs at most {MAX_GROUP} query heads for each KV head"
    norms = [norm for norm in (spec.q_norm, spec.k_norm) if norm]
    plain = all(norm.weight is not None and len(norm.weight) == spec.head_dim and not norm.plus_one for norm in norms)
    unusual = spec.v_norm or spec.gated or spec.sinks is not None or spec.soft_cap or len(spec.widths) < 3
    if unusual or not plain or spec.rope.dim != spec.head_dim or spec.rope.interleaved or spec.rope.query_growth:
        return "its attention has options that the kernels lack"
    return None


def slot_bytes(spec: Attention, fp8: bool = False) -> int:
    """From one token's slot in a page to the next one's."""
    return spec.head_dim * 2


def page_bytes(spec: Attention, fp8: bool = False) -> int:
    """One layer's part of a page."""
    return spec.cached_values * PAGE_SIZE * 2


def tile_tokens(spec: Attention, gpu: Gpu, num_tokens: int) -> int:
    return attention.tile_tokens(gpu, _heads(spec), num_tokens)


def read(spec: Attention, parts: Tensor, dtype: torch.dtype, fp8: bool = False) -> tuple[Tensor, Tensor]:
    """The keys and values in `[pages, page_bytes]` bytes, each as `[num_kv_heads, pages * PAGE_SIZE, head_dim]`."""
    pages = parts.view(dtype).unflatten(1, (2, spec.num_kv_heads, PAGE_SIZE, spec.head_dim))
    keys, values = pages.movedim(0, 2).flatten(2, 3)
    return keys, values


class Mixer:
    """`offset` is the bytes from a page's address to this layer's part of it, or to that of its `kv_source`."""

    def __init__(self, spec: Attention, kernels: Kernels, offset: int, fp8: bool = False) -> None:
        assert not fp8
        self._kernels, self._qkv, self._widths = kernels, Projection(spec.qkv), spec.widths
        norms = [norm.weight for norm in (spec.q_norm, spec.k_norm) if norm and norm.weight is not None]
        self._layer = Layer(_heads(spec), norms, offset // 2)

    def __call__(
        self, residual: Residual, norm: Norm, rows: Tensor, tiles: Tensor | None, *, drafts: bool = False
    ) -> tuple[Residual, Tensor]:
        assert not drafts
        residual, qkv = self._qkv.after_norm(residual, norm)
        if len(qkv) == 1:
            qkv = qkv[0].split_with_sizes(self._widths, 1)
        if tiles is None:
            return residual, self._kernels.decode(self._layer, qkv, rows)
        return residual, self._kernels.prefill(self._layer, qkv, rows, tiles)


def _heads(spec: Attention) -> Heads:
    eps = spec.q_norm.eps if spec.q_norm else None
    return Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.scale, spec.window, eps)
