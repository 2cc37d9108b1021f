"""A decoder layer around its mixer: the norms, the MLP or the experts, and the residual stream."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from aoquant.engine.spec import LayerSpec, Mlp, Moe, Router
from aoquant.engine.torch_runner.ops import Linear, linear, rms_norm, split_linear, widened
from aoquant.engine.torch_runner.step import Step
from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.models.hooks import is_split


class Layer:
    def __init__(self, spec: LayerSpec, mixer: Callable[[Tensor, Step], Tensor]) -> None:
        self._spec, self._mixer, self._output = spec, mixer, linear(spec.mixer.output)
        self._mlp = _mlp(spec.mlp) if isinstance(spec.mlp, Mlp) else _Moe(spec.mlp)

    def __call__(self, hidden: Tensor, step: Step, per_layer_input: Tensor | None) -> Tensor:
        spec, mlp = self._spec, self._mlp
        mixed = self._output(self._mixer(rms_norm(hidden, spec.mixer_norm), step))
        hidden = hidden + self._update(mixed, spec.post_mixer_norm)
        x = rms_norm(hidden, spec.mlp_norm)
        hidden.add_(self._update(mlp(x, hidden) if isinstance(mlp, _Moe) else mlp(x), spec.post_mlp_norm))
        if own := spec.per_layer_input:
            assert per_layer_input is not None
            hidden.add_(rms_norm(own.projection(own.activation(own.gate(hidden), per_layer_input)), own.norm))
        return hidden if spec.scalar is None else hidden.mul_(spec.scalar)

    def _update(self, out: Tensor, norm: Norm | None) -> Tensor:
        out, scale = out if norm is None else rms_norm(out, norm), self._spec.residual_scale
        return out if scale == 1 else out * scale


def _mlp(spec: Mlp) -> Linear:
    width, down, activation = spec.down.weight.shape[1], linear(spec.down), spec.activation
    gate_up = split_linear(spec.gate_up, [width, width])
    return lambda x: down(activation(*gate_up(x)))


class _Moe:
    def __init__(self, spec: Moe) -> None:
        self._spec, self._shared = spec, _mlp(spec.shared) if spec.shared else None
        self._split_block = spec.module if spec.module is not None and is_split(spec.module) else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._split_block is not None:  # whose hooks talk to the other ranks
            return self._split_block(x[None])[0]
        spec, norms = self._spec, self._spec.norms
        weights, ids = _route(spec.router, x, residual)
        out: Tensor = spec.experts(rms_norm(residual, norms[0]) if norms else x, ids, weights)
        if self._shared is None:
            return out
        shared = self._shared(x)
        if spec.shared_gate is not None:
            shared = shared * spec.shared_gate(x).sigmoid()
        return rms_norm(shared, norms[1]) + rms_norm(out, norms[2]) if norms else out + shared


def _route(router: Router, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's experts."""
    weight = router.weight
    if router.norm:
        x = rms_norm(residual, router.norm) * x.shape[1] ** -0.5
    if router.float32:
        x, weight = x.float(), weight.float()
    logits = widened(functional.linear(x, weight, router.bias))
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.num_groups:
        groups = merits.unflatten(1, (router.num_groups, -1))
        best = groups.topk(2).values.sum(2).topk(router.top_groups).indices
        dropped = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter_(1, best, False)
        merits = groups.masked_fill(dropped[:, :, None], -math.inf).flatten(1)
    ids = merits.topk(router.top_k).indices
    weights = scores.gather(1, ids)
    if router.normalize:
        weights /= weights.sum(1, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny)
    if router.expert_scales is not None:
        weights *= router.expert_scales[ids]
    return weights if router.scale == 1 else weights * router.scale, ids
