"""Checkpoints that hold known tensors under other names or configs load with their exact values."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import aoquant
from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.formats import FormatError
from tests import packers
from tests.checkpoint.checkpoints import (
    assert_close,
    edit_config,
    edit_tensors,
    float_checkpoint,
    quantized,
    quantized_checkpoint,
)
from tests.tiny_models import outputs
from tests.weights import exact

pytestmark = pytest.mark.filterwarnings("error:.*does not know")
ONE = {"num_hidden_layers": 1}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int", "autoround_version": "0.10"}
BLOCK = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(shape, block, name, dtype=torch.float32):
    """Random tensors by suffix, and their values. A block of None is one scale."""
    codes = (torch.randn(shape) * 60).clamp(-448, 448).to(torch.float8_e4m3fn)
    rows, columns = (min(size, limit) for size, limit in zip(block or shape, shape, strict=True))
    exponents = torch.randint(113, 117, (-(-shape[0] // rows), -(-shape[1] // columns)), dtype=torch.uint8)
    scales = (exponents - 127.0).exp2()
    values = codes.float() * torch.kron(scales, torch.ones(rows, columns))[: shape[0], : shape[1]]
    scales = exponents.view(dtype) if dtype.itemsize == 1 else scales
    return {".weight": codes, f".{name}": scales if block else scales.reshape(())}, values


def fp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    exponents = torch.randint(119, 122, (shape[0], shape[1] // 32), dtype=torch.uint8)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int8)
    values = E2M1[codes.long()] * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    return {".weight": packed, ".scale": exponents.view(torch.float8_e8m0fnu)}, values


def nvfp4(shape):
    codes, whole = torch.randint(16, shape, dtype=torch.uint8), torch.rand(()).add(0.5) * 2.0**-14
    scales = torch.rand(shape[0], shape[1] // 16).mul(448).to(torch.float8_e4m3fn)
    tensors = {".weight": codes[:, ::2] + 16 * codes[:, 1::2], ".weight_scale": scales, ".weight_scale_2": whole}
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * whole
    return tensors | {".input_scale": torch.tensor(0.1)}, values


def int4_stack(shape):
    codes, scales = torch.randint(16, shape), torch.rand(*shape[:-1], shape[-1] // 32).add(0.5).div(128).bfloat16()
    words = sum(codes[..., place::8] << 4 * place for place in range(8)).int()
    return {"_packed": words, "_scale": scales}, (codes - 8) * scales.float().repeat_interleave(32, -1)


def repack(folder, model, pack):
    """Packs the tensors for which `pack(module, shape)` gives a result, and returns the float model of those values."""
    floats = {}

    def change(tensors):
        floats.update(tensors)
        for key, tensor in list(tensors.items()):
            module = key.removesuffix(".weight")
            if tensor.ndim > 1 and (made := pack(module, tensor.shape)):
                del tensors[key]
                tensors |= {module + suffix: part for suffix, part in made[0].items()}
                floats[key] = made[1]

    edit_tensors(folder, change)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats, dtype=torch.float32)


def assert_loads(folder, twin, count, **options):
    model = aoquant.load(folder, kernel="reference", **options)
    found = quantized(model)
    assert len(found) == count
    schemes = {str(tensor.spec.scheme) for tensor in found.values()}
    for name, tensor in aoquant.dequantize(model).named_parameters():
        assert torch.equal(tensor, twin.get_parameter(name)), name
    return schemes


def llama(folder, block, name, dtype=torch.float32, **more):
    def pack(module, shape):
        tensors, values = fp8(shape, block, name, dtype)
        return module.endswith("_proj") and (
            tensors | {f".{key}": value.clone() for key, value in more.items()},
            values,
        )

    return repack(folder, float_checkpoint(folder, **ONE), pack)


def side_file(folder, algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    content = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))


def small(folder, kind, **more):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, num_key_value_heads=1, **sizes, **ONE, **more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("layout", "packing"),
    [
        ("gptq-sym", None),
        ("gptq-asym", "auto_round:auto_gptq"),
        ("gptq-v2", "auto_round"),
        ("gptq-v2", "auto_round:gptqmodel"),
        ("awq-gemm", "auto_round:auto_awq"),
        ("awq-gemm-sym", "auto_round:auto_awq"),
    ],
)
def test_auto_round(tmp_path, layout, packing):
    layout = packers.LAYOUTS[layout]
    config = ROUND | {"packing_format": packing, "sym": layout.scheme.symmetric, "group_size": layout.scheme.group_size}
    config["extra_config"] = {"lm_head": {"bits": 16, "data_type": "fp", "group_size": 32}}
    twin, _ = quantized_checkpoint(tmp_path, replace(layout, config=config), **ONE)
    assert_loads(tmp_path, twin, 7, quantization="auto_round")


@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj", "mlp.up_proj", "layers.1", r"\.1\..*up_"])
def test_auto_round_overrides_with_negative_scales(key):
    extra = {key: {"bits": 8, "group_size": 32}}
    if "*" in key:
        extra[".*up_proj"] = {"group_size": 64}  # the first pattern wins
    format = formats.from_config(ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": extra})
    modules = {"model.layers.1.mlp.up_proj": packers.gptq(8, 32), "model.layers.10.mlp.down_proj": packers.gptq()}
    for module, layout in modules.items():
        weight = layout.weight(64, 256)
        weight.scales[::2] *= -1
        assert torch.equal(exact(format.read(module, layout.pack(weight), (64, 256))), exact(weight))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ROUND | {"data_type": "nv_fp"}, "'nv_fp' is not read"),
        (ROUND | {"extra_config": {"up_proj": {"data_type": "mx_fp"}}}, "'mx_fp' is not read"),
        (ROUND | {"packing_format": "auto_round:mlx"}, "mlx' is not read"),
        (ROUND | {"sym": False}, "packing_format is missing"),
        (ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is not read"),
        (ROUND | {"bits": 2}, "not 2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ' is not read"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "'W4A8_AWQ' is not read"),
    ],
)
def test_what_is_not_read_is_called_that(config, message):
    with pytest.raises(FormatError, match=message):
        formats.from_config(config)


@pytest.mark.parametrize(
    "config", [None, {"quant_method": "modelopt"}, {"quant_algo": "FP8", "config_groups": {"a": {}}}]
)
def test_modelopt_fp8(tmp_path, config):
    twin = llama(tmp_path, None, "weight_scale", input_scale=torch.tensor(0.1))
    side_file(tmp_path, "FP8")
    edit_config(tmp_path, quantization_config=config)
    assert assert_loads(tmp_path, twin, 7) == {"fp8wo"}


@pytest.mark.parametrize(
    ("algorithm", "block", "dtype", "scheme"),
    [
        ("FP8_PER_CHANNEL_PER_TOKEN", (1, 1 << 20), torch.float32, "fp8dq-per_row"),
        ("FP8_PB_WO", (128, 128), torch.float32, "fp8wo-128"),
        ("MXFP8", (1, 32), torch.uint8, "fp8wo-32"),
    ],
)
def test_modelopt_without_a_side_file(tmp_path, algorithm, block, dtype, scheme):
    twin = llama(tmp_path, block, "weight_scale", dtype)
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert assert_loads(tmp_path, twin, 7) == {scheme}


def test_a_side_file_counts_only_for_modelopts_tensors(tmp_path):
    side_file(tmp_path, "INT4_AWQ")
    twin = float_checkpoint(tmp_path, **ONE)
    assert_loads(tmp_path, twin, 0)
    twin = llama(tmp_path, (128, 128), "weight_scale")
    with pytest.raises(FormatError, match=r"hf_quant_config\.json.*'INT4_AWQ' is not read"):
        aoquant.load(tmp_path)
    edit_config(tmp_path, quantization_config=BLOCK)
    assert_loads(tmp_path, twin, 7)


@pytest.mark.parametrize("named", ["as stored", "as an engine does", "fp8"])
def test_nvfp4_experts_and_head_beside_fp8_attention(tmp_path, named):
    """Every expert's gate, up and down projection has its own tensor scale."""
    layers = {}

    def pack(module, shape):
        if ".experts." in module or module == "lm_head":
            layers[module] = {"quant_algo": "W4A16_NVFP4" if module == "lm_head" else "NVFP4", "group_size": 16}
            return nvfp4(shape)
        if "self_attn" in module:
            layers[module] = {"quant_algo": "FP8"}
            return fp8(shape, None, "weight_scale")

    twin = repack(tmp_path, float_checkpoint(tmp_path, "qwen3_moe", **ONE), pack)
    layers = {("" if named == "as stored" else "other.") + module: each for module, each in layers.items()}
    plain = {"quant_method": "fp8", "activation_scheme": "static"}
    edit_config(tmp_path, quantization_config=plain if named == "fp8" else MIXED | {"quantized_layers": layers})
    assert assert_loads(tmp_path, twin, 4 + 2 + 1) == {"nvfp4wo", "fp8wo"}


def test_nvfp4_without_its_tensor_scale_is_refused():
    tensors = {suffix[1:]: tensor for suffix, tensor in nvfp4((8, 32))[0].items() if suffix != ".weight_scale_2"}
    with pytest.raises(FormatError, match="weight_scale_2 is missing"):
        formats.from_config({"quant_method": "modelopt", "quant_algo": "NVFP4"}).read("proj", tensors)


@pytest.mark.parametrize("block", [[1, 32], None])
def test_mxfp8(tmp_path, block):
    twin = llama(tmp_path, (1, 32), "weight_scale_inv", torch.uint8)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp8", "weight_block_size": block})
    assert_close(outputs(aoquant.load(tmp_path, kernel="reference")), outputs(twin))
    assert assert_loads(tmp_path, twin, 7) == {"fp8wo-32"}


@pytest.mark.skipif("deepseek_v4" not in transformers.CONFIG_MAPPING, reason="this transformers has no DeepSeek-V4")
@pytest.mark.parametrize("fp4_experts", [False, True])
def test_deepseek_v4(tmp_path, fp4_experts):
    def pack(module, shape):
        if fp4_experts and ".experts." in module:
            return fp4(shape)
        chosen = module.endswith(("w1", "w2", "w3", "wq_a", "wq_b", "wkv", "wo_b"))
        return chosen and fp8(shape, (128, 128), "scale", torch.float8_e8m0fnu)

    sizes = {"head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 64, "o_lora_rank": 32, "o_groups": 2}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "num_hash_layers": 0}
    twin = repack(tmp_path, small(tmp_path, "deepseek_v4", compress_ratios=[0], **sizes, **experts), pack)
    edit_config(tmp_path, quantization_config=BLOCK | {"scale_fmt": "ue8m0"})
    assert len(assert_loads(tmp_path, twin, 4 + 3 + 2)) == 1 + fp4_experts


def gemma4(folder):
    experts = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
    return small(folder, "gemma4_text", head_dim=32, global_head_dim=32, hidden_size_per_layer_input=0, **experts)


def test_a_float_parameter_named_scale_stays_one(tmp_path):
    model = gemma4(tmp_path)
    assert any(name.endswith(".scale") for name in model.state_dict())
    twin = repack(tmp_path, model, lambda name, shape: name.endswith("q_proj") and fp8(shape, (128, 128), "scale"))
    edit_config(tmp_path, quantization_config=BLOCK)
    assert_loads(tmp_path, twin, 1)


def test_stacks_with_joined_suffixes(tmp_path):
    config = packers.compressed("pack-quantized", Scheme("int4", 32), "group").config
    twin = repack(tmp_path, gemma4(tmp_path), lambda name, shape: len(shape) == 3 and int4_stack(shape))
    edit_config(tmp_path, quantization_config=config)
    assert_loads(tmp_path, twin, 2)

    transposed = tmp_path / "gpt_oss"
    model = float_checkpoint(transposed, "gpt_oss", **ONE)
    repack(transposed, model, lambda name, shape: len(shape) == 3 and int4_stack(shape))
    edit_config(transposed, quantization_config=config)
    with pytest.raises(ValueError, match="that layout is not read"):
        aoquant.load(transposed)


def test_a_joined_stack_whose_gate_ends_inside_a_block_is_refused(tmp_path):
    """Its scales have one shape whether gate and up were quantized together or apart."""
    model = gemma4(tmp_path)
    config = packers.compressed("pack-quantized", Scheme("int4", 32), "group").config
    half = model.config.moe_intermediate_size
    (group,) = config["config_groups"].values()
    group["weights"] |= {"strategy": "block", "block_structure": [half + 8, 32], "group_size": None}

    def pack(name, shape):
        if len(shape) == 3:
            tensors, values = int4_stack(shape)
            return tensors | {"_scale": tensors["_scale"][:, :: half + 8].contiguous()}, values

    repack(tmp_path, model, pack)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match="packed together or apart"):
        aoquant.load(tmp_path)
