"""The transformers class that a checkpoint is for, also where its config spells the name otherwise."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from aoquant.hub import repo
from aoquant.hub.tensor_files import CheckpointError

_GENERATIVE = re.compile(r"ForCausalLM|ForConditionalGeneration|LMHead|ForGeneration|ForChat", re.IGNORECASE)


def model_class(config: Any, folder: Path, trusted: bool) -> Any:
    architecture = str((config.architectures or [""])[0])
    has_pooling = any(str(module.get("type")).endswith("Pooling") for module in repo.modules(folder))
    remote = {auto: path for auto, path in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    if has_pooling and not architecture.endswith("EncoderModel"):
        return transformers.AutoModel
    if trusted and remote:
        return getattr(transformers, max(remote, key=lambda auto: (remote[auto].endswith(f".{architecture}"), auto)))
    for name in filter(None, (architecture, _respelled(architecture, config.model_type))):
        known = getattr(transformers, name, None)
        if isinstance(known, type) and issubclass(known, transformers.PreTrainedModel):
            return known
    guess = _default_auto_class(config)
    unknown = f"{folder / 'config.json'} has the architecture {architecture!r:.80}, which transformers does not have"
    remedy = "Give model_class=, or trust_remote_code if the checkpoint brings its own code."
    if _GENERATIVE.search(architecture):
        if guess is transformers.AutoModel:
            raise CheckpointError(f"{unknown}, and no class for {config.model_type} has an output head. {remedy}")
    elif "For" in architecture:
        warnings.warn(f"{unknown}, so it is loaded by {guess.__name__}, without its own head. {remedy}", stacklevel=4)
    return guess


def _respelled(architecture: str, model_type: str) -> str | None:
    """The model type's class of that name but for case and underscores, or else its one class for that task."""
    tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    entries = [table[model_type] for table in tables if model_type in table]
    names = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
    same = {name for name in names if name.replace("_", "").lower() == architecture.replace("_", "").lower()}
    if not same and (task := re.search(r"For[A-Z]\w*$", architecture)):
        same = {name for name in names if name.endswith(task[0])}
    return same.pop() if len(same) == 1 else None


def _default_auto_class(config: Any) -> Any:
    kind = type(config)
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel
