"""The images, videos and sounds of a call's prompts, as each request's `Media`.

The model's own forward pass runs until it calls its language model. The arguments of that call hold all that the
engine needs: the embeddings with the towers' features in place, RoPE's positions, and the attention masks.
"""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.engine.request import Media
from aoquant.engine.settings import TYPE_IDS, UnsupportedError
from aoquant.utils.compat.torch import MODULES, own_modules
from aoquant.utils.compat.transformers import PREPARE_POSITION_IDS

_INPUTS = (
    *("pixel_values", "image_grid_thw", "image_sizes", "image_position_ids", "vision_feature_layer"),
    *("pixel_values_videos", "video_grid_thw", "video_position_ids", "num_frames_per_video"),
    *("input_features", "input_features_mask", "mm_encoder_outputs", *TYPE_IDS),
)
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
_UNDERSTOOD = ("inputs_embeds", "attention_mask", "position_ids", "per_layer_inputs")  # of the language model's inputs
_OWN_POSITIONS = "the call has position_ids of its own"


def input_names(model: Any) -> frozenset[str]:
    """The arguments by which the model takes media. A model with no tower has none."""
    if not hasattr(model.base_model, "language_model"):
        return frozenset()
    return frozenset(_INPUTS) & {*inspect.signature(model.forward).parameters, *TYPE_IDS}


def is_idle(name: str, value: Any) -> bool:
    """Whether an argument is one of those that processors and `generate` also pass with plain text."""
    if isinstance(value, Tensor):
        return name in TYPE_IDS and not value.any()
    return value is None or (name == "mm_encoder_outputs" and not value)


def read(model: Any, ids: Tensor, mask: Tensor, inputs: Mapping[str, Any]) -> list[Media | None]:
    """Each row's media, or None for a row of plain text.

    Args:
        ids: `[batch, length]` on the CPU, all within the vocabulary.
        mask: False for padding.
        inputs: The call's arguments. Only the `input_names` and `position_ids` are read.

    Raises:
        UnsupportedError: If a `Media` cannot say how the model would read a prompt.
    """
    if not (names := input_names(model)):
        return [None] * len(ids)
    given = {name: value for name, value in inputs.items() if name in names and value is not None}
    placeholders = [token for name in _PLACEHOLDERS if (token := getattr(model.config, name, None)) is not None]
    replaced = torch.isin(ids, ids.new_tensor(placeholders)) & mask
    positions = inputs.get("position_ids")
    if not replaced.any() and all(is_idle(*item) for item in given.items()):
        if positions is not None and positions.ndim == 3 and (positions != positions[0]).any():
            raise UnsupportedError(_OWN_POSITIONS)
        return [None] * len(ids)
    found = _language_model_inputs(model, ids, mask, given, positions)
    return [_media(found, row, mask[row], replaced[row], model.config.get_text_config()) for row in range(len(ids))]


class _ReachedError(Exception):
    """It ends a forward pass at the language model, and holds that call's arguments."""


def _language_model_inputs(
    model: Any, ids: Tensor, mask: Tensor, given: Mapping[str, Any], positions: Tensor | None
) -> dict[str, Any]:
    def stop(**arguments: Any) -> None:
        raise _ReachedError(arguments)

    # Copies that share every weight, so that other threads see no change in the model.
    text = copy.copy(model.base_model.language_model)
    text.forward = stop
    whole = _with_child(model, model.base_model_prefix, _with_child(model.base_model, "language_model", text))
    ids, moved = ids.to(model.device), {"attention_mask": mask.long(), **given}
    moved = {name: each.to(model.device) if isinstance(each, Tensor) else each for name, each in moved.items()}
    if positions is None:
        positions = getattr(whole, PREPARE_POSITION_IDS)(ids, moved)
    try:
        whole(input_ids=ids, position_ids=positions.to(model.device), use_cache=False, **moved)
    except _ReachedError as reached:
        found: dict[str, Any] = reached.args[0]
    else:
        raise UnsupportedError(f"{type(model).__name__} does not call its language model")
    for name, value in found.items():
        if isinstance(value, Tensor | list | tuple) and name not in (*_UNDERSTOOD, *TYPE_IDS):
            raise UnsupportedError(f"{type(model).__name__} gives its language model {name}")
    return found


def _with_child(module: nn.Module, name: str, child: nn.Module) -> Any:
    changed = copy.copy(module)
    vars(changed)[MODULES] = own_modules(module) | {name: child}
    return changed


def _media(found: Mapping[str, Any], row: int, kept: Tensor, replaced: Tensor, config: Any) -> Media | None:
    columns, replaced = kept.nonzero()[:, 0], replaced[kept]
    positions = _positions(found["position_ids"], row, columns, replaced)
    last_seen, in_full_layers = _visibility(found["attention_mask"], row, columns, config)
    spans = _spans(last_seen, replaced)
    if not (places := replaced.nonzero()[:, 0].tolist()):
        return None
    embeds = found["inputs_embeds"][row, columns[places]]
    # What else changes the keys of a run and of the text after it: its mask, its positions and the next token's.
    layout = torch.stack([last_seen, *([] if positions is None else positions)], 1)
    digests = _digests(places, embeds.cpu(), layout)
    offset = 0 if positions is None else int(positions[0, -1]) + 1 - len(columns)
    stand_in = config.pad_token_id or 0  # as Gemma 4's table for each layer is read
    return Media(places, embeds, digests, stand_in, positions, offset, spans, in_full_layers)


def _positions(given: Tensor, row: int, columns: Tensor, replaced: Tensor) -> Tensor | None:
    """A row's `[axes, tokens]` positions, or None if they just count its tokens."""
    if given.ndim < 3:
        return None
    positions = given[1:, row if given.shape[1] > 1 else 0].cpu()[:, columns]  # the first axis is for the mask
    steps = positions.diff(prepend=positions.new_full((len(positions), 1), -1))
    follows_media = torch.cat([replaced.new_zeros(1), replaced[:-1]])
    if (steps[:, ~(replaced | follows_media)] != 1).any():
        raise UnsupportedError(_OWN_POSITIONS)
    if (positions[:, -1] != positions[0, -1]).any():
        raise UnsupportedError("a prompt ends within an image, where RoPE's axes differ")
    return positions if (steps != 1).any() else None


def _visibility(masks: Any, row: int, columns: Tensor, config: Any) -> tuple[Tensor, bool]:
    """The last token that each token sees, and whether that holds in the layers with no window too."""
    by_kind = masks if isinstance(masks, Mapping) else {"full_attention": masks}
    windows = {kind: config.sliding_window if kind == "sliding_attention" else len(columns) for kind in by_kind}
    seen = {kind: _last_seen(mask, row, columns, windows[kind]) for kind, mask in by_kind.items()}
    causal = torch.arange(len(columns), device="cpu")
    full = seen.pop("full_attention", causal)
    windowed = seen.pop("sliding_attention", full)
    if not (full.equal(windowed) or full.equal(causal)) or not all(each.equal(causal) for each in seen.values()):
        raise UnsupportedError("the model masks its media differently in each kind of layer")
    return windowed, full.equal(windowed)


def _last_seen(mask: Tensor | None, row: int, columns: Tensor, window: int) -> Tensor:
    if mask is None or mask.ndim < 4:
        return torch.arange(len(columns), device="cpu")
    own, columns = mask[row if len(mask) > 1 else 0, 0], columns.to(mask.device)
    allowed = (own if own.dtype is torch.bool else own == 0)[columns][:, columns]
    last, index = len(columns) - 1 - allowed.flip(1).byte().argmax(1), torch.arange(len(columns), device=mask.device)
    if not allowed.equal((index > index[:, None] - window) & (index <= last[:, None])):
        raise UnsupportedError("the model lets an image's tokens see further back than its sliding window")
    return last.cpu()


def _spans(last_seen: Tensor, replaced: Tensor) -> tuple[range, ...]:
    spans, start = [], 0
    for last, members in groupby(last_seen.tolist()):
        span = range(start, start + len(list(members)))
        if last != span[-1] or (len(span) > 1 and not replaced[span.start : span.stop].all()):
            raise UnsupportedError("the type ids mark other tokens as media than the prompt's placeholders")
        spans += [span] * (len(span) > 1)
        start = span.stop
    return tuple(spans)


def _digests(places: list[int], embeds: Tensor, layout: Tensor) -> dict[int, bytes]:
    digests = {}
    for _, members in groupby(range(len(places)), lambda index: places[index] - index):
        run = list(members)
        first = places[run[0]]
        digest = hashlib.sha256(embeds[run[0] : run[-1] + 1].view(torch.uint8).numpy().data)
        digest.update(layout[first : first + len(run)].numpy().tobytes())
        digest.update(layout[first + len(run) : first + len(run) + 1, 1:].numpy().tobytes())
        digests[first] = digest.digest()
    return digests
