import pytest

import aoquant
from tests.hf.checkpoints import PROJECTION, TOOL_FREE, float_checkpoint, quantized_checkpoint
from tests.models import outputs
from tests.parallel import cases

FAMILIES = ["llama", "qwen2", "phi3", "mixtral", "qwen2_moe"]


@pytest.mark.parametrize("family", FAMILIES)
def test_float_checkpoints_are_quantized_whole_and_then_cut(world, tmp_path, family):
    float_checkpoint(tmp_path, family, tie_word_embeddings=family == "qwen2")
    for size, string in [(2, "fp8wo"), (3, "int4wo-128"), (4, "int8wo")]:
        world.run(size, cases.loaded, tmp_path, string, 1, None)


@pytest.mark.parametrize(
    ("layout", "family"),
    [*((layout, family) for layout in ("awq-gemm", "gptq-act_order") for family in FAMILIES), ("fp8-block", "llama")],
)
def test_quantized_checkpoints_give_their_float_twins_logits(world, tmp_path, layout, family):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    twin, _ = quantized_checkpoint(tmp_path, TOOL_FREE[layout], family, **sizes)
    for size, ep_size in [(2, 1), (3, 1), (4, 2 if family in FAMILIES[3:] else 1)]:
        world.run(size, cases.loaded, tmp_path, None, ep_size, outputs(twin).tolist())


def test_a_float_layer_follows_an_act_order_neighbour(world, tmp_path):
    def chosen(module):
        return PROJECTION.search(module) and not module.endswith("up_proj")

    twin, _ = quantized_checkpoint(tmp_path, TOOL_FREE["gptq-act_order"], chosen=chosen, mlp_bias=True)
    world.run(2, cases.loaded, tmp_path, None, 1, outputs(twin).tolist())


# An act-order o_proj is padded, and the more so with more ranks.
@pytest.mark.parametrize(
    ("layout", "size", "most"), [(None, 4, 1.01), ("gptq-act_order", 2, 1.1), ("gptq-act_order", 4, 1.2)]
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
