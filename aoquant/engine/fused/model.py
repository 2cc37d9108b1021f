"""A `ModelSpec` as a run of kernels. At a few tokens a dense layer is five of them:

norm + q, k, v  ─▶  RoPE + KV cache + attention  ─▶  o + residual  ─▶  norm + gate, up + SiLU  ─▶  down + residual
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine.fused.inputs import Inputs
from aoquant.engine.fused.kv_cache import KvCache
from aoquant.engine.fused.mlp import Kernels, Rest
from aoquant.engine.fused.projection import Projection, on_marlin
from aoquant.engine.spec import LayerSpec, ModelSpec, Moe
from aoquant.kernels.cuda.attention import attention
from aoquant.kernels.cuda.attention.attention import MAX_GROUP, MAX_HEAD_DIM, Heads, PagedAttention
from aoquant.kernels.cuda.gemm.packing import TILE_N
from aoquant.kernels.cuda.norm.rms_norm import Residual, add_rms_norm
from aoquant.nn.tensor import QuantTensor

_ANY_WEIGHT = Spec(Scheme("int8"), TILE_N, 128, torch.float32)


def why_not(model: nn.Module, spec: ModelSpec) -> str | None:
    """Why `FusedModel` cannot stand in for this model, which is on one device. None if it can.

    All ranks of a split model must get the same answer, so nothing here depends on the size of a slice.
    """
    if reason := kernels.objection(kernels.named("marlin"), _ANY_WEIGHT, spec.device, spec.dtype):
        return reason
    hidden_size, own = len(spec.norm.weight), spec.layers[0].mixer
    if hidden_size % 8 or own.head_dim % 8 or own.head_dim > MAX_HEAD_DIM:
        return (
            f"it needs a hidden_size and a head_dim that 8 divides, and heads of at most {MAX_HEAD_DIM}, "
            f"not {hidden_size} and {own.head_dim}"
        )
    if own.num_heads > MAX_GROUP * own.num_kv_heads:
        return f"it needs at most {MAX_GROUP} query heads for each KV head"
    moes = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, Moe)]
    stacks = {id(weight) for moe in moes for weight in moe.experts.parameters()}
    for name, weight in model.named_parameters():
        if type(weight) is QuantTensor:
            continue
        if type(weight) is not nn.Parameter or id(weight) in stacks:
            return f"{name} is not quantized by aoquant, and runs faster compiled"
        if not weight.is_contiguous() or weight.data_ptr() % 16:
            return f"{name} is not contiguous and aligned in memory"
    return None


class FusedModel:
    """Reads the model's own weights where they lie, and so is valid until one of them is changed or moved."""

    def __init__(self, spec: ModelSpec, cache: KvCache) -> None:
        self._spec, self._attention, route = spec, PagedAttention(spec.norm.weight), Kernels(spec.like)
        self._layers = [_Layer(layer, index * cache.layer_stride, route) for index, layer in enumerate(spec.layers)]
        self._plain_table = type(spec.embed.weight) is nn.Parameter and spec.embed.max_norm is None
        stacks = [
            each for layer in spec.layers if isinstance(layer.mlp, Moe) for each in layer.mlp.experts.parameters()
        ]
        self.may_wait = not all(map(on_marlin, stacks))  # other kernels' experts read the routing on the host

    def tile_tokens(self, num_tokens: int) -> int:
        return attention.tile_tokens(self._attention.gpu, self._layers[0].attention.heads, num_tokens)

    def __call__(self, inputs: Inputs) -> Tensor:
        """The final norm's output for the rows that want logits. Calling it twice does no harm."""
        # torch's embedding kernel takes a few ids in turn, so from two of them indexing is faster.
        embed, ids = self._spec.embed, inputs.ids
        residual = Residual((embed.weight[ids] if self._plain_table and len(ids) > 1 else embed(ids)).contiguous())
        for layer in self._layers:
            residual, qkv = layer.qkv.after_norm(residual, layer.spec.mixer_norm)
            if inputs.tiles is None:
                attended = self._attention.decode(layer.attention, qkv, inputs.tokens)
            else:
                attended = self._attention.prefill(layer.attention, qkv, inputs.tokens, inputs.tiles)
            residual = layer.rest(residual, attended)
        _, hidden = add_rms_norm(residual, self._spec.norm)
        return hidden if inputs.logit_rows is None else hidden.index_select(0, inputs.logit_rows)


class _Layer:
    def __init__(self, spec: LayerSpec, cache_offset: int, route: Kernels) -> None:
        own = spec.mixer
        norms = [norm for norm in (own.q_norm, own.k_norm) if norm]
        eps = norms[0].eps if norms else None
        heads = Heads(own.num_heads, own.num_kv_heads, own.head_dim, own.scale, own.window, eps)
        self.spec, self.attention = spec, attention.Layer(heads, [norm.weight for norm in norms], cache_offset)
        self.qkv, self.rest = Projection(own.qkv), Rest(spec, route)
