"""Running a language model on token ids, whether it is a transformers model or a plain module."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from aoquant.utils.compat.transformers import is_masked_lm


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A context in which the model is in eval mode."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def predicts_tokens(model: Any) -> bool:
    """False for an embedding model. A plain module is taken to turn token ids into logits."""
    if not hasattr(model, "can_generate"):
        if hasattr(model, "encode"):
            raise TypeError(f"a {type(model).__name__} wraps a transformers model. Pass that one: model[0].auto_model.")
        return True
    if model.can_generate() and model.config.is_encoder_decoder:
        raise ValueError(f"a {type(model).__name__} has an encoder and a decoder, so plain text cannot evaluate it.")
    return bool(model.can_generate()) and not is_masked_lm(model)


def own_tokenizer(model: Any) -> Any:
    """The tokenizer in the files that the model was loaded from."""
    if getattr(model, "name_or_path", None):
        from aoquant.hub.tokenizer import load_tokenizer
        from aoquant.models.origin import folder_of

        if folder := folder_of(model):
            return load_tokenizer(str(model.name_or_path), folder)
    raise ValueError("the model was not loaded from files, so its tokenizer is unknown. Pass tokenizer=, or token ids.")


def context_limit(model_or_config: Any) -> int | None:
    """The model's maximum sequence length, or None if its config does not say."""
    config = getattr(model_or_config, "config", model_or_config)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    # With RoPE scaling, the config may give only the original length there.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        original = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def token_table(model: Any) -> nn.Embedding | None:
    if hasattr(model, "get_input_embeddings"):
        table = model.get_input_embeddings()
        return table if isinstance(table, nn.Embedding) else None
    return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def check_token_ids(ids: Tensor | list[int], vocab_size: int) -> None:
    """Refuse an id outside the embedding table. On a GPU it would not raise, but hit a device-side assert."""
    for token in ids[(ids < 0) | (ids >= vocab_size)][:1].tolist() if isinstance(ids, Tensor) else ids:
        if not 0 <= token < vocab_size:
            raise ValueError(f"token {token!s:.30} is not among the model's {vocab_size}. Is it the right tokenizer?")


def check_ids(model: nn.Module, ids: Tensor) -> None:
    if (table := token_table(model)) is not None:
        check_token_ids(ids, table.num_embeddings)


def forward(model: nn.Module, ids: Tensor, parameters: Mapping[str, Tensor] | None = None) -> Any:
    """The model's output for `[batch, length]` ids with no padding, with no KV cache. `parameters` replace its own."""
    device = next((token_table(model) or model).parameters()).device
    ids = ids if device.type == "meta" else ids.to(device)
    takes_cache = hasattr(model, "can_generate") or "use_cache" in inspect.signature(model.forward).parameters
    options = {"use_cache": False} if takes_cache and predicts_tokens(model) else {}
    return model(ids, **options) if parameters is None else functional_call(model, dict(parameters), ids, options)


def logits(model: nn.Module, ids: Tensor) -> Tensor:
    output = forward(model, ids)
    found = output if isinstance(output, Tensor) else output[0]
    if found.shape[:-1] != ids.shape:
        raise ValueError(f"the model gave shape {list(found.shape)} for ids {list(ids.shape)}, which is not logits.")
    return found


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's outermost lists of layers."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(f"{path}.".startswith(f"{name}.") for name in found):
            found |= {f"{path}.{name}": block for name, block in module.named_children()}
    return found
