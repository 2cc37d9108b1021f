"""Every family's spec on the plain-torch runner, against transformers' own forward pass."""

from functools import cache

import pytest
import torch
import transformers

from aoquant import apply_quant
from aoquant.engine import families
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.request import Request
from aoquant.engine.torch_runner import TorchRunner
from aoquant.kernels.cuda.norm.activation import Activation
from tests.engine.families import check, tiny
from tests.engine.families.check import FLOAT32_TOLERANCE, errors

built = cache(tiny.build)


def runner_of(model):
    assert families.why_not(model) is None
    return TorchRunner(families.read(model))


@pytest.mark.parametrize("name", tiny.NAMES)
def test_logits_match_at_each_of_64_steps(name):
    assert errors(built(name), runner_of(built(name))).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "gpt_oss", "gemma2", "deepseek_v3", "phi3_longrope"])
def test_chunks_longer_than_the_mixers_own_blocks(name):
    found = errors(built(name), runner_of(built(name)), prompts=(150, 203), steps=2, budget=200)
    assert found.max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("name", "string", "options"),
    [
        ("qwen3_5_moe_vl", "int4wo-32", {}),
        ("gemma4_moe", "int4wo-64", {}),
        ("gemma4_edge", "int8wo", {"include": ["embed_tokens_per_layer", "per_layer_model_projection"]}),
        ("gpt_oss", "int4wo-64", {}),
        ("glm4_moe_lite", "int4wo-32", {}),
        ("phi3", "int8wo", {}),
    ],
)
def test_quantized_models(name, string, options):
    model = apply_quant(tiny.build(name), string, kernel="reference", **options)
    assert errors(model, runner_of(model), prompts=(19,), steps=3).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_moe", "gemma4_edge", "gpt_oss", "deepseek_v3", "minimax_m2"])
def test_half_precision(name):
    model = tiny.build(name, torch.float16, steady=True)
    assert errors(model, runner_of(model), prompts=(19,), steps=3).max() < 20 * torch.finfo(torch.float16).eps


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(self.rounded(keys), self.rounded(values), *args, **kwargs)

    @staticmethod
    def rounded(states):
        scales = (states.abs().amax(-1, keepdim=True) / 448).bfloat16().float()
        return (states / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4_edge", "gpt_oss"])
@torch.no_grad()
def test_the_fp8_cache_is_transformers_with_rounded_keys_and_values(name):
    model, rows = built(name), check.sequences([19], 4)
    found = check.runner_logits(TorchRunner(families.read(model), fp8_kv=True), rows, 4, 16)
    rounded = model(torch.tensor(rows), past_key_values=RoundingCache(config=model.config)).logits[:, -5:]
    # A value that lies halfway between two codes may go either way.
    assert (found - rounded).norm() < 0.1 * (found - check.own_logits(model, rows, 4)).norm()


def test_latent_attention_has_no_fp8_cache():
    with pytest.raises(ValueError, match="latent attention has no fp8"):
        TorchRunner(families.read(built("deepseek_v3")), fp8_kv=True)


def changed(thing, path, value):
    """A spec with another value, or a function of the old one, at a dotted path, in every layer that has the path."""
    if isinstance(thing, list):
        return [changed(each, path, value) for each in thing]
    name, _, rest = path.partition(".")
    if name not in getattr(thing, "_fields", ()):
        return thing
    old = getattr(thing, name)
    if rest:
        return thing._replace(**{name: changed(old, rest, value)})
    return thing._replace(**{name: (old if old is None else value(old)) if callable(value) else value})


def flipped(weight):
    return weight.flip(0)


WRONG_LAYERS = {
    "qwen3_5": {
        "mixer_norm.plus_one": False,
        "mixer.q_norm.plus_one": False,
        "mixer.k_norm": None,
        "mixer.rope.interleaved": True,
        "mixer.rope.dim": 8,
        "mixer.conv": lambda weight: weight.flip(2),
        "mixer.a_log": flipped,
        "mixer.dt_bias": flipped,
        "mixer.norm.plus_one": True,
        "mixer.gates": lambda layers: layers[::-1],
        "mixer.grouped": True,
    },
    "qwen3_5_moe": {"mlp.shared_gate": None, "mlp.shared": None, "mlp.router.normalize": False, "mlp.router.top_k": 3},
    "qwen3_next": {"mixer.grouped": False},
    "gemma2": {"mixer.soft_cap": 0.0},
    "gemma3": {
        "mixer.window": lambda window: window and window + 1,
        "mixer.scale": 32**-0.5,
        "mixer.rope.layer_type": "full_attention",
        "post_mixer_norm": None,
        "post_mlp_norm": None,
        "mlp.activation": lambda _: Activation.SILU,
    },
    "gemma4": {"mixer.v_norm": None, "scalar": None, "mixer.q_norm.plus_one": True},
    "gemma4_moe": {"mlp.router.norm": None, "mlp.router.expert_scales": None, "mlp.norms": lambda norms: norms[::-1]},
    "gemma4_edge": {
        "mixer.kv_source": lambda source: 0 if source == 2 else source,
        "per_layer_input": None,
        "per_layer_input.activation": lambda _: Activation.SILU,
    },
    "gpt_oss": {"mixer.sinks": None, "mlp.router.bias": None, "mixer.window": lambda window: window and window - 1},
    "glm4_moe": {"mlp.router.choice_bias": None, "mlp.router.scale": 1.0, "mlp.router.sigmoid": False},
    "minimax_m2": {"mixer.q_norm.weight": lambda weight: weight[:32]},
    "deepseek_v3": {
        "mlp.router.top_groups": 2,
        "mixer.rope.interleaved": False,
        "mixer.scale": 128**-0.5,
        "mixer.q_norm.weight": flipped,
        "mixer.kv_norm.weight": flipped,
    },
    "phi3_longrope": {"mixer.rope.long_from": 20},
    "granite": {"residual_scale": 1.0},
    "ministral3": {"mixer.rope.query_growth": None},
}
WRONG = [(name, f"layers.{path}", value) for name, paths in WRONG_LAYERS.items() for path, value in paths.items()] + [
    ("gemma3", "logit_cap", 0.0),
    ("gemma3_vl", "logit_cap", 3.0),
    ("gemma4_vl", "id_aliases", ()),
    ("gemma4_edge", "per_layer_table.projection_scale", 0.0),
    ("gemma4_edge", "per_layer_table.scale", 0.01),
    ("granite", "embed_scale", 1.0),
    ("granite", "logit_scale", 1.0),
]
ROWS = [[tiny.IMAGE, *check.sequences([24], 2)[0]]]


@cache
def wanted(name):
    return check.own_logits(built(name), ROWS, 2)


@pytest.mark.parametrize(("name", "path", "value"), WRONG, ids=[f"{name}-{path}" for name, path, _ in WRONG])
def test_a_wrong_option_breaks_the_check(name, path, value):
    spec = families.read(built(name))
    found = check.runner_logits(TorchRunner(changed(spec, path, value)), ROWS, 2, 64)
    assert (found - wanted(name)).norm() / wanted(name).norm() > 20 * FLOAT32_TOLERANCE


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4_edge", "gpt_oss", "glm4_moe_lite"])
def test_drafts_get_logits_and_any_of_them_can_be_the_last_that_is_kept(name):
    model, [row] = built(name), check.sequences([12], 0)
    runner, request, own = runner_of(model), Request([*row[:7], 5, 6, 7], 1), check.own_logits(model, [row], 11)[0]
    request.pages = request.window_pages = [0]

    def run(start, count, read_slot, write_slots):
        chunk = Chunk(request, start, count, True, None, read_slot, write_slots, len(write_slots))
        return runner.forward(Batch([chunk], start > 0, 1, 5, 1), None)

    run(0, 5, None, (0,))
    verified = run(5, 5, 0, (0, 1, 2, 3, 4))[:2]
    hidden = runner.final_hidden()
    request.tokens = row
    found = torch.cat([verified, run(7, 5, 1, (4, 3, 2, 1, 0))])
    assert ((found - own[5:]).norm(dim=1) / own[5:].norm(dim=1)).max() < FLOAT32_TOLERANCE
    own_hidden = families.decoder_of(model)(torch.tensor([row]), use_cache=False).last_hidden_state[0, 5:7]
    assert len(hidden) == 5 and (hidden[:2] - own_hidden).norm() / own_hidden.norm() < FLOAT32_TOLERANCE
