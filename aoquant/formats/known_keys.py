"""The quantization config keys that are safe to ignore: they change no weight, or the tensors are checked instead.

Each table gives a key's harmless values, or `ANY`. A key that is neither read nor harmless gets a warning.
"""

from __future__ import annotations

from collections.abc import Mapping

Harmless = Mapping[str, tuple[str, ...]]
ANY: tuple[str, ...] = ()


def _any(names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), ANY)


_PROVENANCE = _any("method meta producer provider model_name_or_path model_file_base_name autoround_version")
# A module is quantized if its tensors are.
_SKIP_LISTS = _any(
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules lm_head block_name_to_quantize "
    "modules_in_block_to_quantize inside_layer_modules quant_block_list to_quant_block_names supported_types"
)
_OTHER_ENGINES = _any(
    "backend dequantize run_compressed use_optimized_inference use_cuda_fp16 use_exllama disable_exllama use_marlin "
    "exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse"
)
COMMON: Harmless = _PROVENANCE | _SKIP_LISTS | _OTHER_ENGINES

# The calibration settings of AutoGPTQ, Optimum, GPTQModel and AutoRound
_CALIBRATION = _any(
    "damp_percent damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse v2 v2_alpha dataset "
    "tokenizer batch_size pad_token_id model_seqlen cache_block_outputs module_name_preceding_first_block "
    "amp iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps low_gpu_mem_usage scale_dtype "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input"
)
_AUTO_ROUND = _any("act_data_type act_dynamic act_group_size act_sym") | {
    "data_type": ("int", "int_sym", "int_asym", "<class 'int'>")
}
GPTQ: Harmless = _CALIBRATION | _AUTO_ROUND | _any("checkpoint_format format")
AUTO_ROUND: Harmless = {
    **GPTQ,
    **_any("act_bits regex_config static_attention_dtype static_attention_granularity static_kv_granularity"),
}
AWQ: Harmless = {**GPTQ, "sym": ANY, "desc_act": ("false",)}
FP8: Harmless = {
    **_any("activation_scale_ub weight_per_tensor act_per_tensor"),
    "is_checkpoint_fp8_serialized": ("true",),
    "bits": ("8",),
    "group_size": ("-1",),
    "desc_act": ("false",),
    "sym": ("true",),
    "pack_dtype": ANY,
    "checkpoint_format": ("fp8", "float8_e4m3fn"),
    "scale_fmt": ("float", "float32", "ue8m0"),
}
MODELOPT: Harmless = {
    **_any("config_groups group_size quant_library quantized_layers"),
    **_any("kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"),
    "has_zero_point": ("false",),
    "pre_quant_scale": ("false",),
}
BITSANDBYTES: Harmless = _any(
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage "
    "bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight "
    "llm_int8_skip_modules llm_int8_threshold"
)
# Each tensor's own description is followed instead.
TORCHAO: Harmless = _any("quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights")
COMPRESSED_TENSORS: Harmless = _any("quant_method format version quantization_status global_compression_ratio")
_OBSERVED = _any("observer observer_kwargs scale_dtype zp_dtype")
WEIGHTS: Harmless = _OBSERVED | {"dynamic": ("false",)}
ACTIVATIONS: Harmless = _OBSERVED | _any("group_size block_structure actorder")
