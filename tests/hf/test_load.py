import gc
import json
import pickle
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import aoquant
from tests import packers
from tests.hf.checkpoints import (
    PROJECTION,
    TOOL_FREE,
    assert_close,
    assert_same_model,
    config_of,
    edit_config,
    edit_tensors,
    float_checkpoint,
    mxfp4_checkpoint,
    quantized,
    quantized_checkpoint,
)
from tests.models import FAMILIES, outputs, tiny
from tests.weights import exact

AWQ, GPTQ = TOOL_FREE["awq-gemm"], TOOL_FREE["gptq-act_order"]
ONE = {"num_hidden_layers": 1}


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe", "jetmoe", "dbrx", "llava", "mamba2"])
@pytest.mark.filterwarnings("ignore:.*cannot be quantized")
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, family):
    cls = type(float_checkpoint(tmp_path, family, torch.bfloat16))
    expected = aoquant.apply_quant(cls.from_pretrained(tmp_path), "int4wo-64")
    model = aoquant.load(tmp_path, torchao_config="int4wo-64")
    assert_same_model(model, expected)
    assert aoquant.report(model).to_dict() == aoquant.report(expected).to_dict()
    assert not model.training
    assert not any(hasattr(getattr(part, "config", None), "quantization_config") for part in model.modules())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("fp8dq-per_tensor", {}),
        ("int8wo", {"exclude": ["experts"], "kernel": "reference"}),
        ("int8wo", {"include": "lm_head"}),
        ({"self_attn": "int8wo", "*": "int4wo-32"}, {}),
        (None, {}),
    ],
)
def test_load_and_from_pretrained_take_the_arguments_of_apply_quant(tmp_path, config, options):
    float_checkpoint(tmp_path, "mixtral", tie_word_embeddings=True)
    auto = transformers.AutoModelForCausalLM
    expected = aoquant.apply_quant(auto.from_pretrained(tmp_path), config, **options)
    settings = aoquant.AoQuantConfig(config, **options)
    assert repr(aoquant.AoQuantConfig.from_dict(settings.to_dict())) == repr(settings)
    for model in (
        aoquant.load(tmp_path, torchao_config=config, **options),
        auto.from_pretrained(tmp_path, quantization_config=settings),
    ):
        assert_same_model(model, expected)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("include" not in options)


def test_a_stock_torchao_config_is_applied(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    model = aoquant.apply_quant(float_checkpoint(tmp_path), Int8WeightOnlyConfig())
    assert torch.equal(outputs(aoquant.load(tmp_path, torchao_config=Int8WeightOnlyConfig())), outputs(model))


def test_a_fused_float_layer_that_transformers_cuts_is_quantized_and_saved(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 160, **ONE}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model("nomic_bert", **sizes)).save_pretrained(
        tmp_path
    )
    expected = aoquant.apply_quant(transformers.AutoModel.from_pretrained(tmp_path), "int8wo")
    model = aoquant.load(tmp_path, torchao_config="int8wo")
    assert_same_model(model, expected)
    with pytest.warns(UserWarning, match="transformers' own names"):
        aoquant.save(model, tmp_path / "out")
    assert_same_model(aoquant.load(tmp_path / "out"), expected)


@pytest.mark.parametrize("layout", packers.LAYOUTS)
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
    assert {str(tensor.spec.scheme) for tensor in quantized(model).values()} == {"fp4wo-32"}
    for name, tensor in quantized(model).items():
        assert torch.equal(tensor.dequantize(), twin.get_parameter(name))
    assert_close(outputs(model), outputs(twin))
    # Its attention is float, and may be quantized on the way in.
    both = aoquant.load(tmp_path, torchao_config="int8wo", exclude="experts")
    assert {str(tensor.spec.scheme) for tensor in quantized(both).values()} == {"fp4wo-32", "int8wo"}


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


def test_an_old_gptq_folder_as_an_editor_saved_it(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path, GPTQ)
    config = config_of(tmp_path) | {"architectures": ["LLaMAForCausalLM"]}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")), "utf-16")
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}', "utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    model = aoquant.load(str(tmp_path), kernel="reference")
    assert_close(outputs(model), outputs(twin))
    assert model.generation_config.eos_token_id == [2, 7]
    model.save_pretrained(tmp_path / "again")
    assert_same_model(aoquant.load(tmp_path / "again", kernel="reference"), model)


def test_dtypes(tmp_path):
    quantized_checkpoint(tmp_path / "awq", AWQ, dtype=torch.bfloat16)
    for said in ("bfloat16", None):  # the scales are float16, and must not decide
        edit_config(tmp_path / "awq", dtype=said)
        assert {parameter.dtype for parameter in aoquant.load(tmp_path / "awq").parameters()} == {torch.bfloat16}
    assert outputs(aoquant.load(tmp_path / "awq", dtype="FP16")).dtype == torch.float16
    with pytest.raises(ValueError, match="dtype must be"):
        aoquant.load(tmp_path / "awq", dtype=torch.int8)

    cls = type(float_checkpoint(tmp_path / "t5", "t5"))
    expected = aoquant.apply_quant(cls.from_pretrained(tmp_path / "t5", dtype=torch.float16), "int8wo")
    assert expected.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert_same_model(aoquant.load(tmp_path / "t5", torchao_config="int8wo", dtype=torch.float16), expected)

    edit_tensors(tmp_path / "t5", lambda tensors: tensors["shared.weight"][3].fill_(1e5))
    with pytest.raises(ValueError, match=r"shared\.weight holds values too large for float16"):
        aoquant.load(tmp_path / "t5", dtype="float16")


def test_the_model_class_and_settings(tmp_path):
    model = tiny("qwen3")
    model.model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["Qwen3ForCausalLM"])
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight.*model_class="):
        aoquant.load(tmp_path)
    (tmp_path / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    loaded = aoquant.load(tmp_path, attn_implementation="eager", use_cache=False)
    assert type(loaded) is type(model.model) and loaded.name_or_path == str(tmp_path)
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert_close(outputs(loaded), outputs(model.model))


def test_auto_plans_with_the_quantized_size(tmp_path):
    floats = float_checkpoint(tmp_path, "mixtral", num_hidden_layers=4)
    room = {"device_map": "auto", "max_memory": {"cpu": floats.get_memory_footprint() // 3}}
    assert quantized(aoquant.load(tmp_path, torchao_config="int4wo-128", **room))
    with pytest.raises(ValueError, match="on disk"):
        aoquant.load(tmp_path, **room)
    with pytest.raises(ValueError, match=r"puts model\.layers\.1 on disk"):
        aoquant.load(tmp_path, torchao_config="int8wo", device_map={"": "cpu", "model.layers.1": "disk"})


def test_nothing_of_the_loader_stays_with_the_model(tmp_path):
    float_checkpoint(tmp_path, "mixtral")
    model = aoquant.load(tmp_path, torchao_config="int8wo")
    assert b"aoquant.hf" not in (pickled := pickle.dumps(model))
    assert torch.equal(outputs(pickle.loads(pickled)), outputs(model))
    gc.disable()
    try:
        weight = weakref.ref(aoquant.load(tmp_path, torchao_config="int8wo").model.layers[0].self_attn.q_proj)
        assert weight() is None  # so that dropping a model frees its memory at once
    finally:
        gc.enable()


def test_remote_code_runs_only_when_trusted(tmp_path):
    model = float_checkpoint(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class MineConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class MineForCausalLM(LlamaForCausalLM):\n    config_class = MineConfig\n"
    )
    classes = {"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.MineForCausalLM"}
    edit_config(tmp_path, auto_map=classes, architectures=["MineForCausalLM"])
    assert type(aoquant.load(tmp_path)) is type(model)
    edit_config(tmp_path, model_type="mine")
    for trust in (False, None):
        with pytest.raises(ValueError, match="trust_remote_code"):
            aoquant.load(tmp_path, trust_remote_code=trust)
    assert not (tmp_path / "ran").exists()
    loaded = aoquant.load(tmp_path, torchao_config="int8wo", trust_remote_code=True)
    assert type(loaded).__name__ == "MineForCausalLM"
    aoquant.save(loaded, tmp_path / "out")
    assert torch.equal(outputs(aoquant.load(tmp_path / "out", trust_remote_code=True)), outputs(loaded))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantization": "gptq"}, ValueError, "gptq was asked for.*is awq"),
        ({"torchao_config": "int8wo"}, ValueError, "is already int4wo-128"),
        ({"torchao_config": "int4wo-12"}, ValueError, "Did you mean"),
        ({"exclude": "mlp"}, ValueError, "need a config string"),
        ({"kernel": "marlin"}, ValueError, "marlin"),
        ({"torchao_cofig": "int8wo"}, TypeError, "Did you mean torchao_config="),
        ({"ignore_mismatched_sizes": True}, TypeError, "random"),
    ],
)
def test_options_that_contradict_the_checkpoint(tmp_path, options, error, message):
    quantized_checkpoint(tmp_path, AWQ, **ONE)
    with pytest.raises(error, match=message):
        aoquant.load(tmp_path, **options)


def test_the_checkpoints_own_scheme_is_harmless(tmp_path):
    quantized_checkpoint(tmp_path, AWQ, **ONE)
    assert_same_model(aoquant.load(tmp_path, torchao_config="int4wo-128"), aoquant.load(tmp_path))


DEVICES = [("cpu", None), pytest.param("cuda", "marlin", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "kernel"), DEVICES)
@pytest.mark.parametrize(
    ("layout", "family", "dtype"),
    [
        ("awq-gemm", "llama", torch.float16),
        ("awq-gemm", "qwen2_moe", torch.bfloat16),
        ("gptq-act_order", "llama", torch.bfloat16),
        ("gptq-act_order", "mixtral", torch.float16),
        ("fp8-block", "qwen3_moe", torch.bfloat16),
        ("mxfp4", "gpt_oss", torch.bfloat16),
    ],
)
def test_the_fast_kernel_gives_the_references_logits(tmp_path, device, kernel, layout, family, dtype):
    # Every token takes every expert, so that rounding cannot change the routing.
    sizes = {"num_experts_per_tok": 4} if family != "llama" else {}
    if layout == "mxfp4":
        mxfp4_checkpoint(tmp_path, dtype, **sizes)
    else:
        quantized_checkpoint(tmp_path, TOOL_FREE[layout], family, dtype, **sizes)
    model = aoquant.load(tmp_path, device_map="auto" if device == "cuda" else device)
    reference = aoquant.load(tmp_path, device_map=device, kernel="reference")
    for name, tensor in quantized(reference).items():
        fast = model.get_parameter(name)
        assert fast.device.type == device and kernel in (None, fast.kernel), (name, fast.notes)
        assert fast.unpack().same_as(tensor.unpack()), name
    for shape in ((1, 1), (3, 23)):
        ids = torch.randint(3, 150, shape)
        assert_close(outputs(model, ids), outputs(reference, ids))


@pytest.mark.parametrize(("device", "kernel"), DEVICES)
def test_loading_and_saving_on_a_device_changes_no_code(tmp_path, device, kernel):
    expected = aoquant.apply_quant(float_checkpoint(tmp_path, "mixtral", torch.bfloat16), "int4wo-128")
    model = aoquant.load(tmp_path, torchao_config="int4wo-128", device_map=device, kernel=kernel)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    aoquant.save(model, tmp_path / "out")
    again = quantized(aoquant.load(tmp_path / "out"))
    assert all(again[name].unpack().same_as(tensor.unpack()) for name, tensor in quantized(expected).items())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.parametrize("experts", [0, 8])
def test_memory_peaks_near_the_quantized_size_plus_one_layer(tmp_path, experts):
    flags = ["--experts", str(experts), "--output", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.loading", *flags], cwd=Path(__file__).parents[2], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 6 and [row for row in rows if row["host"] > row["limit"]] == []


@pytest.mark.real
def test_gpt2_by_its_hub_name():
    """Its keys lack the base prefix, its head is tied, and it has stale buffers."""
    name = "openai-community/gpt2"
    expected = aoquant.apply_quant(transformers.AutoModelForCausalLM.from_pretrained(name), "int8wo")
    model = aoquant.load(name, torchao_config="int8wo")
    assert model.name_or_path == name
    assert_same_model(model, expected)
