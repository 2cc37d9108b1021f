"""Attention and latent attention, from the normed residual stream to the input of the output projection."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from aoquant.engine.spec import Attention, LatentAttention
from aoquant.engine.torch_runner.cache import KvCache
from aoquant.engine.torch_runner.ops import linear, rms_norm, split_linear, widened
from aoquant.engine.torch_runner.rope import Heads
from aoquant.engine.torch_runner.step import Span, Step

_QUERY_BLOCK = 128  # tokens whose scores are held at once, where SDPA cannot be used


class AttentionMixer:
    def __init__(self, spec: Attention, cache: KvCache) -> None:
        self._spec, self._cache, self._qkv = spec, cache, split_linear(spec.qkv, spec.widths)
        kv_heads = spec.num_kv_heads if spec.kv_source is None else 0
        self._heads = Heads(spec.rope, spec.head_dim, spec.num_heads, kv_heads, kv_heads)
        self._sizes = [spec.num_heads, 2 * kv_heads]
        norms = enumerate((spec.q_norm, spec.k_norm, spec.v_norm))
        self._norms = [
            (at, norm, spec.head_dim if norm.weight is None else len(norm.weight)) for at, norm in norms if norm
        ]
        self._plain = spec.sinks is None and not spec.soft_cap

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, parts, gate = self._spec, self._qkv(x), None
        if spec.values_are_keys:
            parts.append(parts[1])
        if spec.gated:
            parts[0], gate = (half.flatten(1) for half in parts[0].unflatten(1, (-1, 2, spec.head_dim)).unbind(2))
        for index, norm, width in self._norms:
            parts[index] = rms_norm(parts[index].reshape(-1, width), norm).view(parts[index].shape)
        q, kv = step.rotation(self._heads)(torch.cat(parts, 1)).split_with_sizes(self._sizes, 1)
        written, spans = step.sight(spec.window)
        if spec.kv_source is None:
            self._cache.write(written, kv)
        if len(spans) == 1:
            attended = self._attend(q, spans[0])
        else:
            attended = torch.cat([self._attend(q[:, :, span.rows], span) for span in spans])
        return attended if gate is None else attended * gate.sigmoid()

    def _attend(self, q: Tensor, span: Span) -> Tensor:
        keys, values = self._cache.read(span.slots).chunk(2, 1)
        if self._plain:
            return _sdpa(q, keys, values, span, self._spec.scale)
        count, keys, values = q.shape[2], widened(keys[0]), widened(values[0])
        mask = q.new_ones(count, count, dtype=torch.bool).tril_() if span.causal else span.mask
        blocks = (slice(at, at + _QUERY_BLOCK) for at in range(0, count, _QUERY_BLOCK))
        parts = [self._by_scores(q[0, :, rows], keys, values, None if mask is None else mask[rows]) for rows in blocks]
        return torch.cat(parts).to(q.dtype)

    def _by_scores(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Attention with a soft cap or sinks, from `[heads, tokens, head_dim]` to `[tokens, heads * head_dim]`."""
        spec, (heads, count, head_dim), (kv_heads, seen, _) = self._spec, q.shape, keys.shape
        scores = (widened(q).reshape(kv_heads, -1, head_dim) @ keys.mT).view(heads, count, seen).mul_(spec.scale)
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if mask is not None:
            scores.masked_fill_(~mask, -math.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks.view(heads, 1, 1).expand(-1, count, 1)], 2)
        out = scores.softmax(2).view(kv_heads, -1, scores.shape[2])[:, :, :seen] @ values
        return out.view(heads, count, head_dim).transpose(0, 1).flatten(1)


class LatentMixer:
    """`kv_up` is absorbed: queries go into the latent space and attend to the cache itself, and results come out."""

    def __init__(self, spec: LatentAttention, cache: KvCache) -> None:
        self._spec, self._cache, self._rank = spec, cache, spec.cached_values - spec.rope.dim
        self._q_down = linear(spec.q_down) if spec.q_down else None
        self._q_up, self._kv_down = linear(spec.q_up), linear(spec.kv_down)
        self._heads = Heads(spec.rope, spec.rope.dim, spec.num_heads, 1, 0)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, rank, (key_up, value_up) = self._spec, self._rank, self._kv_up
        q = self._q_up(rms_norm(self._q_down(x), spec.q_norm) if self._q_down and spec.q_norm else x)
        q_nope, q_rope = q.unflatten(1, (spec.num_heads, -1)).split_with_sizes([spec.nope_dim, spec.rope.dim], 2)
        latent, k_rope = self._kv_down(x).split_with_sizes([rank, spec.rope.dim], 1)
        turned = step.rotation(self._heads)(torch.cat([q_rope.flatten(1), k_rope], 1))
        written, spans = step.sight(0)
        self._cache.write(written, torch.cat([rms_norm(latent, spec.kv_norm)[None, None], turned[:, -1:]], 3))
        q = torch.cat([torch.bmm(q_nope.transpose(0, 1), key_up)[None], turned[:, :-1]], 3)
        attended = torch.cat([self._attend(q[:, :, span.rows], span) for span in spans])
        latents = attended.unflatten(1, (spec.num_heads, -1))[:, :, :rank].transpose(0, 1)
        return torch.bmm(latents, value_up.mT).transpose(0, 1).flatten(1)

    def _attend(self, q: Tensor, span: Span) -> Tensor:
        cached = self._cache.read(span.slots)
        return _sdpa(q, cached, cached, span, self._spec.scale)  # its fast kernel needs values as wide as the keys

    @cached_property
    def _kv_up(self) -> tuple[Tensor, ...]:
        """`[heads, nope_dim, rank]` and `[heads, value_dim, rank]`. Only a quantized weight is copied."""
        spec, weight = self._spec, self._spec.kv_up.weight
        if type(weight) is not nn.Parameter:
            weight = spec.kv_up(torch.eye(self._rank, dtype=weight.dtype, device=weight.device)).T.contiguous()
        return tuple(weight.unflatten(0, (spec.num_heads, -1)).split_with_sizes([spec.nope_dim, spec.value_dim], 1))


def _sdpa(q: Tensor, keys: Tensor, values: Tensor, span: Span, scale: float) -> Tensor:
    """`[1, heads, tokens, head_dim]` queries to `[tokens, heads * head_dim]`."""
    _, _, count, head_dim = q.shape
    if count == 1:  # the heads that share their keys pass as rows of one head
        q = q.view(1, keys.shape[1], -1, head_dim)
        return functional.scaled_dot_product_attention(q, keys, values, scale=scale).reshape(1, -1)
    out = functional.scaled_dot_product_attention(
        q, keys, values, span.mask, is_causal=span.causal, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).reshape(count, -1)
