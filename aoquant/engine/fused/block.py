"""One decoder block's projections, and its MLP or experts as launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.engine import anatomy
from aoquant.engine.fused.projection import Projection, on_marlin
from aoquant.kernels.cuda.attention.attention import Heads
from aoquant.kernels.cuda.gemm.packing import TILE_K, TILE_N, Layout
from aoquant.kernels.cuda.moe.experts import pack_shared_expert
from aoquant.kernels.cuda.moe.route import MAX_ROUTED_TOKENS, MoeRoute, Router
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.models.hooks import is_split


class Block:
    def __init__(self, parts: anatomy.Block, route: MoeRoute, projection: Callable[..., Projection]) -> None:
        own = parts.attention
        counts = (layer.weight.shape[0] // own.width for layer in own.inputs[:2])
        self.heads = Heads(
            next(counts), next(counts), own.width, own.scale, own.window, own.norms[0][1] if own.norms else None
        )
        self.head_norms = [weight for weight, _ in own.norms]
        self.attention_norm, self.mlp_norm = Norm(*parts.attention_norm), Norm(*parts.mlp_norm)
        self.inputs, self.output = projection(*own.inputs), projection(own.output)
        self.mlp: Callable[[Residual, Norm], Residual]
        if isinstance(parts.mlp, anatomy.Mlp):
            self.mlp = _Mlp(parts.mlp, projection)
        elif _Moe.takes(parts.mlp):
            self.mlp = _Moe(parts.mlp, route, projection)
        else:
            self.mlp = partial(_own_forward, parts.mlp.whole)


def _own_forward(module: nn.Module, stream: Residual, norm: Norm) -> Residual:
    stream, x = add_rms_norm(stream, norm)
    return stream.plus(module(x[None])[0].contiguous())


class _Mlp:
    def __init__(self, parts: anatomy.Mlp, projection: Callable[..., Projection]) -> None:
        self.gate_up, self.down = projection(parts.gate, parts.up), projection(parts.down)

    def __call__(self, stream: Residual, norm: Norm) -> Residual:
        return self.down.onto(*self.gate_up.gated_after_norm(stream, norm))


class _Moe:
    @staticmethod
    def takes(moe: anatomy.Moe) -> bool:
        gate_up, routers = moe.experts.gate_up_proj, (module for module in (moe.router, moe.shared_gate) if module)
        return (
            all(map(on_marlin, (gate_up, moe.experts.down_proj)))
            and gate_up.out_features % (2 * TILE_N) == 0
            and moe.router.top_k <= 32
            and all(type(module.weight) is nn.Parameter for module in routers)
            and not is_split(moe.whole)
        )

    def __init__(self, parts: anatomy.Moe, route: MoeRoute, projection: Callable[..., Projection]) -> None:
        self._parts, self._route = parts, route
        self._shared = _Mlp(parts.shared, projection) if parts.shared else None
        gate = parts.shared_gate.weight if parts.shared_gate else None
        self._router = Router(parts.router.weight, parts.router.top_k, parts.normalize, gate)
        gate_up, down = parts.experts.gate_up_proj, parts.experts.down_proj
        self._stacks, self._packed = (gate_up.key, down.key, down.experts), (gate_up.packed, down.packed)
        self._marlin = gate_up.plan.kernel
        layers: list[Any] = [parts.shared.gate, parts.shared.up, parts.shared.down] if parts.shared else []
        self._cuts = _cuts(layers, gate_up.spec, down.spec) if layers and parts.shared_gate else 0
        self._shared_packed = pack_shared_expert(*(layer.weight.packed for layer in layers)) if self._cuts else None

    def __call__(self, stream: Residual, norm: Norm) -> Residual:
        parts, shared = self._parts, self._shared
        if self._cuts and (block := self._products(stream.base, self._cuts)):
            stream, x, (ids, shares, _) = self._route(stream, norm, self._router._replace(shared_slots=self._cuts))
            return stream._replace(base=block(x, ids, None, shares, *self._packed, stream.base, self._shared_packed))
        if len(stream.base) <= MAX_ROUTED_TOKENS:
            stream, x, (ids, shares, gate_shares) = self._route(stream, norm, self._router)
        else:
            stream, x = add_rms_norm(stream, norm)
            _, shares, ids = parts.router(x)
            ids, shares = ids.contiguous(), shares.float().contiguous()
            gate_shares = parts.shared_gate(x).float().sigmoid().flatten() if parts.shared_gate else None
        if shared:
            stream = shared.down.onto(stream, shared.gate_up.gated(x), gate_shares)
        block = self._products(x, 0)
        residual = stream.base if block.down.problem.residual else None
        y = block(x, ids, block.gate_up.sort(ids), shares, *self._packed, residual)
        return stream.plus(y) if residual is None else stream._replace(base=y)

    def _products(self, x: Tensor, cuts: int) -> Any:
        ids = torch.Size([len(x), self._router.top_k + cuts])
        return self._marlin.swiglu(*self._stacks, ids, True, x.dtype, x.get_device(), True, cuts)


def _cuts(layers: Sequence[nn.Linear], gate_up: Spec, down: Spec) -> int:
    """Into how many of the others a shared expert can be cut where it lies, so that their launches run it too."""
    weights: list[Any] = [layer.weight for layer in layers]
    if not all(map(on_marlin, weights)) or any(layer.bias is not None or is_split(layer) for layer in layers):
        return 0
    cuts, rest = divmod(weights[2].in_features, down.in_features)
    pairs = zip((Layout.of(weight.spec) for weight in weights), map(Layout.of, (gate_up, gate_up, down)), strict=True)
    alike = all(a.config == b.config and not (a.row_major or a.spec.reordered or b.spec.reordered) for a, b in pairs)
    return cuts if alike and not rest and down.in_features % TILE_K == 0 else 0
