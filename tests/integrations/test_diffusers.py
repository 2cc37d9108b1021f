"""A tiny Flux pipeline, and some other diffusers models, through every call that takes them."""

import copy
import fnmatch
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import aoquant
from aoquant import cli
from aoquant.nn.tensor import QuantTensor
from tests.pretrained import letter_tokenizer

diffusers = pytest.importorskip("diffusers")

ATTENTION = "transformer_blocks.0.attn"


def flux_transformer():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    layers = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": [8, 12, 12]}
    return diffusers.FluxTransformer2DModel(in_channels=4, **sizes, **layers).eval()


def flux():
    torch.manual_seed(0)
    tokenizer, ids = letter_tokenizer(model_max_length=16), {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    clip = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    t5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    vae = {"block_out_channels": [4], "latent_channels": 1, "norm_num_groups": 1, "shift_factor": 0.1}
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(**vae).eval(),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=128, **clip, **ids)).eval(),
        tokenizer,
        transformers.T5EncoderModel(transformers.T5Config(vocab_size=128, **t5)).eval(),
        tokenizer,
        flux_transformer(),
    )


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 16, "output_type": "pt"}
    return pipeline("a red fox", generator=torch.Generator().manual_seed(0), **options).images


def assert_same_but_for_sums(found, wanted):
    """The kernels add in another order, and may scale in bfloat16."""
    assert (found - wanted).abs().max() <= torch.finfo(torch.bfloat16).eps


def schemes(owner):
    return {each.name: each.scheme for each in aoquant.report(owner).weights if each.scheme}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    flux().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.mark.parametrize("string", ["int4wo-32", "int8wo", "nf4wo-64", "fp8wo"])
def test_the_image_is_the_same_after_saving_and_near_the_dequantized_twins(string, tmp_path):
    pipeline = flux()
    floats = image(pipeline)
    assert aoquant.apply_quant(pipeline, string) is pipeline
    wanted = image(pipeline)
    assert not torch.equal(wanted, floats)
    aoquant.save(pipeline, tmp_path, max_shard_size="100kB")
    assert (tmp_path / "transformer" / "model.safetensors.index.json").exists()
    loaded = aoquant.load(tmp_path)
    assert (type(loaded), schemes(loaded)) == (type(pipeline), schemes(pipeline))
    assert torch.equal(image(loaded), wanted)
    assert not schemes(aoquant.dequantize(loaded))
    assert_same_but_for_sums(image(loaded), wanted)
    assert (image(loaded) - wanted).norm() < (floats - wanted).norm() / 4


def test_only_the_denoisers_blocks_are_quantized_by_default():
    pipeline = aoquant.apply_quant(flux(), "int8wo", exclude="ff_context", include="x_embedder")
    parts = {tuple(name.split(".")[:2]) for name in schemes(pipeline)}
    assert parts == {
        ("transformer", each) for each in ("transformer_blocks", "single_transformer_blocks", "x_embedder")
    }
    reasons = {each.name: each.reason for each in aoquant.report(pipeline).weights}
    assert "input, time or output layer" in reasons["transformer.proj_out.weight"]
    assert "excluded" in reasons["transformer.transformer_blocks.0.ff_context.net.2.weight"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_quantizing_while_loading_gives_what_quantizing_after_does(source, dtype):
    choices = {"exclude": "ff_context", "include": "x_embedder"}
    config = {"*": "int4wo-32", "transformer.single_transformer_blocks": "int8wo"}
    after = diffusers.DiffusionPipeline.from_pretrained(source, dtype=dtype)
    aoquant.apply_quant(after, config, **choices)
    during = aoquant.load(source, torchao_config=config, dtype=dtype, **choices)
    assert aoquant.report(during).weights == aoquant.report(after).weights
    assert torch.equal(image(during), image(after))


def test_a_quantized_text_encoder_goes_along(tmp_path):
    pipeline = aoquant.apply_quant(flux(), "int8wo")
    aoquant.apply_quant(pipeline.text_encoder_2, "int4wo-32")
    pipeline.save_pretrained(tmp_path)
    loaded = aoquant.load(tmp_path)
    assert schemes(loaded) == schemes(pipeline)
    assert any(name.startswith("text_encoder_2.") for name in schemes(loaded))
    assert torch.equal(image(loaded), image(pipeline))


def test_variants_and_given_components(tmp_path):
    pipeline = flux().to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path, variant="bf16", max_shard_size="100kB")
    with pytest.raises(ValueError, match="variant="):
        aoquant.load(tmp_path)
    loaded = aoquant.load(tmp_path, torchao_config="int8wo", variant="bf16", vae=pipeline.vae)
    assert (loaded.vae, loaded.transformer.dtype) == (pipeline.vae, torch.bfloat16)
    assert schemes(loaded) == schemes(aoquant.apply_quant(pipeline, "int8wo"))


def test_a_hub_name_is_fetched_by_diffusers(source, tmp_path, monkeypatch):
    (tmp_path / "model_index.json").write_bytes((source / "model_index.json").read_bytes())
    calls = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: tmp_path)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "download", lambda *a, **k: calls.append((a, k)) or source)
    assert schemes(aoquant.load("org/flux", torchao_config="int8wo", revision="v1"))
    assert calls == [(("org/flux",), {"revision": "v1"})]


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("subfolder", ["", "transformer"])
def test_one_model_of_the_hub_is_fetched_without_its_other_variants(subfolder, variant, tmp_path, monkeypatch):
    hub, cache, model = tmp_path / "hub", tmp_path / "cache", flux_transformer()
    for each in None, "fp16":
        model.save_pretrained(hub / subfolder, variant=each, max_shard_size="300kB")
    if subfolder:
        (hub / "model_index.json").write_text("{}")

    def download(name, allow_patterns, **options):
        (cache / subfolder).mkdir(parents=True, exist_ok=True)
        names = [path.relative_to(hub).as_posix() for path in hub.rglob("*.*")]
        for found in (found for pattern in allow_patterns for found in fnmatch.filter(names, pattern)):
            shutil.copy(hub / found, cache / found)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = ({"subfolder": subfolder} if subfolder else {}) | ({"variant": variant} if variant else {})
    loaded = aoquant.load("org/flux", torchao_config="int8wo", **options)
    assert schemes(loaded) == schemes(aoquant.apply_quant(model, "int8wo"))
    assert {"fp16" in path.name for path in cache.rglob("*.safetensors")} == {bool(variant)}


def test_a_denoiser_that_cannot_be_quantized_while_loading_is_named(source, tmp_path):
    with pytest.raises(ValueError, match="transformer that is passed in"):
        aoquant.load(source, torchao_config="int8wo", transformer=flux_transformer())
    for subfolder, words in ("transfomer", "spelling"), ("text_encoder", "AoQuantConfig"):
        with pytest.raises(ValueError, match=words):
            aoquant.load(source, torchao_config="int8wo", subfolder=subfolder)
    shutil.copy(source / "model_index.json", tmp_path)
    with pytest.raises(ValueError, match=r"no transformer/config\.json"):
        aoquant.load(tmp_path, torchao_config="int8wo")


def test_an_unused_tensor_of_a_float_model_is_an_error_only_if_it_is_a_layers(tmp_path):
    flux_transformer().save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {"caption_projection.y_embedding": torch.ones(2)}, file)
    with pytest.warns(UserWarning, match="y_embedding"):
        assert schemes(aoquant.load(tmp_path, torchao_config="int8wo"))
    for key in "proj_out.scale_weight", "transformer_blocks.1.attn.to_q.weight":
        save_file(tensors | {key: torch.ones(2)}, file)
        with pytest.raises(ValueError, match="no place for"):
            aoquant.load(tmp_path)


def test_a_model_whose_blocks_are_in_no_list_is_quantized_whole():
    model = diffusers.ModelMixin()
    model.norms = torch.nn.ModuleList([torch.nn.LayerNorm(32)])
    model.blocks = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    assert len(schemes(aoquant.apply_quant(model, "int8wo"))) == 2


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks
    )
    return model, (torch.randn(1, 4, 8, 8), 3, torch.randn(1, 5, 32))


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=16, **sizes)
    return model, (torch.randn(1, 4, 2, 4, 4), torch.tensor([3]), torch.randn(1, 5, 32))


@pytest.mark.parametrize("make", [unet, wan])
@torch.no_grad()
def test_a_model_alone(make, tmp_path):
    model, inputs = make()
    model.eval().save_pretrained(tmp_path)
    wanted = aoquant.apply_quant(model, "int8wo")(*inputs).sample
    assert torch.equal(aoquant.load(tmp_path, torchao_config="int8wo")(*inputs).sample, wanted)
    halved, theirs = (
        aoquant.load(tmp_path, dtype="bf16"),
        type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16),
    )
    for (name, found), (_, expected) in zip(
        *([*m.named_parameters(), *m.named_buffers()] for m in (halved, theirs)), strict=True
    ):
        assert (found.dtype, found.equal(expected)) == (expected.dtype, True), name
    model.fuse_qkv_projections()
    assert any(".to_qkv." in name for name in schemes(model))
    assert_same_but_for_sums(model(*inputs).sample, wanted)
    aoquant.save(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert torch.equal(aoquant.load(tmp_path)(*inputs).sample, wanted)
    with pytest.raises(ValueError, match="aoquant-native"):
        type(model).from_pretrained(tmp_path)


def test_fused_projections_hold_the_same_codes():
    pipeline = aoquant.apply_quant(flux(), "int4wo-32")
    wanted, before, attention = image(pipeline), schemes(pipeline), pipeline.transformer.get_submodule(ATTENTION)
    pipeline.transformer.fuse_qkv_projections()
    rows = torch.cat(
        [each.weight.dequantize() for each in (attention.add_q_proj, attention.add_k_proj, attention.add_v_proj)]
    )
    assert torch.equal(attention.to_added_qkv.weight.dequantize(), rows)
    assert type(attention.to_qkv.weight) is QuantTensor
    assert_same_but_for_sums(image(pipeline), wanted)
    pipeline.transformer.unfuse_qkv_projections()
    assert schemes(pipeline) == before


def test_projections_of_different_schemes_are_fused_in_float_with_a_warning():
    pipeline = aoquant.apply_quant(flux(), {"*": "int4wo-32", "to_v": "int8wo"})
    wanted = image(pipeline)
    with pytest.warns(UserWarning, match="fused projections are float"):
        pipeline.transformer.fuse_qkv_projections()
    assert_same_but_for_sums(image(pipeline), wanted)


def test_a_lora_runs_on_quantized_weights(tmp_path):
    pytest.importorskip("peft")
    pipeline = aoquant.apply_quant(flux(), "int8wo")
    twin, plain = aoquant.dequantize(copy.deepcopy(pipeline)), image(pipeline)
    layer = f"transformer.{ATTENTION}.to_v"
    factors = {f"{layer}.lora_A.weight": torch.randn(4, 64), f"{layer}.lora_B.weight": torch.randn(64, 4)}
    for each in pipeline, twin:
        each.load_lora_weights(dict(factors))
    assert (image(pipeline) - plain).abs().max() > 4 * torch.finfo(torch.bfloat16).eps
    assert_same_but_for_sums(image(pipeline), image(twin))
    with pytest.raises(ValueError, match="unload_lora_weights"):
        aoquant.save(pipeline, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    pipeline.unload_lora_weights()
    assert torch.equal(image(pipeline), plain)


def test_what_does_not_apply_is_refused(source, tmp_path, capsys):
    pipeline = flux()
    for options in {"config": "int4wo-32", "method": "gptq"}, {"config": "auto-4.5bit"}:
        with pytest.raises(ValueError, match="plain rounding"):
            aoquant.apply_quant(pipeline, **options)
    for options, words in [
        ({"torchao_config": "int4wo-32", "method": "best"}, "plain rounding"),
        ({"device_map": "balanced"}, "one device"),
        ({"quantization": "awq"}, "for transformers models"),
        ({"torchao_config": "int8wo", "exclude": "nothing_of_the_name"}, "nothing_of_the_name"),
    ]:
        with pytest.raises(ValueError, match=words):
            aoquant.load(source, **options)
    aoquant.apply_quant(pipeline, "int8wo")
    with pytest.raises(ValueError, match="native format"):
        aoquant.save(pipeline, tmp_path, format="gguf")
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="not part of a diffusers model"):
        aoquant.save(pipeline.transformer, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    assert cli.main(["quantize", "--model", str(source), "--torchao-config", "int8wo", "--output", str(tmp_path / "a")])
    assert "is for diffusers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors, config: tensors.pop("proj_out.bias"), "lacks proj_out.bias"),
        (lambda tensors, config: tensors.update(stray=torch.ones(1)), "has stray"),
        (lambda tensors, config: tensors.pop(f"{ATTENTION}.to_q.weight_scales"), "to_q.weight_scales"),
        (lambda tensors, config: tensors["proj_out.bias"].fill_(torch.nan), "proj_out.bias"),
        (lambda tensors, config: config.update(num_layers="one"), "config.json makes no Flux"),
        (lambda tensors, config: config.update(in_channels=8), "the config needs"),
        (lambda tensors, config: config.update(_class_name="utils"), "not among diffusers' models"),
        (lambda tensors, config: config.update(quantization_config={"quant_method": "quanto"}), "another library"),
    ],
)
def test_damage_is_named(damage, words, tmp_path):
    aoquant.save(aoquant.apply_quant(flux_transformer(), "int4wo-32"), tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors, config := json.loads((tmp_path / "config.json").read_text()))
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=words):
        aoquant.load(tmp_path)
