"""Calibration of recent families, among them those whose blocks hand on more than hidden states."""

import copy
from collections.abc import Mapping

import pytest
import torch
import transformers
from torch import nn

from aoquant import apply_quant, report
from aoquant.models.structure import GATE, sites
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.calibration import blocks, driver, fitting, journal
from aoquant.utils.compat.torch import tree_leaves
from tests.tiny_models import outputs, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are too few")

IDS = tokens(4, 48)
SIZES = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
INDEXED = {"q_lora_rank": 64, "index_n_heads": 8, "index_head_dim": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN_MOE = DELTA | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 64}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
SHARED = {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
SHARED |= {"sliding_window": 24, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 160}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA_MOE |= WINDOWS | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The top-k and the compression reach past the 16 tokens on which folds are tried, as they do in the real models.
GLM5 = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "shared"], "index_topk": 24, "kv_lora_rank": 64}
GLM5 |= GROUPED | INDEXED | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32, "head_dim": 16}
V4 = {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "index_topk": 6}
V4 |= {"compress_rates": {"heavily_compressed_attention": 20, "compressed_sparse_attention": 4}, "sliding_window": 8}
V4 |= {"mlp_layer_types": ["hash_moe", "moe"], "n_routed_experts": 4, "num_key_value_heads": 1, "hc_sinkhorn_iters": 2}
V4 |= ROUTED | INDEXED | {"o_groups": 2, "o_lora_rank": 32}
MODELS = {
    "gemma4": ("gemma4_text", SHARED | {"global_head_dim": 64}),
    "gemma4_moe": ("gemma4_text", GEMMA_MOE | {"global_head_dim": 64}),
    "gemma3n": ("gemma3n_text", SHARED | {"laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 4}),
    "glm5": ("glm_moe_dsa", GLM5),
    "deepseek_v4": ("deepseek_v4", V4),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_MOE),
    "qwen3_next": ("qwen3_next", QWEN_MOE),
    "gemma3": ("gemma3_text", WINDOWS),
    "glm4_moe": ("glm4_moe", GROUPED),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": ("phi3", {}),
    "granite": ("granite", {"residual_multiplier": 0.22}),
}
CARRYING = list(MODELS)[:5]


def build(name):
    kind, sizes = MODELS[name]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | sizes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for path, tensor in model.state_dict().items():
        if path.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif "norm" in path:
            tensor += (torch.randn(tensor.shape) * 0.5).exp() - 1
        elif not tensor.any():
            tensor.normal_(std=0.02)
    return model


def error(model, reference):
    expected = outputs(reference, IDS).float()
    return ((outputs(model, IDS).float() - expected).norm() / expected.norm()).item()


def recording(members, seen):
    def keep(_, arguments):
        values = tree_leaves([dict(value) if isinstance(value, Mapping) else value for value in arguments])
        seen.append([value.clone() for value in values if isinstance(value, torch.Tensor)])

    return blocks.hooked(dict(enumerate(members)), before=keep)


@pytest.mark.parametrize("name", CARRYING)
@torch.no_grad()
def test_each_block_gets_what_the_whole_model_gives_it(name):
    model, expected, found = build(name), [], []
    members = list(model.model.layers)
    with recording(members, expected):
        model(IDS, use_cache=False)
    _, _, batch = blocks.capture(model, members, [IDS[:1, :16], IDS.flip(0), IDS])
    for block in members:
        batch.run(block)  # calibration runs a block many times
        with recording([block], found):
            batch = batch.after(block)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*CARRYING, "qwen3_5", "qwen3_next"])
def test_folded_scales_leave_the_whole_model_as_it_was(name, monkeypatch):
    model = build(name)
    reference, folded = copy.deepcopy(model), set()

    def commit(self, block, own, result, kernel):
        block.load_state_dict(result.block.state_dict())
        folded.update(result.folded)

    monkeypatch.setattr(fitting.BlockCalibrator, "_quantize", lambda *_: None)
    monkeypatch.setattr(fitting.BlockCalibrator, "_quantize_experts", lambda *_: None)
    monkeypatch.setattr(driver.Calibration, "_result", lambda self, block, own, calibrator: calibrator)
    monkeypatch.setattr(driver.Calibration, "_commit", commit)
    run = driver.Calibration.run

    def run_and_stop(self, kernel):
        run(self, kernel)
        raise blocks.StopForward  # before the weights that are still float get plain rounding

    monkeypatch.setattr(driver.Calibration, "run", run_and_stop)
    with pytest.raises(blocks.StopForward):
        apply_quant(model, "int4wo-32", method="awq", calibration=IDS)
    assert folded
    assert error(model, reference) < 1e-4
    assert "qwen" not in name or any("in_proj_b" in path for path in folded)


@pytest.mark.parametrize(
    ("name", "method"), [(name, "best") for name in MODELS] + [(name, "gptq") for name in ("gemma4", "glm5")]
)
def test_a_method_beats_plain_rounding(name, method):
    reference = build(name)
    plain = apply_quant(copy.deepcopy(reference), "int4wo-32")
    tuned = apply_quant(copy.deepcopy(reference), "int4wo-32", method=method, calibration=IDS)
    assert error(tuned, reference) < error(plain, reference)


@pytest.mark.parametrize("name", ["gemma4", "glm5"])
def test_a_resumed_run_gives_the_same_model(name, tmp_path, monkeypatch):
    whole, said = build(name), []
    stopped, resumed = copy.deepcopy(whole), copy.deepcopy(whole)
    options = {"method": "best", "calibration": IDS}
    apply_quant(whole, "int4wo-32", **options)
    write, last = journal.Journal.write, len(whole.model.layers)

    def write_or_stop(self, key, entry, value):
        if entry == f"block{last}":
            raise KeyboardInterrupt
        write(self, key, entry, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), journal.keeping(tmp_path, said.append):
        patch.setattr(journal.Journal, "write", write_or_stop)
        apply_quant(stopped, "int4wo-32", **options)
    with journal.keeping(tmp_path, said.append):
        apply_quant(resumed, "int4wo-32", **options)
    assert f"Resumed after block {last - 1}" in said[-1]
    assert torch.equal(outputs(resumed, IDS), outputs(whole, IDS))


def test_blocks_that_change_a_filled_mapping_are_refused():
    model, notes = build("granite"), {"last": torch.zeros(1)}
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"notes": notes}), with_kwargs=True)
        block.mlp.register_forward_hook(lambda _, args, output: notes.update(last=output))
    with pytest.raises(ValueError, match="one block at a time"):
        apply_quant(model, "int4wo-32", method="gptq", calibration=IDS)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_recurrent_gates_stay_float_unless_included(name):
    model = apply_quant(build(name), "int4wo-32")
    gates = {site.name.split(".")[-2] for site in sites(model) if site.skip_reason == GATE}
    assert gates == ({"in_proj_ba"} if name == "qwen3_next" else {"in_proj_a", "in_proj_b"})
    assert GATE in " ".join(str(report(model)).split())
    included = apply_quant(build(name), "int4wo-32", include=list(gates))
    for gate in gates:
        assert type(getattr(model.model.layers[0].linear_attn, gate).weight) is nn.Parameter
        assert type(getattr(included.model.layers[0].linear_attn, gate).weight) is QuantTensor


def test_gemma4s_tables_can_be_quantized():
    reference = build("gemma4")
    model = apply_quant(copy.deepcopy(reference), {"embed_tokens": "int8wo", "embed_tokens_per_layer": "int8wo"})
    for module in (model.model.embed_tokens, model.model.embed_tokens_per_layer, model.lm_head):
        assert type(module.weight) is QuantTensor
    for name in ("embed_tokens", "embed_tokens_per_layer"):
        getattr(reference.model, name).weight.data = getattr(model.model, name).weight.dequantize()
    assert error(model, reference) < 1e-4
    with pytest.raises(NotImplementedError, match="quantized weight does not support"):
        model(inputs_embeds=model.model.embed_tokens(IDS))


@pytest.mark.parametrize("name", ["gemma4", "glm5", "deepseek_v4", "qwen3_5_moe"])
def test_a_budget_is_met(name):
    reference = build(name)
    limit = (report(reference).bytes_after + report(apply_quant(build(name), "int4wo-32")).bytes_after) // 2
    model = apply_quant(build(name), f"auto-{limit}B", calibration=IDS)
    assert report(model).bytes_after <= limit
    assert error(model, reference) < error(apply_quant(build(name), "int4wo-32"), reference)
