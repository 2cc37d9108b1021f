"""transformers' private names, with accelerate's, and tests for its classes and hooks. This imports neither library.

Our quantizer also overrides `HfQuantizer._process_model_before_weight_loading`.
"""

import sys
from operator import attrgetter
from typing import Any

from torch import nn

# Of a model
ignored_on_save, dtype_plan = attrgetter("_keys_to_ignore_on_save"), attrgetter("_get_dtype_plan")
ignored_if_missing = attrgetter("_keys_to_ignore_on_load_missing")
ignored_if_unexpected = attrgetter("_keys_to_ignore_on_load_unexpected")
can_compile_fullgraph = attrgetter("_can_compile_fullgraph")
uses_default_cache = attrgetter("_supports_default_dynamic_cache")
KEEP_IN_FP32 = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
WEIGHT_CONVERSIONS, HAS_ADAPTERS = "_weight_conversions", "_hf_peft_config_loaded"
FINALIZE_LOADING, PREPARE_POSITION_IDS = "_finalize_model_loading", "_prepare_position_ids_for_generation"
SAMPLE, LOOP_STEPS = "_sample", ("_update_model_kwargs_for_generation", "_prefill")  # generate's loop, and its parts
prepare_special_tokens = attrgetter("_prepare_special_tokens")
get_logits_processor, get_stopping_criteria = attrgetter("_get_logits_processor"), attrgetter("_get_stopping_criteria")
# Of the generation config and the KV cache that `generate` has prepared
pad_token_tensor, IS_USER_DEFINED = attrgetter("_pad_token_tensor"), "_is_user_defined"
# Of a module
IS_INITIALIZED, APPLY_POST_EXPERT_NORM, APPLY_GATE = "_is_hf_initialized", "_apply_post_expert_norm", "_apply_gate"
ACCELERATE_HOOK, ACCELERATE_FORWARD = "_hf_hook", "_old_forward"
# Of a config. Setting a stored backend skips the property's checks, and leaves the sub-configs alone.
ATTENTION, STORED_ATTENTION = "_attn_implementation", "_attn_implementation_internal"
EXPERTS, STORED_EXPERTS = "_experts_implementation", "_experts_implementation_internal"
COMMIT_HASH, READ_CONFIG = "_commit_hash", "_dict_from_json_file"


def is_silu(activation: Any) -> bool:
    theirs = getattr(sys.modules.get("transformers.activations"), "SiLUActivation", None)
    return activation is nn.functional.silu or type(activation) is nn.SiLU or type(activation) is theirs


def is_gelu_tanh(activation: Any) -> bool:
    theirs = getattr(sys.modules.get("transformers.activations"), "GELUTanh", None)
    return type(activation) is theirs or (type(activation) is nn.GELU and activation.approximate == "tanh")


def has_default_gate(experts: Any) -> bool:
    default = getattr(sys.modules.get("transformers.integrations.moe"), "_default_apply_gate", None)
    return APPLY_GATE not in experts.__dict__ and type(experts)._apply_gate is default


def follows_convention(cls: type[nn.Module]) -> bool:
    """Whether the class's forward is the one that `use_experts_implementation` supplies, which any backend may replace.

    The flags alone do not tell: a subclass inherits them, and may do more in a forward of its own.
    """
    code = getattr(cls.forward, "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def is_from_transformers(thing: object, within: str = "") -> bool:
    """Whether a class or a hook is defined in transformers, or in its module `within`. Its hooks have no type."""
    return str(getattr(thing, "__module__", "")).startswith(f"transformers.{within}")


def is_idle_hook(hook: object) -> bool:
    """Whether it is one of those that act only while hidden states or attentions are asked for."""
    return is_from_transformers(hook, "utils.output_capturing")


def is_masked_lm(model: object) -> bool:
    return type(model).__name__.endswith("MaskedLM")  # they share no base class
