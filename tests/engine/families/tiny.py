"""Tiny random transformers models of every family that the engine reads, with each of its variants.

Norms, biases, sinks, gates and scalars have random values, since their initial ones would hide a part that is left out.
The sizes suit the CUDA kernels, and groups of 32, 64 or 128.
"""

import copy

import torch
import transformers

from tests.tiny_models import VOCABULARY

WINDOW = 9
LONG_FROM = 40  # where phi3_longrope changes its frequencies
IMAGE, IMAGE_START, IMAGE_END, VIDEO, AUDIO = range(VOCABULARY - 1, VOCABULARY - 6, -1)
EXPERTS = 8

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = _ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.5}
_LONGROPE |= {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
_GROWTH = _YARN | {"original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.3}

_LOCAL_EXPERTS = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 128}
_QWEN_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 256}
_SIGMOID_EXPERTS = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SIGMOID_EXPERTS |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}

_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN3_5 = _HYBRID | {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_WINDOWS = {"head_dim": 32, "sliding_window": WINDOW, "layer_types": [_LOCAL, _GLOBAL]}
_GEMMA3 = _WINDOWS | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0}
_GEMMA4 = _WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 128}
_GEMMA4_EDGE = {"num_hidden_layers": 5, "layer_types": [_LOCAL, _GLOBAL, _LOCAL, _LOCAL, _GLOBAL]}
_GEMMA4_EDGE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EDGE |= {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": VOCABULARY}

_LATENT = _SIGMOID_EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
_LATENT |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
_DEEPSEEK = _LATENT | {"first_k_dense_replace": 1}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2.0}

# name: the model type of its text decoder, and that decoder's config beside the usual sizes
TEXT_MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": _YARN, "use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", _LOCAL_EXPERTS),
    "qwen2_moe": ("qwen2_moe", _SHARED_EXPERT),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED_EXPERT | {"linear_key_head_dim": 64}),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED_EXPERT | {"linear_value_head_dim": 64, "mlp_only_layers": [0]}),
    "gemma2": ("gemma2", _GEMMA3 | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4 | _K_EQ_V),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _K_EQ_V | _GEMMA4_MOE),
    "gemma4_edge": ("gemma4_text", _GEMMA4 | _GEMMA4_EDGE),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | _K_EQ_V),
    "gpt_oss": ("gpt_oss", _WINDOWS | _LOCAL_EXPERTS | {"head_dim": 64, "rope_parameters": _YARN}),
    "glm4_moe": ("glm4_moe", _SIGMOID_EXPERTS | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"v_head_dim": 128}),
    "minimax_m2": ("minimax_m2", _LOCAL_EXPERTS | {"head_dim": 32, "partial_rotary_factor": 0.5}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"n_group": 2, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v3_full_q": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
    "phi3_longrope": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": LONG_FROM}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _LOCAL_EXPERTS),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": _GROWTH}),
}

_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN_VL = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_VL |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
_QWEN_VL["vision_config"] = {"hidden_size": 64, "intermediate_size": 128, "depth": 1, "num_heads": 2, "patch_size": 4}
_QWEN_VL["vision_config"] |= {"out_hidden_size": 128, "num_position_embeddings": 16}
_GEMMA3_VL = {"image_token_index": IMAGE, "boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END}
_GEMMA3_VL |= {"mm_tokens_per_image": 4, "vision_config": _TOWER | {"image_size": 16}}
_GEMMA4_VL = {"image_token_id": IMAGE, "boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END}
_GEMMA4_VL |= {"video_token_id": VIDEO, "audio_token_id": AUDIO}
_GEMMA4_VL["vision_config"] = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2}
_GEMMA4_VL["vision_config"] |= {"position_embedding_size": 16}
_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 16}
_MISTRAL_VL = {"image_token_index": IMAGE, "vision_config": _TOWER | {"head_dim": 32, "image_size": 16}}

# name: its model type, the text model inside it, and the rest of its config
VISION_MODELS = {
    "qwen3_5_vl": ("qwen3_5", "qwen3_5", _QWEN_VL),
    "qwen3_5_moe_vl": ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VL),
    "gemma3_vl": ("gemma3", "gemma3", _GEMMA3_VL),
    "gemma4_vl": ("gemma4", "gemma4", _GEMMA4_VL | {"text_config": {"use_bidirectional_attention": "vision"}}),
    "gemma4_edge_vl": ("gemma4", "gemma4_edge", _GEMMA4_VL),
    "gemma4_unified_vl": ("gemma4_unified", "gemma4_unified", _GEMMA4_VL | {"vision_config": _PATCHES}),
    "ministral3_vl": ("mistral3", "ministral3", _MISTRAL_VL),
}
NAMES = [*TEXT_MODELS, *VISION_MODELS]

_ROUTERS = ("mlp.gate.weight", "router.weight", "router.proj.weight")
_OUTPUTS = ("o_proj", "out_proj", "down_proj", "per_layer_projection")


def config(name, **overrides):
    """The overrides are the text decoder's."""
    outer_type, text_name, outer = copy.deepcopy(VISION_MODELS.get(name, (None, name, {})))
    text_type, own = TEXT_MODELS[text_name]
    text = copy.deepcopy(_SIZES | own | outer.pop("text_config", {}) | overrides)
    if outer_type is None:
        return transformers.AutoConfig.for_model(text_type, **text)
    return transformers.AutoConfig.for_model(outer_type, text_config=text | {"model_type": text_type}, **outer)


@torch.no_grad()
def build(name, dtype=torch.float32, *, steady=False, seed=0, **overrides):
    """A model on the CPU, in eval mode, in which no token ends an answer. With `steady`, no rounding tips a router."""
    auto = transformers.AutoModelForImageTextToText if name in VISION_MODELS else transformers.AutoModelForCausalLM
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = auto.from_config(config(name, **overrides), dtype=dtype).eval()
        decoder = getattr(model.model, "language_model", model.model)
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.1)
        plus_one = not decoder.norm.weight.any()
        _randomize(decoder, plus_one)
        if steady:
            _steady_routers(decoder, plus_one)
    model.generation_config.eos_token_id = None
    return model


def _randomize(decoder, plus_one):
    for name, weight in decoder.state_dict().items():
        if "norm" in name or name.endswith(("scale", "scalar")):
            weight.uniform_(0.7, 1.3)
            if name == "norm.weight":  # or a tied head would repeat the token that it has read
                weight *= torch.randn_like(weight).sign()
            if "q_norm" in name and "gemma4" in decoder.config.model_type:  # whose scores are not scaled
                weight *= 0.25
            weight -= float(plus_one and "linear_attn" not in name)
        elif name.endswith("A_log"):  # slow enough for the state to remember many tokens
            weight.uniform_(0.02, 0.4).log_()
        elif name.endswith(("dt_bias", "sinks", "router.bias", "conv1d.weight")):
            weight.normal_(std=0.7)
        elif name.endswith("bias"):
            weight.normal_(std=0.2)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")) and decoder.config.model_type == "gpt_oss":
            weight *= 4 if name.endswith("gate_up_proj") else 0.1  # far enough for the clamp


def _steady_routers(decoder, plus_one):
    """The routers read only the stream's first columns, which hold well-spaced values and which no layer writes.

    One half of those values has the best of all, and the other has the best two by their sum. Biases are decisive.
    """
    hidden_size, transposed = decoder.config.hidden_size, decoder.config.model_type == "gpt_oss"
    for name, weight in decoder.state_dict().items():
        layer = name.removesuffix(".weight").removesuffix(".bias")
        if ("norm" in name or name.endswith("router.scale")) and len(weight) == hidden_size:
            weight[:EXPERTS] = 1 - (plus_one and "linear_attn" not in name)
        elif name.endswith(("experts.down_proj", "experts.down_proj_bias")):
            weight.narrow(-1 if transposed else 1, 0, EXPERTS).zero_()
        elif layer.endswith(_OUTPUTS):
            weight[:EXPERTS] = 0
        elif name.endswith(_ROUTERS):
            weight.copy_(torch.eye(*weight.shape))[EXPERTS:] = 0
            weight *= hidden_size**0.5 if name.endswith("proj.weight") else 1
        elif name.endswith(("correction_bias", "router.bias")):
            weight.zero_()[1::4] = 2 if name.endswith("correction_bias") else -30
    table = decoder.embed_tokens.weight
    halves = torch.tensor([[6, 5.5, 5, 4.5], [7, 1, 0.5, 0]])[torch.rand(len(table), 2).argsort()]
    table[:, :EXPERTS] = 0.05 * halves.gather(2, torch.rand(halves.shape).argsort()).flatten(1)
