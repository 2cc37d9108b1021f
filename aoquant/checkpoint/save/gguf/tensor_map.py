"""What each of a decoder's parameters becomes in a GGUF file: its names, and the order of its rows and columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from aoquant.checkpoint.save.gguf.architectures import Architecture, full_rope, require

_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_MLP = ("gate", "up", "down")
_MODULES = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in _MLP},
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in _MLP},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_PARAMETERS = {
    "experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_FLOAT32_MATRICES = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")


class Part(NamedTuple):
    """One tensor of the file, made from one parameter. A vector's values count as its rows."""

    name: str
    rows: Tensor | None = None
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None  # of its float32 values
    float32: bool = False  # llama.cpp wants it so, unless it is quantized


class TensorMap:
    def __init__(self, decoder: Any, architecture: Architecture) -> None:
        self._config, self._layers, self._architecture = decoder.config, decoder.layers, architecture

    def parts(self, name: str, shape: torch.Size) -> list[Part]:
        """`name` is the parameter's within the decoder, or "lm_head.weight"."""
        if not name.startswith("layers."):
            module, _, kind = name.rpartition(".")
            require(module in _OUTSIDE_LAYERS and kind == "weight", f"it has a tensor {name}")
            require((module, self._architecture.name) != ("lm_head", "gemma2"), "its head is not tied to its table")
            return [self._part(f"{_OUTSIDE_LAYERS[module]}.weight", shape)]
        _, index, own = name.replace("mlp.experts.", "experts.").split(".", 2)
        parts = self._layer_parts(self._layers[int(index)], own, shape)
        require(parts, f"it has a tensor {name}")
        return [part._replace(name=f"blk.{index}.{part.name}") for part in parts]

    def rope_factors(self, head_dim: int) -> Tensor | None:
        """What the plain frequencies are divided by, for the kinds of RoPE that llama.cpp does not compute."""
        config, rope = self._config, full_rope(self._config)
        plain = rope["rope_theta"] ** (-torch.arange(0, head_dim, 2) / head_dim)
        if rope["rope_type"] == "llama3":
            return plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].cpu()
        if self._architecture.name != "gemma4":
            return None
        if rope["rope_type"] != "proportional":
            return torch.ones_like(plain)
        turning = torch.arange(len(plain)) < rope.get("partial_rotary_factor", 1) * head_dim // 2
        return torch.where(turning, float(rope.get("factor", 1)), 1e30)

    def _layer_parts(self, layer: Any, own: str, shape: torch.Size) -> list[Part]:
        module, _, kind = own.rpartition(".")
        if own == "experts.gate_up_proj":
            gate, up = torch.arange(shape[1]).chunk(2)
            return [Part("ffn_gate_exps.weight", gate), Part("ffn_up_exps.weight", up)]
        if own == "linear_attn.in_proj_qkvz.weight":
            return self._ungrouped(shape[0])
        if own in _PARAMETERS:
            return [self._part(_PARAMETERS[own], shape)]
        stem = _MODULES.get(module)
        has_own_name = self._architecture.recurrent or hasattr(layer, "pre_feedforward_layernorm")
        if stem == "post_attention_norm" and not has_own_name:
            stem = "ffn_norm"
        is_known = stem and (kind == "weight" or (kind == "bias" and stem in self._architecture.biases))
        return [self._part(f"{stem}.{kind}", shape)] if is_known else []

    def _part(self, name: str, shape: torch.Size) -> Part:
        stem, architecture = name.partition(".")[0], self._architecture
        part = Part(name, float32=len(shape) == 1 or stem in _FLOAT32_MATRICES)
        if architecture.plus_one and stem.endswith("norm") and stem != "ssm_norm":
            return part._replace(change=lambda weight: weight + 1)
        if architecture.pairs_rope and stem in ("attn_q", "attn_k"):
            half = self._layers[0].self_attn.head_dim // 2
            return part._replace(rows=torch.arange(shape[0]).view(-1, 2, half).mT.flatten())
        if stem == "ssm_a":
            part = part._replace(change=lambda logs: -logs.exp())
        if not architecture.tiles_value_heads:
            return part
        if stem in ("attn_qkv", "ssm_conv1d"):
            keys = 2 * self._config.linear_num_key_heads * self._config.linear_key_head_dim
            return part._replace(rows=torch.cat([torch.arange(keys), keys + self._tiled(shape[0] - keys)]))
        if stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return part._replace(rows=self._tiled(shape[0]))
        return part._replace(columns=self._tiled(shape[1])) if stem == "ssm_out" else part

    def _tiled(self, size: int) -> Tensor:
        """The order that takes each key head's first value head, then each one's second, and so on."""
        key_heads, value_heads = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return torch.arange(size).view(key_heads, value_heads // key_heads, -1).transpose(0, 1).flatten()

    def _ungrouped(self, size: int) -> list[Part]:
        """Qwen3-Next holds q, k, v and z for one key head after another."""
        rows, key_dim = torch.arange(size).view(self._config.linear_num_key_heads, -1), self._config.linear_key_head_dim
        values = rows.shape[1] // 2 - key_dim
        *qkv, z = (each.flatten() for each in rows.split_with_sizes([key_dim, key_dim, values, values], 1))
        return [Part("attn_qkv.weight", torch.cat(qkv)), Part("attn_gate.weight", z)]
