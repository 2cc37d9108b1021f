"""Models and prompts whose greedy answers show a wrong position, mask or cache."""

import torch

from tests.tiny_models import tiny, tokens


def lively(family, dtype=torch.float32, **config):
    """With the usual small weights a tiny model repeats one token, whatever came before. No token ends an answer."""
    model = tiny(family, dtype, initializer_range=0.2, **config)
    model.generation_config.eos_token_id = None
    return model


def padded(length=13, device="cpu"):
    """Three prompts of different lengths, as a tokenizer gives them."""
    mask = (torch.arange(length) >= torch.tensor([[5], [0], [2]])).long()
    return {"input_ids": (tokens(3, length) * mask).to(device), "attention_mask": mask.to(device)}


def assert_as_transformers(decoder, model, inputs=None, count=8, **options):
    inputs = inputs or padded(device=model.device)
    found = decoder.generate(**inputs, max_new_tokens=count, **options)
    assert found.tolist() == model.generate(**inputs, max_new_tokens=count, **options).tolist()
    return found


def drain(engine, requests, staggered=False):
    """Runs the requests to their ends. If `staggered`, each joins one step after the one before."""
    with engine.running():
        for request in requests:
            engine.add(request)
            if staggered:
                engine.step()
        while engine.busy:
            engine.step()
    return requests
