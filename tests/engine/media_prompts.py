"""Prompts with images, videos and sounds for the tiny vision-language models, as their processors give them."""

import inspect

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.engine.families.tiny import AUDIO, IMAGE, VIDEO, build

_PLACEHOLDERS = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}
_TOKENS = {"qwen3_5": 8, "gemma3": 4, "gemma4": 16, "gemma4_unified": 4, "mistral3": 4}  # of each image or sound
# Most images are longer than the window, and the last layer reads what both kinds of layer made of it.
_GEMMA = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_LAYERS = {"gemma3_vl": _GEMMA | {"sliding_window": 3}, "gemma4_vl": _GEMMA, "gemma4_unified_vl": _GEMMA}


def vision_model(name, dtype=torch.float32, **options):
    return build(name, dtype, **_LAYERS.get(name, {}), **options)


def with_media(model, *rows):
    """A batch that is padded on the left. Each row lists lengths of text, and "image", "video" or "audio"."""
    family, generator = model.config.model_type.removesuffix("_moe"), torch.Generator().manual_seed(1)

    def tokens(part):
        if part in _PLACEHOLDERS:
            return torch.full([_TOKENS[family]], _PLACEHOLDERS[part])
        return torch.randint(3, AUDIO, [part], generator=generator)

    ids = pad_sequence([torch.cat([tokens(part) for part in row]) for row in rows], True, 0, "left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if family != "mistral3":
        types = sum(number * (ids == token) for number, token in enumerate(_PLACEHOLDERS.values(), 1))
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = types
    for kind in _PLACEHOLDERS:
        if count := sum(row.count(kind) for row in rows):
            inputs |= _features(model, family, kind, count)
    dtypes = {name: model.dtype if each.is_floating_point() else None for name, each in inputs.items()}
    return {name: each.to(model.device, dtypes[name]) for name, each in inputs.items()}


def _features(model, family, kind, count):
    pixels = "pixel_values_videos" if kind == "video" else "pixel_values"
    if family == "qwen3_5":
        return {pixels: torch.randn(count * 32, 96), f"{kind}_grid_thw": torch.tensor([[1, 4, 8]] * count)}
    if family == "gemma3":
        return {pixels: torch.randn(count, 3, 16, 16)}
    if family == "mistral3":
        return {pixels: torch.randn(count, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]] * count)}
    if kind == "audio":
        return {"input_features": torch.randn(count, 64, 16), "input_features_mask": torch.ones(count, 64).bool()}
    side, width = (8, 48) if family == "gemma4" else (2, 192)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).repeat(count, 1, 1)
    found = {pixels: torch.rand(count, side**2, width), f"{kind}_position_ids": places}
    if kind == "image":
        return found
    if "num_frames_per_video" in inspect.signature(model.forward).parameters:
        return found | {"num_frames_per_video": torch.ones(count, dtype=torch.long)}
    return {name: each[:, None] for name, each in found.items()}
