"""Grouped-query attention as a fused mixer: the norm, the projections, RoPE, the KV cache and attention itself."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.engine.fused.projection import Projection
from aoquant.engine.spec import Attention
from aoquant.kernels.cuda.attention import attention
from aoquant.kernels.cuda.attention.attention import Layer, PagedAttention
from aoquant.kernels.cuda.attention.heads import MAX_HEAD_DIM, HeadNorm, Heads
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.kernels.cuda.runtime import Gpu

Kernels = PagedAttention


def why_not(spec: Attention) -> str | None:
    if spec.head_dim % 8 or spec.head_dim > MAX_HEAD_DIM:
        return f"it needs a head_dim that 8 divides, of at most {MAX_HEAD_DIM}, not {spec.head_dim}"
    if spec.num_heads > (most := attention.max_group(_heads(spec))) * spec.num_kv_heads:
        return f"it needs at most {most} query heads for each KV head"
    if spec.rope.dim % 4 or spec.rope.dim > spec.head_dim:
        return f"it needs RoPE on a part of the head that 4 divides, not on {spec.rope.dim} values of {spec.head_dim}"
    if spec.scale <= 0:
        return f"it needs a positive scale for attention's scores, not {spec.scale}"
    if spec.sinks is not None and spec.sinks.dtype not in (torch.float32, spec.output.weight.dtype):
        return f"it needs attention sinks in float32 or in the model's dtype, not in {spec.sinks.dtype}"
    counts = 1 if spec.gated else spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
    for norm, count in zip(_norms(spec), counts, strict=True):
        if norm and norm.weight is not None and norm.weight.numel() not in (spec.head_dim, count * spec.head_dim):
            return f"it has no kernel for a norm of {norm.weight.numel()} values on heads of {spec.head_dim}"
    return None


def slot_bytes(spec: Attention, fp8: bool = False) -> int:
    """From one token's slot in a page to the next one's."""
    return _heads(spec, fp8).slot_bytes


def page_bytes(spec: Attention, fp8: bool = False) -> int:
    """One layer's part of a page."""
    return _heads(spec, fp8).page_bytes if spec.kv_source is None else 0


def tile_tokens(spec: Attention, gpu: Gpu, num_tokens: int) -> int:
    return attention.tile_tokens(gpu, _heads(spec), num_tokens)


def read(spec: Attention, parts: Tensor, dtype: torch.dtype, fp8: bool = False) -> tuple[Tensor, Tensor]:
    """The keys and values in `[pages, page_bytes]` bytes, each as `[num_kv_heads, pages * PAGE_SIZE, head_dim]`."""
    keys, values = _heads(spec, fp8).read(parts, dtype)
    return keys, values


class Mixer:
    """`offset` is the bytes from a page's address to this layer's part of it, or to that of its `kv_source`."""

    def __init__(self, spec: Attention, kernels: Kernels, offset: int, fp8: bool = False) -> None:
        self._kernels, self._qkv, self._widths = kernels, Projection(spec.qkv), spec.widths
        weights = [norm.weight if norm else None for norm in _norms(spec)]
        self._layer = Layer(_heads(spec, fp8), offset, weights, spec.sinks)

    def __call__(
        self, residual: Residual, norm: Norm, rows: Tensor, tiles: Tensor | None, *, drafts: bool = False
    ) -> tuple[Residual, Tensor]:
        residual, qkv = self._qkv.after_norm(residual, norm)
        if len(qkv) == 1:
            qkv = qkv[0].split_with_sizes(self._widths, 1)
        if len(qkv) == 2:
            qkv = [*qkv, qkv[1]]  # the values are the keys
        if tiles is None:
            return residual, self._kernels.decode(self._layer, qkv, rows, drafts)
        return residual, self._kernels.prefill(self._layer, qkv, rows, tiles)


def _norms(spec: Attention) -> tuple[Norm | None, ...]:
    return (spec.q_norm, spec.k_norm, spec.v_norm) if spec.kv_source is None else (spec.q_norm, None, None)


def _head_norm(norm: Norm, head_dim: int) -> HeadNorm:
    if norm.weight is None:
        return HeadNorm(norm.eps, weighted=False)
    return HeadNorm(norm.eps, plus_one=norm.plus_one, wide=norm.weight.numel() > head_dim)


def _heads(spec: Attention, fp8: bool = False) -> Heads:
    return Heads(
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_dim,
        spec.scale,
        spec.rope.dim,
        spec.window,
        tuple(_head_norm(norm, spec.head_dim) if norm else None for norm in _norms(spec)),
        interleaved=spec.rope.interleaved,
        gated=spec.gated,
        sinks=spec.sinks is not None,
        float32_sinks=spec.sinks is not None and spec.sinks.dtype == torch.float32,
        soft_cap=spec.soft_cap,
        own_kv=spec.kv_source is None,
        fp8=fp8,
        hidden_size=spec.output.weight.shape[0],
    )
