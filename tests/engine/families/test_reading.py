"""Which models the adapters accept, what they read of the published shapes, and the trial's shallow models."""

import pytest
import torch
import transformers
from torch import nn

import aoquant
from aoquant.engine import families, trial
from aoquant.engine.batch import Needs
from aoquant.engine.snapshot import Snapshot
from aoquant.engine.spec import GatedDelta, LatentAttention, Moe
from aoquant.engine.torch_runner import TorchRunner
from aoquant.models.hooks import ShardHook
from aoquant.models.shapes import SHAPES
from tests import tiny_models
from tests.checkpoint.checkpoints import mxfp4_checkpoint
from tests.engine.batches import assert_as_transformers
from tests.engine.families import check, tiny

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONGROPE = tiny.TEXT_MODELS["phi3_longrope"][1]["rope_parameters"] | {"original_max_position_embeddings": 40}


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "ReLU"),
        ("mixtral", {"hidden_act": "gelu"}, "GELUActivation"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "recurrent layers"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("granite", {"rope_parameters": DYNAMIC}, "rotary"),
        ("glm4_moe", {"rope_parameters": LONGROPE}, "rotary"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3_vl", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4_edge", {"vocab_size_per_layer_input": 100}, "per-layer inputs"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "a key for each query head"),
    ],
)
def test_a_config_that_the_spec_cannot_say_is_refused(name, overrides, reason):
    assert reason in families.why_not(tiny.build(name, **overrides))


class Shard(ShardHook):
    def __call__(self, module, args, output):
        return output


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("gpt_oss", lambda layer: setattr(layer.mlp.experts, "limit", 5.0), "swiglu_limit"),
        ("granitemoe", lambda layer: setattr(layer.block_sparse_moe.experts, "_apply_gate", abs), "their own way"),
        ("qwen3_5_vl", lambda layer: layer.mlp.register_forward_hook(print), "language_model.layers.0.mlp has a hook"),
        ("gemma4_moe", lambda layer: layer.register_forward_hook(Shard()), "split over ranks"),
        ("gemma3", lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(128)), "LayerNorm"),
        ("phi3", lambda layer: layer.input_layernorm.double(), "float64"),
    ],
)
def test_a_changed_layer_is_refused(name, change, reason):
    model = tiny.build(name)
    change(families.decoder_of(model).layers[0])
    assert reason in families.why_not(model)


def test_other_families_and_heads_are_refused():
    assert "gpt2" in families.why_not(tiny_models.tiny("gpt2"))
    assert "llava" in families.why_not(tiny_models.tiny("llava"))
    assert "language-model head" in families.why_not(tiny.build("llama").model)


def test_a_towers_hooks_and_dtype_do_not_matter_but_its_wrappers_do():
    model = tiny.build("gemma3_vl")
    model.model.vision_tower.double().register_forward_hook(print)
    assert families.why_not(model) is None and families.read(model).dtype == torch.float32
    model.model.register_forward_hook(print)
    assert families.why_not(model) == "model has a hook"


@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe_lite"])
def test_parameters_that_transformers_keeps_in_float32(name, tmp_path):
    tiny.build(name, steady=True).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert torch.float32 in {tensor.dtype for tensor in model.state_dict().values()}
    assert families.why_not(model) is None
    found = check.errors(model, TorchRunner(families.read(model)), prompts=(12,), steps=2)
    assert found.max() < 20 * torch.finfo(torch.float16).eps


def summary(layer):
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, GatedDelta):
        sizes = "delta", mixer.num_key_heads, mixer.num_value_heads, mixer.key_dim, mixer.value_dim
    elif isinstance(mixer, LatentAttention):
        sizes = "latent", mixer.num_heads, mixer.nope_dim, mixer.rope.dim, mixer.value_dim, mixer.cached_values
    else:
        assert sum(mixer.widths) == sum(len(each.weight) for each in mixer.qkv)
        sizes = mixer.num_heads, mixer.num_kv_heads, mixer.head_dim, mixer.rope.dim, mixer.window
    return *sizes, (len(mlp.router.weight), mlp.router.top_k) if isinstance(mlp, Moe) else None


GLM = "latent", 20, 192, 64, 256, 576
# shape: how many layers there are of each kind
PUBLISHED = {
    "qwen3.5-9b": {("delta", 16, 32, 128, 128, None): 24, (16, 4, 256, 64, 0, None): 8},
    "qwen3.8-27b": {("delta", 16, 48, 128, 128, None): 48, (24, 4, 256, 64, 0, None): 16},
    "qwen3.6-35b-a3b": {("delta", 16, 32, 128, 128, (256, 8)): 30, (16, 2, 256, 64, 0, (256, 8)): 10},
    "gemma-4-31b": {(32, 16, 256, 256, 1024, None): 50, (32, 4, 512, 512, 0, None): 10},
    "gemma-4-26b-a4b": {(16, 8, 256, 256, 1024, (128, 8)): 25, (16, 2, 512, 512, 0, (128, 8)): 5},
    "gpt-oss-20b": {(64, 8, 64, 64, 128, (32, 4)): 12, (64, 8, 64, 64, 0, (32, 4)): 12},
    "glm-4.7-flash": {(*GLM, None): 1, (*GLM, (64, 4)): 46},
}


@pytest.mark.parametrize("shape", PUBLISHED)
def test_the_published_shapes_on_the_meta_device(shape):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**SHAPES[shape])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert families.why_not(model) is None
    kinds = [summary(layer) for layer in families.read(model).layers]
    assert {kind: kinds.count(kind) for kind in kinds} == PUBLISHED[shape]
    assert [summary(layer) for layer in families.read(families.shallow(model)).layers] == list(PUBLISHED[shape])


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("llama", Needs()),
        ("mistral", Needs()),
        ("gemma4_edge", Needs(window=tiny.WINDOW, window_cost=(2 * 2 * 32) / (2 * 64))),
        ("qwen3_5", Needs(slot_cost=2 * (4 * 32 * 32 + 3 * 256) / (16 * 2 * 2 * 64))),
        ("phi3_longrope", Needs(long_from=tiny.LONG_FROM)),
    ],
)
def test_needs(name, needs):
    assert families.read(tiny.build(name)).needs == needs


@pytest.mark.parametrize("name", tiny.NAMES)
@torch.no_grad()
def test_the_trial_passes_and_leaves_the_model_as_it_was(name):
    model = tiny.build(name)
    snapshot = Snapshot(model)
    found, expected = trial.run(model, lambda spec: TorchRunner(spec).forward)
    assert (found - expected).norm() / expected.norm() < check.FLOAT32_TOLERANCE
    assert snapshot.same_structure() and snapshot.same_versions()


@torch.no_grad()
def test_the_trial_finds_patched_code_in_a_kind_of_layer_that_comes_late(monkeypatch):
    model = tiny.build("qwen3_5", num_hidden_layers=5, layer_types=["linear_attention"] * 4 + ["full_attention"])
    kind = type(model.model.layers[4].self_attn)
    monkeypatch.setattr(kind, "forward", lambda self, hidden_states, **_: (hidden_states, None))
    with pytest.raises(RuntimeError, match="differ from the model's own"):
        TorchRunner(families.read(model)).prepare(model)


def test_gpt_oss_from_its_mxfp4_checkpoint_takes_the_engine(tmp_path):
    twin = mxfp4_checkpoint(tmp_path, sliding_window=4, initializer_range=0.2, eos_token_id=None)
    model = aoquant.load(tmp_path, kernel="reference")
    decoder = aoquant.Decoder(model)
    assert_as_transformers(decoder, twin)
    assert decoder.path == "paged" and str(model.model.layers[0].mlp.experts.down_proj.spec.scheme) == "mxfp4wo"


@pytest.mark.real
@pytest.mark.slow
def test_the_real_granite_moe_gives_transformers_answer():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, chat = (
        transformers.AutoTokenizer.from_pretrained(name),
        [{"role": "user", "content": "Why is the sky blue?"}],
    )
    inputs = dict(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"))
    decoder = aoquant.Decoder(model)
    answer = tokenizer.decode(assert_as_transformers(decoder, model, inputs, 48)[0, -48:])
    print(answer)
    assert decoder.path == "paged" and "scatter" in answer
