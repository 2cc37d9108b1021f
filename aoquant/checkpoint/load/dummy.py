"""The dummy load format: models with random weights, which run as fast as real ones and need no download."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from aoquant import formats
from aoquant.core.scheme import parse
from aoquant.hub.model_config import read_config
from aoquant.hub.repo import locate, require_config
from aoquant.models import shapes
from aoquant.nn import layer
from aoquant.parallel.rank_plan import RankPlan
from aoquant.quantize.apply import warn_of_gaps
from aoquant.quantize.selection import require_some, select
from aoquant.quantize.torchao_config import quantize


def find_config(name: str, *, dummy: bool, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """A folder's or hub model's config. For a `dummy`, a built-in shape comes before the hub."""
    if dummy and not os.path.isdir(os.path.expanduser(name)) and (shape := shapes.find(name)):
        return transformers.AutoConfig.for_model(**shape, dtype=torch.bfloat16)
    try:
        folder = locate(name, code=trust_remote_code, revision=revision)
    except OSError as error:
        raise OSError(
            f"{error} With --load-format dummy these need no download: {', '.join(shapes.SHAPES)}."
        ) from error
    require_config(name, folder)
    if dummy and formats.detect(folder):
        raise ValueError(
            f"{name} is a quantized checkpoint. For random weights, name a float model and a config string."
        )
    return read_config(folder, trust_remote_code, {})[0]


def random_model(
    config: Any,
    string: str | None,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    kernel: str | None = None,
    trust_remote_code: bool = False,
    ep_size: int | None = None,
) -> Any:
    """A causal LM whose random weights are quantized one by one, so that its float form never has to fit in memory.

    With an `ep_size` it is sharded across all ranks, and this process keeps its own shards.
    """
    takes_images = (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    )
    auto_class = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    with init_empty_weights(include_buffers=False):
        model: Any = auto_class.from_config(
            config, dtype=dtype or config.dtype or torch.bfloat16, trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    chosen = {}
    if scheme := parse(string):
        require_some(choices := select(model, scheme))
        warn_of_gaps(choices)
        chosen = {choice.site.name: choice.site for choice in choices if choice.scheme}

    share = None if ep_size is None else RankPlan(model, torch.distributed.group.WORLD, ep_size)
    generator = torch.Generator(device).manual_seed(0)
    parameters: dict[int, Any] = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        site = chosen.get(name)
        if id(empty) not in parameters:
            values = _random_values(name, empty, generator)
            if share and name in share.cuts:
                values = share.cuts[name].floats(values, [])
            values = quantize(values, scheme, transposed=site.transposed, kernel=kernel) if site and scheme else values
            parameters[id(empty)] = nn.Parameter(values, requires_grad=False)
        path, _, parameter = name.rpartition(".")
        (layer.install if site else setattr)(model.get_submodule(path), parameter, parameters[id(empty)])
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    if share:
        share.connect()
    return model.eval()


def _random_values(name: str, empty: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.empty_like(empty, device=generator.device, requires_grad=False)
    if values.ndim < 2 and not name.endswith("bias"):
        return values.fill_(1)
    return values.uniform_(-0.035, 0.035, generator=generator)  # a standard deviation of 0.02
