import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import aoquant
from aoquant.nn.tensor import QuantTensor
from tests.pretrained import language_model
from tests.spy import DEVICES, spy_fixture  # noqa: F401
from tests.tiny_models import outputs, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "linear": ("llama", {}),
    "conv1d": ("gpt2", {}),
    "experts": ("mixtral", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
    "tied tables": ("gemma", {"target_modules": TABLES}),
    "dora": ("llama", {"use_dora": True}),
    "biased": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
}


def lora(**options):
    """An adapter that is not zero to begin with."""
    torch.manual_seed(1)
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "init_lora_weights": False} | options)


def adapt(model, **options):
    return peft.get_peft_model(model, lora(**options)).eval()


def quantized(family="llama", string="int8wo", **options):
    return aoquant.apply_quant(tiny(family), string, **{"kernel": "reference"} | options)


def twins(case, **how):
    """A quantized model and its float values, with the same adapter."""
    family, options = CASES[case]
    model = quantized(family, include=TABLES if case == "tied tables" else None, **how)
    floats = aoquant.dequantize(copy.deepcopy(model))
    return adapt(model, **options), adapt(floats, **options)


def gradients(model):
    ids = tokens().to(model.device)
    return torch.autograd.grad(model(ids, labels=ids).loss, [p for p in model.parameters() if p.requires_grad])


def distance(first, second):
    return (first - second).norm().item()


def without_adapter(model):
    with model.disable_adapter():
        return outputs(model)


def assert_merged(found, wanted, base, noise=0.05):
    assert distance(found, wanted) < noise * distance(base, wanted)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_are_those_of_the_float_values(spy, case):
    model, floats = twins(case, string="int4wo-32", kernel="reference" if case == "tied tables" else "spy")
    torch.testing.assert_close(outputs(model), outputs(floats))
    torch.testing.assert_close(gradients(model), gradients(floats))


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_trains_and_merges_on_the_best_kernel(device):
    model = aoquant.apply_quant(tiny("llama", torch.bfloat16, num_hidden_layers=1).to(device), "int4wo-32")
    model, ids = adapt(model, init_lora_weights=True), tokens(1, 8).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    merged = model.merge_and_unload()
    assert max(losses[-1], merged(ids, labels=ids).loss) < losses[0] - 1
    kernels = {weight.kernel for weight in aoquant.report(merged).weights if weight.scheme}
    assert kernels == {"marlin" if device == "cuda" else "cpu"}


@pytest.mark.parametrize("case", ["linear", "conv1d", "experts"])
def test_no_float_weight_is_kept_for_the_backward_pass(case):
    def largest_kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel() * (tensor.is_floating_point() and tensor.data_ptr() != head)),
            lambda _: None,
        ):
            head = model.get_output_embeddings().weight.data_ptr()
            model(tokens(1, 3))
        return max(sizes)

    model, floats = twins(case, string="int4wo-32")
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantTensor)]
    smallest = min(weight.numel() for weight in weights if weight.experts or case != "experts")
    assert largest_kept(model) < smallest <= largest_kept(floats)


@pytest.mark.parametrize("case", CASES)
def test_a_merge_keeps_the_adapter_says_what_it_did_and_is_undone_exactly(case):
    model, _ = twins(case)
    base, wanted, before = without_adapter(model), outputs(model), copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="merged into int8wo weights, which were quantized again"):
        model.merge_adapter(safe_merge=True)
    assert_merged(outputs(model), wanted, base)
    assert "quantized again" in str(aoquant.report(model))
    model.unmerge_adapter()
    assert "quantized again" not in str(aoquant.report(model))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items() if "bias" not in name)
    torch.testing.assert_close(outputs(model), wanted)


@pytest.mark.parametrize("case", ["linear", "experts", "tied tables"])
def test_a_merged_model_is_saved_and_loaded(case, tmp_path):
    model, _ = twins(case)
    base, wanted = without_adapter(model), outputs(model)
    aoquant.save(model.merge_and_unload(), tmp_path)
    assert_merged(outputs(aoquant.load(tmp_path, kernel="reference")), wanted, base)


def test_an_adapter_far_smaller_than_a_step_survives_a_merge_in_bfloat16():
    model = adapt(aoquant.apply_quant(tiny("llama", torch.bfloat16), "int4wo-128"), lora_alpha=0.05)
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear)]
    change = torch.cat([module.get_delta_weight("default").flatten() for module in layers])
    before = torch.cat([module.weight.unpack().dequantize().flatten() for module in layers])
    model.merge_adapter()
    after = torch.cat([module.weight.unpack().dequantize().flatten() for module in layers])
    assert change.std() < 0.02 * before.std()
    assert ((after - before) @ change / change.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_two_adapters_are_merged_in_turn_and_leave_together_after_a_move():
    model = adapt(quantized())
    model.add_adapter("second", lora(r=2))
    model.base_model.set_adapter(["default", "second"])
    base, wanted = without_adapter(model), outputs(model)
    for name in ("default", "second"):
        model.merge_adapter([name])
    assert_merged(outputs(model), wanted, base)
    torch.testing.assert_close(without_adapter(model.double()).float(), base)


def test_a_broken_adapter_is_not_merged():
    model = adapt(quantized("qwen2"), target_modules=["q_proj"], lora_bias=True)
    base, first = without_adapter(model), model.model.model.layers[0].self_attn.q_proj
    first.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinite"):
        model.merge_and_unload()
    assert not first.merged and torch.equal(without_adapter(model), base)


def test_quantizing_after_the_adapter_was_added():
    model = aoquant.apply_quant(adapt(tiny("llama")), "int8wo", kernel="reference")
    base, wanted = without_adapter(model), outputs(model)
    assert_merged(outputs(model.merge_and_unload()), wanted, base)


@pytest.mark.parametrize("method", ["awq", "best"])
def test_calibrating_keeps_an_adapter_that_is_there(method):
    model = adapt(tiny("llama", num_hidden_layers=1))
    base, wanted = without_adapter(model), outputs(model)
    aoquant.apply_quant(model, "int8wo", method=method, calibration=tokens(8, 32), kernel="reference")
    assert_merged(outputs(model), wanted, base)


def test_a_model_with_rescaled_channels_warns_of_adapters_from_elsewhere():
    model = aoquant.apply_quant(tiny("llama", num_hidden_layers=1), "int8wo", method="awq", calibration=tokens(8, 32))
    with pytest.warns(UserWarning, match="only if it is trained on this very model"):
        adapt(model)


def test_what_was_merged_before_quantizing_cannot_be_unmerged():
    model = adapt(tiny("llama"))
    model.merge_adapter()
    wanted = outputs(aoquant.apply_quant(model, "int8wo"))
    with pytest.raises(ValueError, match="merged before this model was quantized"):
        model.unmerge_adapter()
    assert torch.equal(outputs(model), wanted)


def test_an_exact_merge_after_dequantize():
    model = adapt(quantized(string="int4wo-32"))
    wanted = outputs(model)
    torch.testing.assert_close(outputs(aoquant.dequantize(model).merge_and_unload()), wanted)


def test_parameters_that_cannot_be_adapted_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"Llama4TextExperts\.\w+_proj.*exclude="):
        outputs(adapt(quantized("llama4"), **EXPERTS))


@pytest.mark.parametrize("case", ["linear", "experts"])
@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_a_float_models_adapter_is_loaded(tmp_path, case, loader):
    family, options = CASES[case]
    model = aoquant.load(language_model(tmp_path / "base", family), torchao_config="int4wo-32", kernel="reference")
    floats = adapt(aoquant.dequantize(copy.deepcopy(model)), **options)
    floats.save_pretrained(tmp_path / "adapter")
    if loader == "peft":
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    else:
        model.load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(outputs(model), outputs(floats))


@pytest.mark.parametrize(
    "source",
    ["load", *(pytest.param(each, marks=pytest.mark.slow) for each in ("apply_quant", "awq", "from_pretrained"))],
)
def test_the_trainer_trains_saves_and_resumes(tmp_path, source):
    folder = language_model(tmp_path / "base", num_hidden_layers=1)
    auto = transformers.AutoModelForCausalLM

    def make():
        if source == "from_pretrained":
            return auto.from_pretrained(folder, quantization_config=aoquant.AoQuantConfig("int4wo-32"))
        if source == "apply_quant":
            return aoquant.apply_quant(auto.from_pretrained(folder), "int4wo-32")
        return aoquant.load(folder, torchao_config="int4wo-32" if source == "load" else None)

    def train(**resume):
        model = adapt(make(), init_lora_weights=True)
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=4, save_steps=2, learning_rate=1e-2, gradient_checkpointing=True, use_cpu=True
        )
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}]).train(**resume)
        return model.eval()(ids, labels=ids).loss.item()

    if source == "awq":
        aoquant.save(aoquant.load(folder, torchao_config="int4wo-32"), folder := tmp_path / "awq", format="awq")
    ids = tokens(1, 8)
    trained = train()
    assert trained < make()(ids, labels=ids).loss - 0.5
    assert train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2")) == pytest.approx(trained, abs=1e-3)


@pytest.mark.slow
def test_peft_may_be_imported_after_quantizing():
    script = """
import sys, torch, aoquant
model = aoquant.apply_quant(torch.nn.Sequential(torch.nn.Linear(64, 64)), "int8wo")
assert "peft" not in sys.modules
import peft
merged = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).merge_and_unload()
assert "quantized again" in str(aoquant.report(merged))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
