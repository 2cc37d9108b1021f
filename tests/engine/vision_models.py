"""Tiny vision-language models, and prompts with images as their processors give them."""

import copy
import inspect

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IMAGE, VIDEO, AUDIO = 157, 158, 159
IMAGE_TOKENS = 16

_TEXT = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_QWEN = _TEXT | {"layer_types": ["linear_attention", "full_attention"]}
_QWEN |= {"rope_parameters": _ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
_QWEN_TOWER |= {"out_hidden_size": 128, "num_position_embeddings": 16, "initializer_range": 0.1}
_QWEN_MEDIA = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE, "video_token_id": VIDEO}

# An image is longer than the window, and the last layer reads what the others made of it.
_GEMMA = _TEXT | {"num_hidden_layers": 3, "sliding_window": 12}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_GEMMA_4 = {"global_head_dim": 64, "hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 160}
_GEMMA_4_TOWER = {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 8}
_GEMMA_4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}

_CONFIGS = {
    "qwen3_5": {"text_config": _QWEN, **_QWEN_MEDIA},
    "qwen3_5_moe": {"text_config": _QWEN | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}, **_QWEN_MEDIA},
    "gemma3": {
        "text_config": _GEMMA | {"query_pre_attn_scalar": 64},
        "vision_config": _TOWER | {"image_size": 8},
        "mm_tokens_per_image": IMAGE_TOKENS,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": _GEMMA | _GEMMA_4 | {"use_bidirectional_attention": "vision"},
        "vision_config": _TOWER | _GEMMA_4_TOWER,
        "audio_config": _GEMMA_4_AUDIO | {"subsampling_conv_channels": [16, 4]},
        **{"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO},
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 16, "head_dim": 16},
        "image_token_index": IMAGE,
    },
}
FAMILIES = list(_CONFIGS)


def vision_model(family, dtype=torch.float32, device="cpu"):
    """No token ends an answer, and the towers' features are as large as the embeddings of text."""
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **copy.deepcopy(_CONFIGS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and (not parameter.any() or name.startswith(("lm_head", "model.multi_modal"))):
            torch.nn.init.normal_(parameter, std=0.1)
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and family == "gemma4":
            torch.nn.init.constant_(parameter, 0.4)  # its attention has no scale of its own
    model.lm_head.weight.data[IMAGE:] = 0  # so that no answer holds a placeholder
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    return model.to(device)


def with_media(model, *rows):
    """A batch that is padded on the left. Each row lists lengths of text, and "image", "video" or "audio"."""
    family, generator = model.config.model_type.removesuffix("_moe"), torch.Generator().manual_seed(1)
    placeholders = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}

    def part(each):
        if each in placeholders:
            return torch.full((IMAGE_TOKENS,), placeholders[each])
        return torch.randint(3, 150, (each,), generator=generator)

    ids = pad_sequence([torch.cat([part(each) for each in row]) for row in rows], True, 0, "left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if family != "mistral3":
        name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids - IMAGE + 1).clamp(min=0)
    for kind in placeholders:
        if count := sum(row.count(kind) for row in rows):
            inputs |= _features(model, family, kind, count)
    return {
        name: each.to(model.device, model.dtype if each.is_floating_point() else None) for name, each in inputs.items()
    }


def _features(model, family, kind, count):
    pixels = "pixel_values_videos" if kind == "video" else "pixel_values"
    if family == "qwen3_5":
        return {pixels: torch.randn(count * 64, 24), f"{kind}_grid_thw": torch.tensor([[1, 4, 16]] * count)}
    if family == "gemma3":
        return {pixels: torch.randn(count, 3, 8, 8)}
    if family == "mistral3":
        return {pixels: torch.randn(count, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]] * count)}
    if kind == "audio":
        return {"input_features": torch.randn(count, 64, 16), "input_features_mask": torch.ones(count, 64).bool()}
    places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).repeat(count, 1, 1)
    found = {pixels: torch.rand(count, 64, 12), f"{kind}_position_ids": places}
    if kind == "image":
        return found
    if "num_frames_per_video" in inspect.signature(model.forward).parameters:
        return found | {"num_frames_per_video": torch.ones(count, dtype=torch.long)}
    return {name: each[:, None] for name, each in found.items()}
