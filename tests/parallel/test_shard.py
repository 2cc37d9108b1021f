import pytest

from tests.parallel import cases
from tests.parallel.world import FAMILIES, MORE_FAMILIES
from tests.weights import TABLE_STRINGS

STRINGS = ["int4wo-128", "int8wo", "fp8wo", None]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_whole_models(world, family, size):
    for string in STRINGS if family == "llama" else [STRINGS[0], STRINGS[size - 1]]:
        world.run(size, cases.same_logits, family, string, 1, {})


@pytest.mark.parametrize("string", TABLE_STRINGS)
def test_tables_and_tensor_scales_are_split_with_their_experts(world, string):
    world.run(3, cases.same_logits, "qwen2_moe", string, 1, {})


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_head_norms_sinks_interleaved_experts_and_latent_attention(world, family):
    for size, string, ep_size in [(2, None, 1), (3, "int4wo-128", 1), (4, "int8wo", 2)]:
        world.run(size, cases.same_logits, family, string, ep_size, {})


@pytest.mark.parametrize("q_lora_rank", [128, None])
def test_latent_attention_is_split_where_the_plan_is_silent(world, q_lora_rank):
    config = {"base_model_tp_plan": {}, "q_lora_rank": q_lora_rank}
    world.run(2, cases.same_logits, "deepseek_v3", "int4wo-128", 1, config)


@pytest.mark.parametrize(
    ("family", "size", "ep_size", "config"),
    [
        ("llama", 2, 1, {"attention_bias": True, "mlp_bias": True, "intermediate_size": 200}),
        ("llama", 2, 1, {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("phi3", 4, 1, {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("mixtral", 4, 1, {"intermediate_size": 1408}),
        ("mixtral", 2, 1, {"intermediate_size": 640}),
        ("mixtral", 3, 3, {}),
        ("qwen2_moe", 4, 2, {"mlp_only_layers": [0]}),
        ("gpt_oss", 2, 2, {}),
        ("qwen3_moe", 4, 4, {"mlp_only_layers": [0]}),
    ],
)
@pytest.mark.parametrize("string", ["int4wo-128", pytest.param(None, marks=pytest.mark.slow)])
def test_uneven_sizes_biases_and_experts_across_ranks(world, family, size, ep_size, config, string):
    world.run(size, cases.same_logits, family, string, ep_size, config)


@pytest.mark.parametrize(("family", "ep_size"), [("phi3", 1), ("qwen2_moe", 3)])
def test_generation_gives_the_whole_models_tokens(world, family, ep_size):
    world.run(3, cases.same_tokens, family, ep_size)


@pytest.mark.parametrize(("family", "ep_size"), [pytest.param("phi3", 1, marks=pytest.mark.slow), ("qwen2_moe", 2)])
def test_the_decode_step_traces_as_one_graph(world, family, ep_size):
    world.run(2, cases.compiled_decoder, family, ep_size)


def test_ranks_with_different_seeds_sample_alike(world):
    first, second = world.run(2, cases.sampled)
    assert first == second


@pytest.mark.parametrize(("string", "ep_size"), [("int4wo-128", 1), ("int4wo-128", 2), ("int8dq", 1)])
def test_slices_keep_the_fast_kernel(world, string, ep_size):
    world.run(4, cases.own_kernels, string, "qwen2_moe", ep_size)


def test_refusals_name_what_works_and_change_nothing(world, tmp_path):
    world.run(4, cases.model_refusals, tmp_path)
    assert not list(tmp_path.iterdir())
