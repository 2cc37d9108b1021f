"""`Family`, which says how a model type differs from the others, and `Reader`, which reads what they have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from aoquant.engine.spec import Attention, GatedDelta, LatentAttention, LayerSpec, Mlp, ModelSpec, Moe, Rope, Router
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.models.hooks import is_split
from aoquant.utils.compat.transformers import has_default_gate, is_gelu_tanh, is_silu

_FIXED_ROPES = ("default", "linear", "yarn", "llama3", "proportional")  # whose frequencies no length changes


class InexpressibleError(Exception):
    """The model does something that a `ModelSpec` cannot say."""


class Family(NamedTuple):
    layer: Callable[[Reader, Any], LayerSpec]
    ends: Callable[[Reader], dict[str, Any]] | None = None  # the `ModelSpec`'s optional fields
    plus_one: bool = False  # its norms multiply by 1 + weight
    window_in_config: bool = False  # which holds for every layer; otherwise each attention module has its own
    rope_axes: int = 1
    long_rope: bool = False  # its `generate` reads a sequence again when that outgrows the short frequencies
    splits: bool = False  # it may be split over ranks


def decoder_of(model: Any) -> Any:
    """The stack of layers that reads text."""
    return getattr(model.model, "language_model", model.model)


def activation_of(function: Any) -> Activation | None:
    return Activation.SILU if is_silu(function) else Activation.GELU_TANH if is_gelu_tanh(function) else None


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise InexpressibleError(otherwise)


class Reader:
    """Reads the modules of one model, by the names that most families give them."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.decoder, self._family = model, decoder_of(model), family
        self.config = self.decoder.config
        self.layers = list(self.decoder.layers)[: self.config.num_hidden_layers]

    def model_spec(self) -> ModelSpec:
        family, decoder = self._family, self.decoder
        layers = [family.layer(self, layer) for layer in self.layers]
        ends = family.ends(self) if family.ends else {}
        head = self.model.lm_head
        return ModelSpec(decoder.embed_tokens, layers, self.norm(decoder.norm), head, is_split(self.model), **ends)

    def layer(self, module: Any, mixer: Attention | LatentAttention | GatedDelta, mlp: Mlp | Moe) -> LayerSpec:
        return LayerSpec(self.norm(module.input_layernorm), mixer, self.norm(module.post_attention_layernorm), mlp)

    def norm(self, module: Any) -> Norm:
        eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        weight = getattr(module, "weight", None)
        return Norm(None if weight is None else self._in_model_dtype(weight), eps, self._family.plus_one)

    def optional_norm(self, parent: Any, name: str) -> Norm | None:
        module = getattr(parent, name, None)
        return None if module is None else self.norm(module)

    def rope(self, layer_type: str | None = None) -> Rope:
        module = self.decoder.rotary_emb
        layer_type = layer_type if isinstance(module.rope_type, dict) else None
        kind, long_from = module.rope_type[layer_type] if layer_type else module.rope_type, 0
        if kind == "longrope" and self._family.long_rope:
            long_from = self.config.rope_parameters["original_max_position_embeddings"]
            same = long_from == self.config.original_max_position_embeddings
            require(same, "the config has two values of original_max_position_embeddings")
        else:
            require(kind in _FIXED_ROPES, f"the model's rotary frequencies ({kind}) may change with the length")
        frequencies = getattr(module, f"{layer_type}_inv_freq" if layer_type else "inv_freq")
        return Rope(module, 2 * len(frequencies), layer_type, long_from=long_from, axes=self._family.rope_axes)

    def attention(self, module: Any) -> Attention:
        head_dim, names = module.head_dim, ("qkv_proj", "q_proj", "k_proj", "v_proj")
        # The weights tell the number of heads, since a rank of a split model has fewer than the config.
        num_heads = module.o_proj.weight.shape[1] // head_dim
        return Attention(
            qkv=tuple(layer for name in names if (layer := getattr(module, name, None)) is not None),
            output=module.o_proj,
            num_heads=num_heads,
            num_kv_heads=self._num_kv_heads(module, num_heads),
            head_dim=head_dim,
            scale=module.scaling,
            rope=self.rope(getattr(module, "layer_type", None)),
            window=getattr(self.config if self._family.window_in_config else module, "sliding_window", None) or 0,
            q_norm=self.optional_norm(module, "q_norm"),
            k_norm=self.optional_norm(module, "k_norm"),
            v_norm=self.optional_norm(module, "v_norm"),
        )

    def activation(self, function: Any) -> Activation:
        if (activation := activation_of(function)) is None:
            raise InexpressibleError(f"the engine gates by SiLU or by tanh GELU, and not by {function}")
        return activation

    def mlp(self, module: Any) -> Mlp:
        if hasattr(module, "gate_up_proj"):
            return Mlp((module.gate_up_proj,), module.down_proj, self.activation(module.activation_fn))
        return Mlp((module.gate_proj, module.up_proj), module.down_proj, self.activation(module.act_fn))

    def moe(self, router: Router, experts: Any, **rest: Any) -> Moe:
        usual = experts.has_gate and experts.is_concatenated and has_default_gate(experts)
        require(usual and not getattr(experts, "has_post_expert_norm", False), "the experts are gated in their own way")
        return Moe(router, experts, self.activation(experts.act_fn), **rest)

    def _num_kv_heads(self, module: Any, num_heads: int) -> int:
        if (keys := getattr(module, "k_proj", None)) is not None:
            return keys.weight.shape[0] // module.head_dim
        return num_heads // module.num_key_value_groups

    def _in_model_dtype(self, weight: Tensor) -> Tensor:
        """The weight, or a copy of one that transformers keeps in float32."""
        dtype = self.decoder.embed_tokens.weight.dtype
        return weight if weight.dtype == dtype else weight.detach().to(dtype)
