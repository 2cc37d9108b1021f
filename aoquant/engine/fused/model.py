"""A `ModelSpec` as a run of kernels. At a few tokens a plain dense layer is five of them:

norm + q, k, v  ─▶  RoPE + KV cache + attention  ─▶  o + residual  ─▶  norm + gate, up + SiLU  ─▶  down + residual
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine.fused import mlp
from aoquant.engine.fused.inputs import Inputs
from aoquant.engine.fused.kv_cache import MIXERS, KvCache
from aoquant.engine.spec import LatentAttention, ModelSpec, Moe
from aoquant.kernels.cuda.gemm.packing import TILE_N
from aoquant.kernels.cuda.norm.rms_norm import Residual, add_rms_norm
from aoquant.nn.tensor import QuantTensor

_ANY_WEIGHT = Spec(Scheme("int8"), TILE_N, 128, torch.float32)


def why_not(model: nn.Module, spec: ModelSpec, fp8_kv: bool = False) -> str | None:
    """Why `FusedModel` cannot stand in for this model, which is on one device. None if it can.

    All ranks of a split model must get the same answer, so nothing here depends on the size of a slice.
    """
    if reason := kernels.objection(kernels.named("marlin"), _ANY_WEIGHT, spec.device, spec.dtype):
        return reason
    return why_not_layers(spec, fp8_kv) or _why_not_weights(model, spec)


def why_not_layers(spec: ModelSpec, fp8_kv: bool = False) -> str | None:
    """The part of `why_not` that the config decides, and so needs no weights and no GPU."""
    for layer in spec.layers:
        if reason := MIXERS[type(layer.mixer)].why_not(layer.mixer) or mlp.why_not(layer):
            return reason
        if fp8_kv and isinstance(layer.mixer, LatentAttention):
            return "latent attention has no fp8 KV cache"
        if layer.per_layer_input and layer.per_layer_input.gate.weight.shape[0] % 8:
            return "it needs per-layer inputs of a size that 8 divides"
    return None


def _why_not_weights(model: nn.Module, spec: ModelSpec) -> str | None:
    experts = [layer.mlp.experts for layer in spec.layers if isinstance(layer.mlp, Moe)]
    stacks = {id(weight) for each in experts for weight in each.parameters() if weight.ndim == 3}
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
        self._spec, self._kinds = spec, [place.kind for place in cache.places]
        shared = {cls: MIXERS[cls].Kernels(spec.like) for cls in {type(layer.mixer) for layer in spec.layers}}
        self._mixers = []
        for number, (layer, kind) in enumerate(zip(spec.layers, self._kinds, strict=True)):
            cls, options = type(layer.mixer), {} if kind is None else {"fp8": cache.fp8}
            self._mixers.append(MIXERS[cls].Mixer(layer.mixer, shared[cls], cache.offset(number), **options))
        workspaces = mlp.Kernels(spec.like)
        self._rests = [mlp.Rest(layer, workspaces) for layer in spec.layers]
        self.may_wait = any(rest.may_wait for rest in self._rests)
        embed = spec.embed
        self._plain_table = type(embed) is nn.Embedding and type(embed.weight) is nn.Parameter and not embed.max_norm
        self._aliases = _id_table(spec) if spec.id_aliases else None

    def __call__(self, inputs: Inputs) -> Tensor:
        """The final norm's output. For a step that is all padding, a call changes nothing."""
        spec, shape, ids = self._spec, inputs.shape, inputs.ids if self._aliases is None else self._aliases[inputs.ids]
        x = self._embed(ids, inputs.embeds)
        residual, per_layer_inputs = Residual(x), self._per_layer_inputs(ids, x)
        for number, (layer, kind) in enumerate(zip(spec.layers, self._kinds, strict=True)):
            tables = (inputs.runs, shape.num_seqs) if kind is None else inputs.attention[kind]
            residual, mixed = self._mixers[number](residual, layer.mixer_norm, *tables, drafts=shape.drafts)
            residual = self._rests[number](residual, mixed, per_layer_inputs[number])
        return add_rms_norm(residual, spec.norm)[1]

    def _embed(self, ids: Tensor, replaced: tuple[Tensor, Tensor] | None) -> Tensor:
        # torch's embedding kernel takes a few ids in turn, so from two of them indexing is faster.
        embed, scale = self._spec.embed, self._spec.embed_scale
        x = (embed.weight[ids] if self._plain_table and len(ids) > 1 else embed(ids)).contiguous()
        if replaced:
            x.index_copy_(0, *replaced)
        return x if scale == 1 else x.mul_(scale)

    def _per_layer_inputs(self, ids: Tensor, x: Tensor) -> Sequence[Tensor | None]:
        own, layers = self._spec.per_layer_table, len(self._spec.layers)
        if own is None:
            return [None] * layers
        assert own.norm.weight is not None
        projected = (own.projection(x) * own.projection_scale).view(-1, len(own.norm.weight))
        _, normed = add_rms_norm(Residual(projected), own.norm)
        mixed = (normed.view(len(x), -1) + own.table(ids)) * own.scale
        return mixed.view(len(x), -1, normed.shape[1]).transpose(0, 1).contiguous().unbind()


def _id_table(spec: ModelSpec) -> Tensor:
    """For each id, the one whose rows the embedding tables give for it."""
    table = torch.arange(len(spec.head.weight), device=spec.device)
    for token, other in spec.id_aliases:
        table[token : token + 1] = other
    return table
