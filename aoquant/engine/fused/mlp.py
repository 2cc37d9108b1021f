"""All of a layer after its mixer, as kernels. At one token a dense layer takes three launches, and so does an MoE:

o + residual  ─▶  norm + (routing) + gate, up + activation  ─▶  down + residual

An output that a norm follows cannot be added by its own matmul. It stays pending, and the next kernel adds it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.engine.fused.moe import DenseMlp, SparseMlp
from aoquant.engine.fused.projection import Projection
from aoquant.engine.spec import LayerSpec, Mlp, Moe
from aoquant.kernels.cuda.moe.route import MoeRoute
from aoquant.kernels.cuda.norm.act_and_mul import act_and_mul
from aoquant.kernels.cuda.norm.rms_norm import Residual, add_rms_norm

# At several tokens the norm is a launch of its own, which keeps gate and up from starting early. So the output
# projection, which waits for the mixer anyway, fetches this much of them into L2.
_PREFETCHED_BYTES = 8_000_000


def why_not(layer: LayerSpec) -> str | None:
    """Why `Rest` cannot run this layer, whose weights may be on the meta device. None if it can."""
    output, mlp = layer.mixer.output.weight, layer.mlp
    if (hidden_size := output.shape[0]) % 8:
        return f"it needs a hidden_size that 8 divides, not {hidden_size}"
    norms = [layer.mixer_norm, layer.mlp_norm, layer.post_mixer_norm, layer.post_mlp_norm]
    norms += [layer.per_layer_input.norm] if layer.per_layer_input else []
    norms += [mlp.router.norm, *(mlp.norms or ())] if isinstance(mlp, Moe) else []
    if any(norm and norm.weight is not None and norm.weight.dtype != output.dtype for norm in norms):
        return "it needs norms of the same dtype as the layers"
    if layer.scalar is not None and layer.scalar.dtype not in (output.dtype, torch.float32):
        return f"it cannot read a layer scalar of {layer.scalar.dtype}"
    if isinstance(mlp, Moe) and mlp.shared_gate and (mlp.norms or mlp.router.norm):
        return "it cannot gate a shared expert in a block with norms of its own"
    return None


class Kernels:
    """The workspaces that a model's layers share."""

    def __init__(self, like: Tensor) -> None:
        self.route = MoeRoute(like.device)


class Rest:
    """All of a layer from its mixer's output projection on."""

    def __init__(self, layer: LayerSpec, kernels: Kernels) -> None:
        self._layer, hidden_size = layer, layer.mixer.output.weight.shape[0]
        self._output = Projection([layer.mixer.output], hidden_size)
        mlp = layer.mlp
        self._mlp = DenseMlp(mlp) if isinstance(mlp, Mlp) else SparseMlp(mlp, kernels.route)
        if isinstance(self._mlp, DenseMlp):
            self._output.ahead = self._mlp.gate_up.first_records(_PREFETCHED_BYTES)
        self.may_wait = isinstance(self._mlp, SparseMlp) and self._mlp.may_wait
        if extra := layer.per_layer_input:
            self._input_gate = Projection([extra.gate], hidden_size)
            self._input_projection = Projection([extra.projection], hidden_size)

    def __call__(self, residual: Residual, mixed: Tensor, per_layer_input: Tensor | None = None) -> Residual:
        layer, extra = self._layer, self._layer.per_layer_input
        _, base = add_rms_norm(residual, None)
        residual = self._output.onto(Residual(base, (), layer.post_mixer_norm, layer.residual_scale), mixed)
        ending = Residual(base, (), layer.post_mlp_norm, layer.residual_scale, None if extra else layer.scalar)
        residual = self._mlp(residual, layer.mlp_norm, ending)
        if not extra:
            return residual
        assert per_layer_input is not None
        residual, (gate,) = self._input_gate.after_norm(residual, None)
        gated = act_and_mul(extra.activation, gate, per_layer_input)
        return self._input_projection.onto(Residual(residual.base, (), extra.norm, 1.0, layer.scalar), gated)
