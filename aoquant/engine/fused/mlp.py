"""A layer's MLP or experts as kernels, from the residual stream and its norm to the new residual stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.engine.fused.projection import Projection, on_marlin
from aoquant.engine.spec import LayerSpec, Mlp, Moe
from aoquant.kernels.cuda.gemm.packing import TILE_K, TILE_N, Layout
from aoquant.kernels.cuda.moe.experts import SwigluExperts, pack_shared_expert
from aoquant.kernels.cuda.moe.route import MAX_ROUTED_TOKENS, MoeRoute, Router
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.models.hooks import is_split


def why_not(layer: LayerSpec) -> str | None:
    """Why `Rest` cannot run this layer, whose weights may be on the meta device. None if it can."""
    if (hidden_size := layer.mixer.output.weight.shape[0]) % 8:
        return f"it needs a hidden_size that 8 divides, not {hidden_size}"
    return None


class Kernels:
    """The workspaces that a model's layers share."""

    def __init__(self, like: Tensor) -> None:
        self.route = MoeRoute(like.device)


class Rest:
    """All of a layer from its mixer's output projection on."""

    def __init__(self, layer: LayerSpec, kernels: Kernels) -> None:
        self._layer, self._output = layer, Projection([layer.mixer.output])
        self._mlp = fused_mlp(layer.mlp, kernels.route)
        experts = layer.mlp.experts if isinstance(layer.mlp, Moe) else None
        # Other kernels' experts read the routing on the host.
        self.may_wait = experts is not None and not all(map(on_marlin, (experts.gate_up_proj, experts.down_proj)))

    def __call__(self, residual: Residual, mixed: Tensor, per_layer_input: Tensor | None = None) -> Residual:
        return self._mlp(self._output.onto(residual, mixed), self._layer.mlp_norm)


def fused_mlp(spec: Mlp | Moe, route: MoeRoute) -> Callable[[Residual, Norm], Residual]:
    if isinstance(spec, Mlp):
        return _Mlp(spec)
    return _Moe(spec, route) if _Moe.takes(spec) else partial(_own_forward, spec.module)


def _own_forward(module: nn.Module, residual: Residual, norm: Norm) -> Residual:
    residual, x = add_rms_norm(residual, norm)
    return residual.plus(module(x[None])[0].contiguous())


class _Mlp:
    def __init__(self, spec: Mlp) -> None:
        self.gate_up, self.down = Projection(spec.gate_up), Projection([spec.down])

    def __call__(self, residual: Residual, norm: Norm) -> Residual:
        return self.down.onto(*self.gate_up.gated_after_norm(residual, norm))


class _Moe:
    @staticmethod
    def takes(moe: Moe) -> bool:
        gate_up, routers = moe.experts.gate_up_proj, (each for each in (moe.router, moe.shared_gate) if each)
        return (
            all(map(on_marlin, (gate_up, moe.experts.down_proj)))
            and gate_up.out_features % (2 * TILE_N) == 0
            and moe.router.top_k <= 32
            and all(type(module.weight) is nn.Parameter for module in routers)
            and not is_split(moe.module)
        )

    def __init__(self, spec: Moe, route: MoeRoute) -> None:
        self._spec, self._route = spec, route
        self._shared = _Mlp(spec.shared) if spec.shared else None
        gate = spec.shared_gate.weight if spec.shared_gate else None
        self._router = Router(spec.router.weight, spec.router.top_k, spec.router.normalize, gate)
        gate_up, down = spec.experts.gate_up_proj, spec.experts.down_proj
        self._stacks, self._packed = (gate_up.key, down.key, down.experts), (gate_up.packed, down.packed)
        self._marlin = gate_up.plan.kernel
        layers: list[Any] = [*spec.shared.gate_up, spec.shared.down] if spec.shared else []
        self._shared_slots = _shared_slots(layers, gate_up.spec, down.spec) if layers and spec.shared_gate else 0
        if self._shared_slots:
            self._shared_packed = pack_shared_expert(*(layer.weight.packed for layer in layers))

    def __call__(self, residual: Residual, norm: Norm) -> Residual:
        spec, shared, slots = self._spec, self._shared, self._shared_slots
        if slots and (experts := self._experts(residual.base, slots)):
            residual, x, (ids, weights, _) = self._route(residual, norm, self._router._replace(shared_slots=slots))
            return Residual(experts(x, ids, None, weights, *self._packed, residual.base, self._shared_packed))
        if len(residual.base) <= MAX_ROUTED_TOKENS:
            residual, x, (ids, weights, shared_weights) = self._route(residual, norm, self._router)
        else:
            residual, x = add_rms_norm(residual, norm)
            _, weights, ids = spec.module.gate(x)
            ids, weights = ids.contiguous(), weights.float().contiguous()
            shared_weights = spec.shared_gate(x).float().sigmoid().flatten() if spec.shared_gate else None
        if shared:
            residual = shared.down.onto(residual, shared.gate_up.gated(x), shared_weights)
        experts = self._experts(x, 0)
        assert experts is not None
        base = residual.base if experts.down.problem.residual else None
        y = experts(x, ids, experts.gate_up.sort(ids), weights, *self._packed, base)
        return residual.plus(y) if base is None else residual._replace(base=y)

    def _experts(self, x: Tensor, shared_slots: int) -> SwigluExperts | None:
        ids = torch.Size([len(x), self._router.top_k + shared_slots])
        return self._marlin.swiglu(*self._stacks, ids, True, x.dtype, x.get_device(), True, shared_slots)


def _shared_slots(layers: Sequence[nn.Linear], gate_up: Spec, down: Spec) -> int:
    """Into how many routed experts a shared one can be cut where it lies, so that their kernels run it too."""
    weights: list[Any] = [layer.weight for layer in layers]
    if not all(map(on_marlin, weights)) or any(layer.bias is not None or is_split(layer) for layer in layers):
        return 0
    slots, rest = divmod(weights[2].in_features, down.in_features)
    pairs = zip((Layout.of(weight.spec) for weight in weights), map(Layout.of, (gate_up, gate_up, down)), strict=True)
    alike = all(a.config == b.config and not (a.row_major or a.spec.reordered or b.spec.reordered) for a, b in pairs)
    return slots if alike and not rest and down.in_features % TILE_K == 0 else 0
