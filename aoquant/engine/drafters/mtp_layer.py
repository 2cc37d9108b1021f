"""A checkpoint's multi-token prediction (MTP) layer, which transformers' classes do not load, as a model of one layer.

It is read from the folder that the model came from, shares the model's embedding and head, and is quantized like it.
"""

from __future__ import annotations

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from aoquant.engine.families.reader import decoder_of
from aoquant.engine.settings import UnsupportedError
from aoquant.models.origin import Origin, source_folder
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.apply import apply_quant
from aoquant.utils.wording import some

# A checkpoint's modules, and what they are in an `MtpLayer`. The first that matches counts. {n} is the model's layers.
_QWEN = {
    "mtp.fc": "input.projection",
    "mtp.pre_fc_norm_embedding": "input.embedding_norm",
    "mtp.pre_fc_norm_hidden": "input.hidden_norm",
    "mtp.norm": "lm.model.norm",
    "mtp.layers.0": "lm.model.layers.0",
}
_DEEPSEEK = {
    "model.layers.{n}.eh_proj": "input.projection",
    "model.layers.{n}.enorm": "input.embedding_norm",
    "model.layers.{n}.hnorm": "input.hidden_norm",
    "model.layers.{n}.shared_head.norm": "lm.model.norm",
    "model.layers.{n}.shared_head": "",  # copies of the model's own
    "model.layers.{n}.embed_tokens": "",
    "model.layers.{n}": "lm.model.layers.0",
}
_LAYOUTS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
}
# Of these, whichever the config has. The layer attends to everything, and has experts if the model has any.
_ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]}
_ONE_LAYER |= {"first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1}
_NO_TABLES = {"vocab_size": 1, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class MtpInput(nn.Module):
    """What the layer has in place of an embedding. `hidden` holds a hidden state for each id."""

    embed: nn.Module
    hidden: Tensor

    def __init__(self, norm: type[Any], size: int, eps: float) -> None:
        super().__init__()
        self.embedding_norm, self.hidden_norm = norm(size, eps=eps), norm(size, eps=eps)
        self.projection = nn.Linear(2 * size, size, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        halves = self.embedding_norm(self.embed(ids)), self.hidden_norm(self.hidden[: len(ids)])
        return self.projection(torch.cat(halves, 1))


class MtpLayer(nn.Module):
    """`lm` is a causal model of the one layer. Until `fill`, the weights are on the meta device."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        decoder = decoder_of(model)
        config = copy.deepcopy(decoder.config)
        vars(config).update({name: value for name, value in _ONE_LAYER.items() if name in vars(config)} | _NO_TABLES)
        vars(config).pop("quantization_config", None)
        with init_empty_weights(include_buffers=False):
            self.lm: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
            self.input = MtpInput(type(decoder.norm), config.hidden_size, config.rms_norm_eps).to(model.dtype)
        self.lm.model.embed_tokens = self.lm.lm_head = None
        self.eval()

    def fill(self, model: Any, tensors: Mapping[str, Tensor]) -> None:
        expected, decoder = self.state_dict(), decoder_of(model)
        wanted, found = ({(name, each.shape) for name, each in own.items()} for own in (expected, tensors))
        if odd := sorted({name for name, _ in wanted ^ found}):
            raise UnsupportedError(f"the checkpoint's MTP layer does not fit the model at {some(odd)}")
        own = {name: tensors[name].to(model.device, _dtype(name, model.dtype)) for name in expected}
        self.load_state_dict(own, assign=True)
        self.to(model.device).requires_grad_(False)
        weights = [weight for weight in decoder.layers.parameters() if isinstance(weight, QuantTensor)]
        for scheme, _ in Counter(str(weight.spec.scheme) for weight in weights).most_common(1):
            apply_quant(self.lm, scheme, fast_generate=False)
        self.input.embed = self.lm.model.embed_tokens = decoder.embed_tokens
        self.lm.lm_head, self.lm.config.vocab_size = model.lm_head, decoder.config.vocab_size


def load(model: Any) -> MtpLayer:
    """Raises `UnsupportedError`, with the reason, if there is none to load."""
    tensors = read_tensors(model)
    layer = MtpLayer(model)
    layer.fill(model, tensors)
    return layer


def read_tensors(model: Any) -> dict[str, Tensor]:
    """The layer's float tensors, by their names in an `MtpLayer`."""
    config = decoder_of(model).config
    if config.model_type not in _LAYOUTS:
        raise UnsupportedError(f"the engine knows no MTP layer of {config.model_type} models")
    if (origin := Origin.open(model, source_folder(model, offline=True))) is None:
        raise UnsupportedError("the MTP layer is read from the model's safetensors files, which were not found")
    layout = {old.format(n=config.num_hidden_layers): new for old, new in _LAYOUTS[config.model_type].items()}
    tensors: dict[str, Tensor] = {}
    for module, keys, quantized in origin.unused():
        prefix = next((old for old in layout if f"{module}.".startswith(f"{old}.")), None)
        if prefix and layout[prefix]:
            name = layout[prefix] + module.removeprefix(prefix)
            floats = {suffix: key for suffix, key in keys.items() if suffix == "bias" or not quantized}
            tensors |= {f"{name}.{suffix}": origin.files.read(key) for suffix, key in floats.items()}
            if quantized:
                tensors[f"{name}.weight"] = origin.weight(module, keys).dequantize(model.dtype)
    if not tensors:
        raise UnsupportedError(f"the checkpoint in {origin.folder} has no MTP layer")
    return _stack_experts(tensors)


def _stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Most checkpoints store each expert's three matrices apart."""
    found: defaultdict[str, defaultdict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_EXPERT.fullmatch, list(tensors))):
        found[match[1]][int(match[2])][match[3]] = tensors.pop(match[0])
    for module, by_index in found.items():
        experts = [by_index[index] for index in sorted(by_index) if len(by_index[index]) == 3]
        tensors[f"{module}.gate_up_proj"] = torch.stack([torch.cat([each["gate"], each["up"]]) for each in experts])
        tensors[f"{module}.down_proj"] = torch.stack([each["down"] for each in experts])
    return tensors


def _dtype(name: str, usual: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith("e_score_correction_bias") else usual
