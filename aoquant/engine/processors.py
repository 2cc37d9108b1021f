"""Between settings and transformers' logits processors and stopping criteria, in both directions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from aoquant.engine.driver import HostRules
from aoquant.engine.request import Sampling
from aoquant.engine.settings import HOST_OPTIONS, Settings
from aoquant.utils.compat.transformers import get_logits_processor, get_stopping_criteria, prepare_special_tokens

# The processors that the engine's sampler stands in for, in its order, each with its field of `Sampling`.
_ON_DEVICE: dict[type, str | None] = {
    transformers.RepetitionPenaltyLogitsProcessor: "repetition_penalty",
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def host_rules(model: Any, options: Mapping[str, Any], wanted: Settings, ids: Tensor, starts: list[int]) -> HostRules:
    """The processors and criteria that transformers makes of a `Decoder`'s options, for left-padded `ids`."""
    sampling, device, length = wanted.sampling, model.device, ids.shape[1]
    config = GenerationConfig()
    values = {name: options[name] for name in (*HOST_OPTIONS, "renormalize_logits") if name in options}
    values |= {"max_length": length + wanted.max_new_tokens, "num_beams": 1, "use_cache": True}
    values |= {"num_return_sequences": options.get("num_return_sequences", 1)}
    values |= {"min_new_tokens": wanted.min_new_tokens, "eos_token_id": sorted(wanted.eos_token_ids) or None}
    values |= {"do_sample": sampling.temperature > 0, "temperature": sampling.temperature, "top_k": sampling.top_k}
    values |= {"top_p": sampling.top_p, "min_p": sampling.min_p or None}
    vars(config).update(values, repetition_penalty=sampling.repetition_penalty)
    if isinstance(config.watermarking_config, dict):
        config.watermarking_config = transformers.WatermarkingConfig.from_dict(config.watermarking_config)
    prepare_special_tokens(model)(config, True, device=device)
    mask = torch.arange(length, device=device) >= torch.tensor(starts, device=device)[:, None]
    processors = get_logits_processor(model)(
        generation_config=config,
        input_ids_seq_length=length,
        encoder_input_ids=ids[:: config.num_return_sequences].to(device),
        prefix_allowed_tokens_fn=options.get("prefix_allowed_tokens_fn"),
        logits_processor=options.get("logits_processor", []),
        device=device,
        model_kwargs={"attention_mask": mask.long()},
        negative_prompt_ids=options.get("negative_prompt_ids"),
        negative_prompt_attention_mask=options.get("negative_prompt_attention_mask"),
    )
    criteria = get_stopping_criteria(model)(config, options.get("stopping_criteria", []), options.get("tokenizer"))
    kept = [
        bool(options.get("return_dict_in_generate") and options.get(name))
        for name in ("output_scores", "output_logits")
    ]
    generator = None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)
    return HostRules(processors, criteria, sampling.temperature > 0, kept[0], kept[1], generator, wanted.max_new_tokens)


def device_settings(rules: HostRules, length: int, starts: list[int]) -> Settings | None:
    """The settings with which the engine's sampler does just what `rules` do to prompts of `length`, or None."""
    kinds = [type(processor) for processor in rules.processors]
    if kinds != [kind for kind in _ON_DEVICE if kind in kinds]:
        return None
    limits = [each.max_length for each in rules.criteria if type(each) is transformers.MaxLengthCriteria]
    ends = [_ids(each) for each in rules.criteria if type(each) is transformers.EosTokenCriteria]
    if not limits or len(limits) + len(ends) < len(rules.criteria):
        return None
    eos_token_ids, fields, min_length = frozenset[int]().union(*ends), {"temperature": 1.0}, 0
    for each in rules.processors:
        name = _ON_DEVICE[type(each)]
        if name == "repetition_penalty":
            if not _ignores_just_padding(each.prompt_ignore_length, starts):
                return None
            fields[name] = each.penalty
        elif name:
            if getattr(each, "min_tokens_to_keep", 1) != 1 or getattr(each, "filter_value", -math.inf) != -math.inf:
                return None
            fields[name] = getattr(each, name)
        elif _ids(each) != eos_token_ids:
            return None
        elif isinstance(each, transformers.MinLengthLogitsProcessor):
            min_length = each.min_length
        else:
            min_length = max(min_length, each.prompt_length_to_skip + each.min_new_tokens)
    chosen: dict[str, Any] = (
        fields if rules.do_sample else {"repetition_penalty": fields.get("repetition_penalty", 1.0)}
    )
    return Settings(max(min(limits) - length, 1), max(min_length - length, 0), eos_token_ids, Sampling(**chosen))


def _ids(holder: Any) -> frozenset[int]:
    return frozenset(holder.eos_token_id.flatten().tolist())


def _ignores_just_padding(ignored: Tensor | int | None, starts: list[int]) -> bool:
    """The engine never sees padding, which some versions of transformers penalize."""
    return starts == (ignored.tolist() if isinstance(ignored, Tensor) else [ignored or 0] * len(starts))
