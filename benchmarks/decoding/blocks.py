"""A random model that takes the memory of about one block while it compiles, and its true size when it is timed."""

import copy

import torch
import transformers
from torch import nn

from aoquant.checkpoint.load.dummy import random_model


def alike(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = getattr(model.base_model, "layers", ())
    return len({tuple(weight.shape for weight in block.parameters()) for block in layers}) == 1


def first_block(config, device):
    """The model in bfloat16 with only its first block, and with a head that lies in the embedding's memory."""
    config, tied = copy.deepcopy(config), config.tie_word_embeddings
    config.num_hidden_layers, config.tie_word_embeddings = 1, True
    model = random_model(config, None, device, torch.bfloat16)
    if not tied:
        model.config.tie_word_embeddings, model.lm_head.weight = False, _alias(model.lm_head.weight)
    return model


def deepen(model, depth):
    """Add copies of the first block. Their float weights lie in its memory, and their quantized ones in their own."""
    layers = model.model.layers
    while len(layers) < depth:
        kept = {id(weight): _alias(weight) for weight in _floats(layers[0])}
        layers.append(copy.deepcopy(layers[0], kept | {id(model.config): model.config}))
    model.config.num_hidden_layers = depth


def separate(model):
    """Give every float weight memory of its own, and matrices new values, so that each block routes in its own way."""
    layers, generator = model.model.layers, torch.Generator(model.device).manual_seed(1)
    for weight in (*_floats(layers[1:]), model.lm_head.weight):
        weight.data = weight.data.clone()
        if weight.ndim > 1:
            weight.data.uniform_(-0.035, 0.035, generator=generator)
    found = addresses(model)
    if len(set(found)) < len(found):
        raise RuntimeError("some weights still share memory, so a cache could serve what the timing should read")


def addresses(model):
    pending, found = [*model.parameters(), *model.buffers()], []
    while pending:
        tensor = pending.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            pending += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor.numel():
            found.append(tensor.data_ptr())
    return found


def _floats(module):
    return [weight for weight in module.parameters() if type(weight) is nn.Parameter]


def _alias(weight):
    return nn.Parameter(weight.data, requires_grad=False)
