"""One decoder block's projections, and its MLP or experts as launches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import nn

from aoquant.decode.fused.projection import Projection, on_marlin
from aoquant.hf import anatomy
from aoquant.kernels.marlin.attention import Heads
from aoquant.kernels.marlin.packing import TILE
from aoquant.kernels.marlin.stream import ROUTED_ROWS, Norm, Router, Stream, StreamKernels


class Block:
    def __init__(self, parts: anatomy.Block, kernels: StreamKernels, projection: Callable[..., Projection]) -> None:
        own = parts.attention
        counts = (layer.weight.shape[0] // own.width for layer in own.inputs[:2])
        self.heads = Heads(
            next(counts), next(counts), own.width, own.scale, own.window, own.norms[0][1] if own.norms else None
        )
        self.head_norms = [weight for weight, _ in own.norms]
        self.attention_norm, self.mlp_norm = Norm(*parts.attention_norm), Norm(*parts.mlp_norm)
        self.inputs, self.output = projection(*own.inputs), projection(own.output)
        self.mlp: Callable[[Stream, Norm], Stream]
        if isinstance(parts.mlp, anatomy.Mlp):
            self.mlp = _Mlp(parts.mlp, projection)
        elif _Moe.takes(parts.mlp):
            self.mlp = _Moe(parts.mlp, kernels, projection)
        else:
            self.mlp = partial(_own_forward, parts.mlp.whole, kernels)


def _own_forward(module: nn.Module, kernels: StreamKernels, stream: Stream, norm: Norm) -> Stream:
    stream, x = kernels.norm(stream, norm)
    return stream.plus(module(x[None])[0].contiguous())


class _Mlp:
    def __init__(self, parts: anatomy.Mlp, projection: Callable[..., Projection]) -> None:
        self.gate_up, self.down = projection(parts.gate, parts.up), projection(parts.down)

    def __call__(self, stream: Stream, norm: Norm) -> Stream:
        return self.down.onto(*self.gate_up.gated_after_norm(stream, norm))


class _Moe:
    @staticmethod
    def takes(moe: anatomy.Moe) -> bool:
        gate_up, routers = moe.experts.gate_up_proj, (module for module in (moe.router, moe.shared_gate) if module)
        return (
            all(map(on_marlin, (gate_up, moe.experts.down_proj)))
            and gate_up.out_features % (2 * TILE) == 0
            and moe.router.top_k <= 32
            and all(type(module.weight) is nn.Parameter for module in routers)
            and not anatomy.is_split(moe.whole)
        )

    def __init__(self, parts: anatomy.Moe, kernels: StreamKernels, projection: Callable[..., Projection]) -> None:
        self._parts, self._kernels = parts, kernels
        self._shared = _Mlp(parts.shared, projection) if parts.shared else None
        gate = parts.shared_gate.weight if parts.shared_gate else None
        self._router = Router(parts.router.weight, parts.router.top_k, parts.normalize, gate)
        gate_up, down = parts.experts.gate_up_proj, parts.experts.down_proj
        self._stacks, self._packed = (gate_up.key, down.key, down.experts), (gate_up.packed, down.packed)
        self._marlin = gate_up.plan.kernel

    def __call__(self, stream: Stream, norm: Norm) -> Stream:
        parts, shared = self._parts, self._shared
        if len(stream.base) <= ROUTED_ROWS:
            stream, x, (ids, shares, gate_shares) = self._kernels.route(stream, norm, self._router)
        else:
            stream, x = self._kernels.norm(stream, norm)
            _, shares, ids = parts.router(x)
            ids, shares = ids.contiguous(), shares.float().contiguous()
            gate_shares = parts.shared_gate(x).float().sigmoid().flatten() if parts.shared_gate else None
        # The shared expert goes first, so that the chosen ones' weights can be asked for while it runs.
        if shared:
            stream = shared.down.onto(stream, shared.gate_up.gated(x), gate_shares)
        block = self._marlin.swiglu(*self._stacks, ids.shape, True, x.dtype, x.get_device(), True, bool(shared))
        residual = stream.base if block.down.product.residual else None
        y = block(x, ids, block.gate_up.route(ids), shares, *self._packed, residual)
        return stream.plus(y) if residual is None else stream._replace(base=y)
