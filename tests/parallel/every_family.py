"""Splitting a tiny model of each of transformers' causal families that has a `tp_plan`."""

import copy
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from aoquant import shard
from tests.checkpoint.checkpoints import assert_close
from tests.tiny_models import outputs

_SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_attention_heads", "num_hidden_layers"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "moe_k"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "eos_token_id"), 1),
    **dict.fromkeys(("mamba_chunk_size", "mamba_d_state", "chunk_size"), 8),
    **{"head_dim": 32, "vocab_size": 160, "vocab_size_per_layer_input": 160, "pad_token_id": 0},
}


def names():
    planned = (name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name in transformers.CONFIG_MAPPING)
    return [name for name in planned if transformers.CONFIG_MAPPING[name].base_model_tp_plan]


def _tiny(name):
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for key, size in _SIZES.items() if key in defaults}
    if "kv_lora_rank" in sizes:
        sizes = {key: size for key, size in sizes.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(name, **sizes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 50e6:
            raise ValueError("its sizes have other names")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # norms of ones and biases of zeros would hide faults
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def outcome(group, name):
    """What became of the family. It fails if the model is split and then gives other logits or tokens."""
    try:
        whole = _tiny(name)
        ids = torch.arange(5, 12)[None]
        expected, tokens = outputs(whole), whole.generate(ids, max_new_tokens=3, do_sample=False)
        assert expected.isfinite().all()
    except Exception as error:
        return "no tiny model", repr(error)[:200]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            part = shard(copy.deepcopy(whole), group)
        except ValueError as error:
            return "refused", str(error)
    assert part.num_parameters() < whole.num_parameters()
    assert_close(outputs(part), expected)
    assert torch.equal(part.generate(ids, max_new_tokens=3, do_sample=False), tokens)
    kept = [str(warning.message) for warning in caught if "must be replicated" in str(warning.message)]
    return "partly split" if kept else "split", " ".join(kept)
