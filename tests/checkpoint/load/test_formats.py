"""Quantized checkpoints load with their exact values."""

from dataclasses import replace

import pytest
import torch
import transformers

import aoquant
from tests import packers
from tests.checkpoint.checkpoints import (
    PROJECTION,
    TOOL_FREE,
    assert_close,
    edit_config,
    edit_tensors,
    mxfp4_checkpoint,
    quantized,
    quantized_checkpoint,
)
from tests.tiny_models import outputs, tiny
from tests.weights import exact

AWQ = TOOL_FREE["awq-gemm"]
GPTQ = TOOL_FREE["gptq-act_order"]
ONE = {"num_hidden_layers": 1}


@pytest.mark.parametrize("layout", packers.LAYOUTS)
@pytest.mark.filterwarnings("error:zeros fill")
def test_a_checkpoint_by_the_formats_own_tool_loads_exactly(tmp_path, layout):
    """Qwen2-MoE has dense layers with biases, experts, and a float router that no skip list names."""
    sizes = {"num_experts": 2, "num_key_value_heads": 4, **ONE}
    twin, weights = quantized_checkpoint(tmp_path, layout, "qwen2_moe", **sizes)
    model = aoquant.load(tmp_path, kernel="reference")
    found = quantized(model)
    assert len(found) == 4 + 3 + 2
    for module, weight in weights.items():
        if ".experts." in module:
            stack, expert, leaf = module.rsplit(".", 2)
            loaded = found[f"{stack}.{'down_proj' if leaf == 'down_proj' else 'gate_up_proj'}"].unpack(int(expert))
            loaded = loaded.rows(slice(128, None) if leaf == "up_proj" else slice(128))
            loaded = replace(loaded, scheme=replace(loaded.scheme, per_tensor=weight.scheme.per_tensor))
        else:
            loaded = found[f"{module}.weight"].unpack()
        assert loaded.same_as(weight), module
    if packers.LAYOUTS[layout].scheme.activation is None:
        assert_close(outputs(model), outputs(twin))
    assert_close(outputs(aoquant.dequantize(model)), outputs(twin))


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral", "deepseek_v3", "llama4_text", "gpt2", "bert", "t5"])
def test_act_order_checkpoints_of_each_family(tmp_path, family):
    twin, weights = quantized_checkpoint(tmp_path, GPTQ, family)
    model = aoquant.load(tmp_path, quantization="gptq_marlin", kernel="reference")
    assert sum(map(torch.numel, quantized(model).values())) == sum(w.codes.numel() for w in weights.values())
    assert_close(outputs(model), outputs(twin))


@pytest.mark.parametrize("name", TOOL_FREE)
def test_the_tool_free_packers_give_the_tools_bytes(name):
    weight = TOOL_FREE[name].weight(256, 128)
    theirs = packers.LAYOUTS[name].pack(weight)
    ours = TOOL_FREE[name].pack(weight)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key].double(), theirs[key].double()) for key in ours)


def test_gpt_oss_in_mxfp4(tmp_path):
    twin = mxfp4_checkpoint(tmp_path)
    model = aoquant.load(tmp_path, kernel="reference")
    assert {str(tensor.spec.scheme) for tensor in quantized(model).values()} == {"mxfp4wo"}
    for name, tensor in quantized(model).items():
        assert torch.equal(tensor.dequantize(), twin.get_parameter(name))
    assert_close(outputs(model), outputs(twin))
    # Its attention is float, and may be quantized on the way in.
    both = aoquant.load(tmp_path, torchao_config="int8wo", exclude="experts")
    assert {str(tensor.spec.scheme) for tensor in quantized(both).values()} == {"mxfp4wo", "int8wo"}


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_stacked_experts(tmp_path, family):
    layout = packers.LAYOUTS["compressed-int4-asym"]
    model = tiny(family)
    model.save_pretrained(tmp_path, save_original_format=family == "granitemoe")
    stacks = iter([parameter for parameter in model.parameters() if parameter.ndim == 3])

    def change(tensors):
        for key in [key for key in tensors if tensors[key].ndim == 3]:
            values = tensors.pop(key)
            stack = next(each for each in model.parameters() if each.shape == values.shape and each.equal(values))
            experts = [layout.weight(*values.shape[1:]) for _ in values]
            stack.data.copy_(torch.stack([exact(expert) for expert in experts]))
            packed = [layout.pack(expert) for expert in experts]
            module = key.removesuffix(".weight")
            tensors |= {f"{module}.{suffix}": torch.stack([each[suffix] for each in packed]) for suffix in packed[0]}
            tensors[f"{module}.weight_shape"] = torch.tensor(values.shape)

    edit_tensors(tmp_path, change)
    edit_config(tmp_path, quantization_config=layout.config)
    loaded = aoquant.load(tmp_path, kernel="reference")
    assert len(quantized(loaded)) == len(list(stacks)) == 4
    assert_close(outputs(loaded), outputs(model))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_the_tensors_decide_what_is_float(tmp_path, family):
    def chosen(module):
        return (
            PROJECTION.search(module) and not (".1." in module[:16] and "experts" in module) and "k_proj" not in module
        )

    twin, _ = quantized_checkpoint(tmp_path, AWQ, family, chosen=chosen)
    edit_config(tmp_path, quantization_config=AWQ.config | {"modules_to_not_convert": ["q_proj"]})
    model = aoquant.load(tmp_path, kernel="reference")
    reasons = {weight.name: weight.reason for weight in aoquant.report(model).weights}
    assert reasons["model.layers.0.self_attn.q_proj.weight"] is None
    assert reasons["model.layers.0.self_attn.k_proj.weight"] == "the checkpoint has it in float"
    assert [name.split(".")[2] for name in quantized(model) if ".experts." in name] == ["0", "0"]
    assert_close(outputs(model), outputs(twin))


def test_experts_of_different_forms_share_one_stack_exactly(tmp_path):
    """An expert that saw no calibration text keeps the plain order, and `dynamic` gives one larger groups."""

    def make(module, rows, columns):
        size = 64 if ".experts.2." in module else 32
        weight = packers.gptq(group_size=size, symmetric=False, act_order=True).weight(rows, columns)
        own = ".experts." in module and ".experts.0." not in module and module.endswith("w2")
        return weight if own else replace(weight, order=torch.arange(columns).int())

    layout = replace(GPTQ, config=GPTQ.config | {"dynamic": {r".*experts\.2\.": {"group_size": 64}}})
    twin, _ = quantized_checkpoint(tmp_path, layout, "mixtral", make=make, **ONE)
    model = aoquant.load(tmp_path, kernel="reference")
    stacks = {name: tensor for name, tensor in quantized(model).items() if tensor.experts}
    assert [tensor.spec.reordered for tensor in stacks.values()] == [False, True]
    assert all(torch.equal(tensor.dequantize(), twin.get_parameter(name)) for name, tensor in stacks.items())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"make": lambda module, *shape: GPTQ.weight(*shape)}, "different activation orders"),
        ({"chosen": lambda module: PROJECTION.search(module) and not module.endswith("3.w1")}, "in float"),
    ],
)
def test_a_stack_that_no_quantized_tensor_holds_is_dequantized_aloud(tmp_path, options, reason):
    twin, _ = quantized_checkpoint(tmp_path, GPTQ, "mixtral", **options, **ONE)
    with pytest.warns(UserWarning, match=f"gate_up_proj is dequantized.*{reason}"):
        model = aoquant.load(tmp_path, kernel="reference")
    assert reason in str(aoquant.report(model))
    assert_close(outputs(model), outputs(twin))


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_head_and_router(tmp_path, tied):
    def chosen(module):
        return PROJECTION.search(module) or module.endswith(("lm_head", ".gate"))

    twin, _ = quantized_checkpoint(tmp_path, GPTQ, "mixtral", chosen=chosen, num_local_experts=8, **ONE)
    edit_config(tmp_path, tie_word_embeddings=tied)
    model = aoquant.load(tmp_path, kernel="reference")
    model.tie_weights()
    assert "lm_head.weight" in quantized(model)
    assert "dequantized on loading" in str(aoquant.report(model))
    assert_close(outputs(model), outputs(twin))
    body = aoquant.load(tmp_path, kernel="reference", model_class=transformers.AutoModel)
    assert_close(outputs(body), outputs(twin.model))


def awq_with_activation_scales(folder):
    twin, _ = quantized_checkpoint(folder, AWQ, "falcon")
    for index, block in enumerate(twin.transformer.h):
        scales = (torch.rand(512) * 3 + 0.25).half()
        block.mlp.dense_4h_to_h.weight.data /= scales
        edit_tensors(folder, lambda tensors: tensors.update({f"transformer.h.{index}.mlp.act.scales": scales}))  # noqa: B023
    return twin


def test_awq_activation_scales_divide_and_survive_every_save(tmp_path):
    twin = awq_with_activation_scales(tmp_path)
    model = aoquant.load(tmp_path, kernel="reference")
    assert_close(outputs(model), outputs(twin))
    with pytest.raises(ValueError, match=r"mlp\.act has AWQ activation scales.*format='awq'"):
        aoquant.save(model, tmp_path / "refused")
    model.save_pretrained(tmp_path / "awq")
    assert torch.equal(outputs(aoquant.load(tmp_path / "awq", kernel="reference")), outputs(model))
    aoquant.dequantize(model).save_pretrained(tmp_path / "float")
    assert_close(outputs(type(twin).from_pretrained(tmp_path / "float")), outputs(twin))


def test_static_and_cache_scales_are_reported_and_stale_tensors_pass(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path, "fp8-static")
    layer = "model.layers.0.self_attn"
    extra = {f"{layer}.q_proj.input_scale": torch.tensor(0.1), f"{layer}.k_scale": torch.tensor(0.1)}
    extra |= {f"{layer}.rotary_emb.inv_freq": torch.ones(16), f"{layer}.o_proj.bias": torch.zeros(128)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(extra))
    model = aoquant.load(tmp_path, kernel="reference")
    notes = " ".join(aoquant.report(model).notes)
    assert "static activation scales are not used" in notes and "KV-cache scales are not used" in notes
    assert_close(outputs(model), outputs(twin))


def test_keys_without_the_base_prefix_and_with_old_names(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path / "gpt2", AWQ, "gpt2")

    def strip(tensors):
        tensors.update({key.removeprefix("transformer."): tensors.pop(key) for key in list(tensors)})
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8)

    edit_tensors(tmp_path / "gpt2", strip)
    assert_close(outputs(aoquant.load(tmp_path / "gpt2", kernel="reference")), outputs(twin))

    def age(tensors):
        for key in list(tensors):
            tensor = tensors.pop(key)
            if not key.startswith("pooler"):
                tensors["bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = tensor
        tensors["bert.embeddings.position_ids"] = torch.arange(512)[None]
        tensors["cls.predictions.bias"] = torch.ones(160)

    twin, _ = quantized_checkpoint(tmp_path / "bert", AWQ, "bert")
    edit_tensors(tmp_path / "bert", age)
    model = aoquant.load(tmp_path / "bert", kernel="reference")
    assert model.pooler is None and "no pooler" in aoquant.report(model).notes[0]
    assert_close(outputs(model), outputs(twin))
