"""`save_pretrained` for a model with quantized weights, which transformers cannot write itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import transformers
from torch import Tensor

from aoquant.checkpoint.save.destination import has_tokenizer
from aoquant.checkpoint.save.gguf.writer import is_gguf
from aoquant.checkpoint.save.saver import SHARD_SIZE, companions, contents_of, write
from aoquant.hub import repo, text_repair
from aoquant.hub.atomic import output_path, restore
from aoquant.models.origin import source_folder
from aoquant.nn.scaled_activation import ScaledActivation
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat import patch
from aoquant.utils.compat.transformers import HAS_ADAPTERS


@functools.cache
def wrap_save_pretrained() -> None:
    """Patch `save_pretrained` for models with a `QuantTensor` or a `ScaledActivation`."""
    patch(transformers.PreTrainedModel, "save_pretrained", _wrap, "only aoquant.save can save a quantized model")


def _wrap(original: Any) -> Any:
    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        quantized = any(isinstance(parameter, QuantTensor) for parameter in self.parameters())
        quantized = quantized or _has_scaled_activations(self)
        adapters_only = getattr(self, HAS_ADAPTERS, False)
        return (_save_pretrained if quantized and not adapters_only else original)(self, *args, **kwargs)

    return save_pretrained


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    variant: str | None = None,
    *,
    save_original_format: bool = True,
    format: str | None = None,
    **_: Any,
) -> None:
    if push_to_hub or variant:
        raise ValueError("save_pretrained of a quantized model takes no variant or push_to_hub. Use model.push_to_hub.")
    if is_gguf(format):
        raise ValueError("save_pretrained writes a transformers checkpoint. Use aoquant.save(..., format='gguf').")
    if not is_main_process:
        return
    # Its callers often save a tokenizer of their own, before or after. So files that are there are kept, and the
    # model's tokenizer is written by transformers, in the very files that a later call replaces.
    folder, source, tokenizer = output_path(save_directory), source_folder(model, offline=True), None
    restore(folder)
    if source and any(map(repo.is_tokenizer_file, repo.companions(source))) and not has_tokenizer(folder):
        with suppress(ValueError, OSError, ImportError):
            readable = text_repair.view(source, ["config.json", *repo.companions(source, stages=False)])
            tokenizer = transformers.AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
    extras = {name: path for name, path in companions(source).items() if not repo.is_tokenizer_file(name)}
    contents = contents_of(model, state_dict, source)
    # Callers seldom name a format, so act-order weights are saved as GPTQ, and activation scales as AWQ.
    if format is None and any(spec.reordered for spec in contents.specs.values()):
        format = "gptq"
    elif format is None and contents.specs and _has_scaled_activations(model):
        format = "awq"
    options = {"original_names": save_original_format, "keep_companions": True}
    write(contents, folder, format, max_shard_size, extras, tokenizer, **options)


def _has_scaled_activations(model: Any) -> bool:
    return any(isinstance(module, ScaledActivation) for module in model.modules())
