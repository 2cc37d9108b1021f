import pytest
import torch

import aoquant
from tests import packers
from tests.checkpoint.checkpoints import PROJECTION, TOOL_FREE, float_checkpoint, mxfp4_checkpoint, quantized_checkpoint
from tests.parallel import cases
from tests.parallel.world import FAMILIES
from tests.tiny_models import outputs


@pytest.mark.parametrize("family", FAMILIES)
def test_float_checkpoints_are_quantized_whole_and_then_cut(world, tmp_path, family):
    float_checkpoint(tmp_path, family, tie_word_embeddings=family == "qwen2")
    for size, string in [(2, "fp8wo"), (3, "int4wo-128"), (4, "int8wo")]:
        world.run(size, cases.loaded, tmp_path, string, 1, None)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["awq-gemm", "gptq-act_order"])
def test_quantized_checkpoints_give_their_float_twins_logits(world, tmp_path, layout, family):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    twin, _ = quantized_checkpoint(tmp_path, TOOL_FREE[layout], family, **sizes)
    for size, ep_size in [(2, 1), (3, 1), (4, 2 if family in FAMILIES[3:] else 1)]:
        world.run(size, cases.loaded, tmp_path, None, ep_size, outputs(twin).tolist())


@pytest.mark.parametrize(
    ("layout", "family", "size", "ep_size"),
    [
        ("compressed-int4-asym", "qwen2_moe", 3, 1),
        ("compressed-int4-act_order", "phi3", 2, 1),
        pytest.param("compressed-int8", "mixtral", 4, 2, marks=pytest.mark.slow),
        ("compressed-fp8-block", "qwen2", 3, 1),
        pytest.param("compressed-mxfp4", "llama", 4, 1, marks=pytest.mark.slow),
        pytest.param("compressed-nvfp4", "qwen3_moe", 3, 1, marks=pytest.mark.slow),
        ("fp8-block", "qwen3_moe", 3, 1),
        pytest.param("fp8-static", "mixtral", 2, 1, marks=pytest.mark.slow),
    ],
)
def test_compressed_tensors_and_fp8_checkpoints(world, tmp_path, layout, family, size, ep_size):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    twin, _ = quantized_checkpoint(tmp_path, packers.LAYOUTS[layout], family, **sizes)
    world.run(size, cases.loaded, tmp_path, None, ep_size, outputs(twin).tolist())


def test_gpt_oss_in_mxfp4_and_in_float(world, tmp_path):
    expected = outputs(mxfp4_checkpoint(tmp_path / "mxfp4", num_hidden_layers=1)).tolist()
    for size, ep_size in [(3, 1), (4, 2)]:
        world.run(size, cases.loaded, tmp_path / "mxfp4", None, ep_size, expected)
    float_checkpoint(tmp_path / "float", "gpt_oss", num_hidden_layers=1)
    for string in ("int4wo-64", None):
        world.run(2, cases.loaded, tmp_path / "float", string, 1, None)


def test_act_order_attention_is_padded_or_exchanged(world, tmp_path):
    """Groups of 32 cannot be cut at all without padding, which only a wide MLP makes small."""
    for width, exchanges in ((256, True), (4096, False)):
        sizes = {"intermediate_size": width, "num_hidden_layers": 1}
        twin, _ = quantized_checkpoint(tmp_path / str(width), TOOL_FREE["gptq-act_order"], **sizes)
        notes = world.run(2, cases.loaded, tmp_path / str(width), None, 1, outputs(twin).tolist())
        assert ["all-gather its inputs" in each for each in notes] == [exchanges] * 2
    world.run(2, cases.compiled_exchange, tmp_path / "256")


def test_slices_that_are_read_keep_the_fast_kernel(world, tmp_path):
    quantized_checkpoint(tmp_path, TOOL_FREE["awq-gemm"], dtype=torch.bfloat16, num_hidden_layers=1)
    world.run(2, cases.loaded_on_its_own_kernel, tmp_path, "cpu")


@pytest.mark.slow
@pytest.mark.real
def test_the_granite_mixture(world):
    world.run(2, cases.real_logits, "ibm-granite/granite-3.1-1b-a400m-instruct", "int4wo-128", 1)


def test_a_float_layer_follows_an_act_order_neighbour(world, tmp_path):
    def chosen(module):
        return PROJECTION.search(module) and not module.endswith("up_proj")

    twin, _ = quantized_checkpoint(tmp_path, TOOL_FREE["gptq-act_order"], chosen=chosen, mlp_bias=True)
    world.run(2, cases.loaded, tmp_path, None, 1, outputs(twin).tolist())


@pytest.mark.parametrize(
    ("layout", "size", "most"), [(None, 4, 1.01), ("gptq-act_order", 2, 1.1), ("gptq-act_order", 4, 1.1)]
)
def test_a_rank_keeps_little_more_than_its_share(world, tmp_path, layout, size, most):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_key_value_heads": 4, "num_hidden_layers": 1}
    if layout:
        quantized_checkpoint(tmp_path, TOOL_FREE[layout], **sizes)
    else:
        float_checkpoint(tmp_path, **sizes)
    assert max(world.run(size, cases.loaded_bytes, tmp_path, None if layout else "int4wo-128")) <= most


def test_refusals_on_the_ranks(world, tmp_path):
    float_checkpoint(tmp_path / "llama", num_attention_heads=2)
    float_checkpoint(tmp_path / "gpt2", "gpt2")
    world.run(3, cases.load_refusals, tmp_path / "llama", tmp_path / "gpt2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 2}, "torchrun --nproc-per-node 2"),
        ({"tp_size": 0}, "at least 1"),
        ({"tp_size": "2"}, "whole number"),
        ({"ep_size": 2}, "must divide tp_size"),
        ({"tp_size": 2, "torchao_config": "auto-4.5bit"}, "aoquant quantize"),
        ({"tp_size": 2, "torchao_config": "int4wo", "method": "gptq"}, "aoquant quantize"),
    ],
)
def test_refusals_before_any_rank_is_sought(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        aoquant.load(tmp_path, **options)
