"""`method=` on whole models."""

import copy
import pickle

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torchao.quantization import Int8WeightOnlyConfig

import aoquant
from aoquant import apply_quant, report
from aoquant.core.scheme import STRINGS
from aoquant.models.structure import sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.calibration import blocks, data, dataflow, experts, fitting, generated_text
from tests.tiny_models import outputs, tiny, tokens

IDS = tokens(16, 64)
METHODS = ["awq", "gptq", "best"]


def lively(family, dtype=torch.float32, **config):
    """With uneven norms, so that some inputs matter more than others, and a norm's offset shows."""
    model = tiny(family, dtype, **config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data += (torch.randn(len(parameter)) * 0.7).exp().to(dtype) - 1
    return model


def error(model, reference):
    return (outputs(model, IDS[:4]).float().cpu() - outputs(reference, IDS[:4]).float().cpu()).norm().item()


def notes(model):
    return {weight.name: " ".join(weight.notes) for weight in report(model).weights if weight.scheme}


def first_block(model):
    members = list(blocks.find(model, [site for site in sites(model) if not site.skip_reason]).values())
    probe, batch = blocks.capture(model, members, [IDS[:1, :16], IDS[:4]])
    return blocks.working_copy(members[0], torch.device("cpu")), probe, batch


@pytest.mark.parametrize(
    ("family", "method"),
    [(family, method) for family in ("llama", "gpt2", "mixtral") for method in METHODS]
    + [(family, "best") for family in ("gemma", "bert", "qwen2_moe", "deepseek_v3", "gpt_oss", "falcon", "llava")],
)
def test_a_method_is_nearer_the_float_model_than_rounding_at_the_same_size(family, method):
    reference = lively(family)
    plain = apply_quant(copy.deepcopy(reference), "int4wo-64")
    model = apply_quant(copy.deepcopy(reference), "int4wo-64", method=method, calibration=IDS)
    assert error(model, reference) < {"awq": 0.9, "gptq": 0.8, "best": 0.6}[method] * error(plain, reference)
    assert report(model).bytes_after == report(plain).bytes_after
    plainly = [name for name, note in notes(model).items() if f"{method}: calibrated on 1,024 tokens" not in note]
    assert not any("backward pass failed" in note for note in notes(model).values())
    assert plainly == ["pooler.dense.weight"] * (family == "bert")
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("family", "sources"),
    [
        ("qwen2", ["input_layernorm.weight", "v_proj.bias", "post_attention_layernorm.weight"]),
        ("gemma", ["input_layernorm.weight", "post_attention_layernorm.weight"]),
        ("phi3", ["input_layernorm.weight", "post_attention_layernorm.weight"]),
        ("gpt2", ["ln_1.weight", "ln_1.bias", "c_attn.bias", "ln_2.weight", "ln_2.bias"]),
        ("mixtral", ["input_layernorm.weight", "post_attention_layernorm.weight", "mlp.gate.weight"]),
        ("bert", ["value.bias"]),  # its norms also feed the residual stream
    ],
)
@pytest.mark.parametrize("method", ["awq", "best"])
def test_folding_leaves_the_float_function_as_it_was(family, sources, method, monkeypatch):
    class Unrounded:
        def __init__(self, values):
            self.dequantize, self.expert = lambda: values, lambda index: None

    monkeypatch.setattr(fitting.BlockCalibrator, "_quantize", lambda *_: None)
    monkeypatch.setattr(experts, "quantize_stack", lambda method, matrices, *_: Unrounded(matrices))
    with torch.no_grad():
        block, probe, batch = first_block(lively(family))
        before, expected = copy.deepcopy(block.state_dict()), batch.run(block)
        found = sites(block)
        schemes = {
            site.name: STRINGS["int4wo-32"] for site in found if not site.skip_reason and not site.unsupported_reason
        }
        work = fitting.BlockCalibrator(block, method, schemes, probe, [batch])
        work.run({site.name: site.skip_reason for site in found}, dict.fromkeys(before, torch.bfloat16), [batch])
        torch.testing.assert_close(batch.run(block), expected, atol=2e-5, rtol=1e-4)
    floats = work.folded - schemes.keys()
    assert len(floats) == len(sources) and all(any(name.endswith(end) for name in floats) for end in sources)
    if method == "best":
        assert not any(torch.equal(before[name], block.get_parameter(name)) for name in floats | work.folded)
    if family in ("qwen2", "gemma", "phi3"):  # through grouped-query attention, and through the gate
        assert {"self_attn.o_proj.weight", "mlp.down_proj.weight"} <= work.folded


def test_no_scale_is_folded_through_a_clamp_that_the_text_does_not_reach():
    with torch.no_grad():
        block, probe, batch = first_block(tiny("dbrx"))
        schemes = {site.name: STRINGS["int4wo-32"] for site in sites(block) if ".attn." in site.name}
        work = fitting.BlockCalibrator(block, "awq", schemes, probe, [batch])
        work.run({}, dict.fromkeys(block.state_dict(), torch.float32), [])
    assert work.folded == {"norm_attn_norm.norm_1.weight", "norm_attn_norm.attn.Wqkv.weight"}


def test_the_layers_that_add_to_the_residual_stream_are_found_with_their_factor():
    with torch.no_grad():
        block, probe, _ = first_block(tiny("granitemoe", residual_multiplier=0.22))
        assert list(dataflow.trace(block, probe).residual_writers.values()) == pytest.approx([0.22, 0.22], rel=1e-3)
        assert not dataflow.trace(*first_block(tiny("bert"))[:2]).residual_writers


@pytest.mark.parametrize("method", METHODS)
def test_experts_that_see_no_token_are_rounded_plainly_and_reported(method):
    model = tiny("gpt_oss")
    model.model.layers[0].mlp.router.bias.data[2] = -1e4
    plain = apply_quant(copy.deepcopy(model), "int4wo-64")
    apply_quant(model, "int4wo-64", method=method, calibration=IDS)
    ours, theirs = (each.model.layers[0].mlp.experts.down_proj for each in (model, plain))
    assert [ours.unpack(expert).same_as(theirs.unpack(expert)) for expert in range(4)] == [False, False, True, False]
    assert "expert 2 saw none" in notes(model)["model.layers.0.mlp.experts.down_proj"]
    assert "saw none" not in notes(model)["model.layers.1.mlp.experts.down_proj"]


def test_a_few_tokens_with_huge_states_do_not_spoil_the_experts_for_the_rest():
    """As Granite's first token has: a channel of an expert fires for it alone, far more strongly than any other."""
    reference, ids = tiny("mixtral", num_hidden_layers=1, tie_word_embeddings=False), IDS.clamp(min=4)
    table, block = reference.model.embed_tokens.weight.data, reference.model.layers[0]
    table[:, 0], block.self_attn.o_proj.weight.data[0] = 0, 0
    table[:4, 0] = table[:4].norm(dim=1)
    block.mlp.experts.gate_up_proj.data[:, :: block.mlp.experts.down_proj.shape[2], 0] = 5
    calibration = ids.clone()
    calibration[:, 0] = torch.arange(len(ids)) % 4
    model = apply_quant(copy.deepcopy(reference), "int4wo-64", method="best", calibration=calibration)
    plain = apply_quant(copy.deepcopy(reference), "int4wo-64")
    ours, theirs = ((outputs(each, ids) - outputs(reference, ids)).norm() for each in (model, plain))
    assert ours < 0.7 * theirs


class Routed(torch.nn.Module):
    """A hand-written block whose experts are modules, of which the last is never chosen."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        chosen, out = x[..., 0] > 0, x.clone()
        out[chosen] += self.experts[0](x[chosen])
        out[~chosen] += self.experts[1](x[~chosen])
        return out


def test_a_plain_module_with_separate_experts_writes_its_own_text(monkeypatch):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(160, 64), nn.Sequential(Routed(), Routed()), nn.Linear(64, 160))
    monkeypatch.setattr(data, "WINDOW", 24)
    found = notes(apply_quant(model, "int4wo-32", method="best"))
    assert "calibrated" in found["1.1.experts.1.weight"] and "no token reached it" in found["1.1.experts.2.weight"]
    assert report(model).notes == ["the model wrote its own calibration text"]


def test_what_cannot_be_calibrated_is_rounded_and_reported():
    model = apply_quant(tiny("llama4_text"), "int4wo-64", method="best", calibration=IDS, include="lm_head")
    assert "plain rounding, as its routing" in notes(model)["model.layers.0.feed_forward.experts.down_proj"]
    assert "plain rounding, as it is outside the blocks" in notes(model)["lm_head.weight"]


def test_mixed_schemes_and_excluded_layers():
    reference = lively("llama")
    mapping = {"q_proj": "int8wo", "k_proj": "fp8dq-per_tensor", "o_proj": "int4wo-per_row", "*": "int4wo-32"}
    model = apply_quant(copy.deepcopy(reference), mapping, method="best", calibration=IDS, exclude="up_proj")
    plain = apply_quant(copy.deepcopy(reference), mapping, exclude="up_proj")
    assert [w.scheme for w in report(model).weights] == [w.scheme for w in report(plain).weights]
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, reference.model.layers[0].mlp.up_proj.weight)
    assert error(model, reference) < 0.7 * error(plain, reference)


GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "dtype", "device", "method"),
    [
        ("gemma", torch.bfloat16, "cpu", "best"),
        ("llama", torch.float16, "cpu", "awq"),
        pytest.param("llama", torch.bfloat16, "cuda", "awq", marks=GPU),
        pytest.param("mixtral", torch.bfloat16, "cuda", "best", marks=GPU),
    ],
)
def test_a_16_bit_model_keeps_its_dtype_device_and_mode(family, dtype, device, method):
    reference = lively(family, dtype).to(device)
    model = apply_quant(copy.deepcopy(reference).train(), "int4wo-64", method=method, calibration=IDS)
    assert all(module.training for module in model.modules())
    assert {(parameter.dtype, parameter.device.type) for parameter in model.parameters()} == {(dtype, device)}
    plain = error(apply_quant(copy.deepcopy(reference), "int4wo-64"), reference)
    assert error(model.eval(), reference) < {"awq": 0.95, "best": 0.7}[method] * plain


@pytest.mark.parametrize("method", ["awq", "best"])
def test_no_tensor_is_made_on_the_default_device(method):
    reference = lively("mixtral", num_hidden_layers=1)
    model = copy.deepcopy(reference)
    with torch.device("meta"):
        apply_quant(model, "int4wo-64", method=method, calibration=IDS)
    assert torch.equal(outputs(model), outputs(apply_quant(reference, "int4wo-64", method=method, calibration=IDS)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_written_text_is_drawn_from_the_model_and_leaves_the_global_seed_alone(device):
    model = tiny("llama", tie_word_embeddings=False).to(device)
    model.lm_head.weight.data *= 1000  # so that it is all but certain of each next token
    state = torch.get_rng_state()
    rows = torch.stack(generated_text.write(model, 4, 12, [1]))
    assert torch.equal(torch.get_rng_state(), state) and rows.shape == (4, 12)
    assert (rows[:, 0] == 1).all() and len(rows[:, 1].unique()) > 1
    assert (outputs(model, rows).argmax(-1)[:, 1:-1].cpu() == rows[:, 2:]).float().mean() > 0.9


@pytest.mark.parametrize("where", ["solving", "installing"])
def test_an_interruption_leaves_a_working_model_and_a_true_report_and_can_be_resumed(where, monkeypatch):
    reference = lively("llama")
    model, calls = copy.deepcopy(reference), []
    home, name, at = (fitting, "quantize_stack", 10) if where == "solving" else (layer, "install", 3)
    real = getattr(home, name)

    def interrupted(*args):
        calls.append(args)
        if len(calls) == at:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(home, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        apply_quant(model, "int4wo-64", method="best", calibration=IDS)
    done, left = ([w for w in report(model).weights if f"layers.{index}" in w.name] for index in (0, 1))
    assert all(weight.scheme for weight in done) and all("stopped before" in weight.reason for weight in left)
    ours, theirs = (each.model.layers[1].parameters() for each in (model, reference))
    assert all(map(torch.equal, ours, theirs))
    plain = error(apply_quant(copy.deepcopy(reference), "int4wo-64"), reference)
    assert error(model, reference) < 0.6 * plain

    apply_quant(model, "int4wo-64", method="best", calibration=IDS)
    assert len(notes(model)) == 14 and error(model, reference) < 0.6 * plain


def test_the_same_call_gives_the_same_model_and_again_changes_nothing():
    reference = lively("mixtral")
    one, two = (apply_quant(copy.deepcopy(reference), "int4wo", method=" Best", calibration=IDS) for _ in range(2))
    apply_quant(two, "int4wo", method="best")
    assert torch.equal(outputs(one), outputs(two))
    assert notes(pickle.loads(pickle.dumps(one))) == notes(one)
    assert not any("method" in note for note in notes(apply_quant(aoquant.dequantize(one), "int4wo")).values())


def test_a_rounded_model_is_not_passed_off_as_calibrated():
    with pytest.raises(ValueError, match=r"already quantized.*Reload"):
        apply_quant(apply_quant(tiny("llama"), "int4wo"), "int4wo", method="gptq", calibration=IDS)


@pytest.mark.parametrize(
    ("family", "config", "options", "message"),
    [
        ("llama", "int4wo", {"method": "awq+gptq"}, "'best' does what both"),
        ("llama", "int4wo", {"calibration": IDS}, "Name a method too"),
        ("llama", Int8WeightOnlyConfig(), {"method": "gptq"}, "is for config strings"),
        ("llama", "int4wo", {"method": "gptq", "calibration": IDS + 100}, "is not among the model's 160"),
        ("llama", "int4wo", {"method": "gptq", "calibration": ["text"]}, "Pass token ids"),
        ("llama", {"lm_head": "int8wo"}, {"method": "gptq", "calibration": IDS}, "none holds the chosen weights"),
        ("bert", "int4wo", {"method": "best"}, "cannot write its own"),
        ("t5", "int4wo", {"method": "best", "calibration": IDS}, "an encoder and a decoder"),
    ],
)
def test_a_refusal_changes_nothing(family, config, options, message):
    model = tiny(family)
    before = report(model)
    with pytest.raises(ValueError, match=message):
        apply_quant(model, config, **options)
    assert report(model) == before


def test_blocks_that_do_not_follow_each_other_are_refused():
    model = tiny("llama")
    model.model.layers[1].register_forward_pre_hook(lambda module, args: (args[0] * 2, *args[1:]))
    with pytest.raises(ValueError, match="one block at a time"):
        apply_quant(model, "int4wo", method="gptq", calibration=IDS)


def test_blocks_with_accelerates_hooks_and_keyword_calls_give_the_same_model():
    plain = lively("llama")
    hooked = copy.deepcopy(plain)
    for block in hooked.model.layers:
        add_hook_to_module(block, AlignDevicesHook(), append=False)
        block.register_forward_pre_hook(lambda _, args, kw: ((), {"hidden_states": args[0]} | kw), with_kwargs=True)
    for model in (plain, hooked):
        apply_quant(model, "int4wo", method="gptq", calibration=IDS)
    assert torch.equal(outputs(plain), outputs(hooked))


def test_activations_that_overflow_name_the_block():
    model = tiny("llama")
    model.model.layers[1].post_attention_layernorm.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"model.layers.1 cannot be calibrated: its activations are not finite"):
        apply_quant(model, "int4wo", method="gptq", calibration=IDS)
    assert [type(block.mlp.up_proj.weight) is QuantTensor for block in model.model.layers] == [True, False]
