"""Latent attention as a fused mixer: the norms, the projections, RoPE, the latent cache and attention itself."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.engine.fused.projection import Projection
from aoquant.engine.spec import LatentAttention
from aoquant.kernels.cuda.attention import latent
from aoquant.kernels.cuda.attention.attention import PAGE_SIZE
from aoquant.kernels.cuda.attention.latent import LatentHeads, LatentLayer, PagedLatentAttention
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.kernels.cuda.runtime import Gpu
from aoquant.nn.tensor import QuantTensor

Kernels = PagedLatentAttention


def why_not(spec: LatentAttention, fp8: bool = False) -> str | None:
    if fp8:
        return "latent attention has no fp8 KV cache; leave the cache in the model's dtype"
    heads = _heads(spec)
    sizes = {
        "kv_lora_rank": (heads.rank, latent.MAX_RANK),
        "qk_nope_head_dim": (heads.nope_dim, latent.MAX_NOPE_DIM),
        "qk_rope_head_dim": (heads.rope_dim, latent.MAX_ROPE_DIM),
        "v_head_dim": (heads.value_dim, None),
        **({"q_lora_rank": (spec.q_down.weight.shape[0], None)} if spec.q_down else {}),
    }
    for name, (size, most) in sizes.items():
        if not size or size % 8 or (most and size > most):
            return f"it needs a positive {name} that 8 divides{f', of at most {most}' * bool(most)}, not {size}"
    if spec.scale <= 0:
        return f"it needs attention scores whose scale is positive, not {spec.scale}"
    if spec.kv_up.bias is not None:
        return "its latent attention has a bias after the latent, which cannot be absorbed"
    if spec.kv_norm.weight is None:
        return "its latent's norm has no weight"
    return None


def slot_bytes(spec: LatentAttention, fp8: bool = False) -> int:
    """From one token's slot in a page to the next one's."""
    return spec.cached_values * 2


def page_bytes(spec: LatentAttention, fp8: bool = False) -> int:
    """One layer's part of a page."""
    return slot_bytes(spec) * PAGE_SIZE


def tile_tokens(spec: LatentAttention, gpu: Gpu, num_tokens: int) -> int:
    return latent.tile_tokens(_heads(spec))


def read(spec: LatentAttention, parts: Tensor, dtype: torch.dtype, fp8: bool = False) -> tuple[Tensor, Tensor]:
    """The normed latents and the rotary keys in `[pages, page_bytes]` bytes, each as `[1, pages * PAGE_SIZE, size]`.

    A rotary key is the first values of its pairs and then the second ones, also if the model interleaves them.
    """
    slots = parts.view(dtype).reshape(1, -1, spec.cached_values)
    return slots[:, :, : -spec.rope.dim], slots[:, :, -spec.rope.dim :]


class Mixer:
    """`offset` is the bytes from a page's address to this layer's part of it. It keeps a 16-bit copy of kv_up."""

    def __init__(self, spec: LatentAttention, kernels: Kernels, offset: int, fp8: bool = False) -> None:
        if reason := why_not(spec, fp8):
            raise ValueError(f"The fused step cannot run this layer: {reason}.")
        assert spec.kv_norm.weight is not None
        self._kernels, self._q_norm = kernels, spec.q_norm
        heads = _heads(spec)
        self._down = Projection([spec.q_down or spec.q_up, spec.kv_down], heads.hidden_size)
        self._q_up = Projection([spec.q_up], heads.hidden_size) if spec.q_down else None
        weight, norm = spec.kv_up.weight, spec.kv_norm.weight
        kv_up = weight.dequantize() if isinstance(weight, QuantTensor) else weight.detach()
        self._layer = LatentLayer.of(heads, norm, kv_up.to(norm.dtype), offset // 2)

    def __call__(
        self, residual: Residual, norm: Norm, rows: Tensor, tiles: Tensor | None, *, drafts: bool = False
    ) -> tuple[Residual, Tensor]:
        """Drafts need nothing more, since all of a step's rows are cached before any is read."""
        residual, (q, kv) = self._down.after_norm(residual, norm)
        if self._q_up:
            _, (q,) = self._q_up.after_norm(Residual(q), self._q_norm)
        return residual, self._kernels(self._layer, q, kv, rows, tiles)


def _heads(spec: LatentAttention) -> LatentHeads:
    sizes = spec.num_heads, spec.cached_values - spec.rope.dim, spec.nope_dim, spec.rope.dim, spec.value_dim
    options = spec.scale, spec.kv_norm.eps, spec.kv_norm.plus_one, spec.rope.interleaved
    return LatentHeads(spec.kv_down.weight.shape[1], *sizes, *options)
