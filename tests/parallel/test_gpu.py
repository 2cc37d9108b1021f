import pytest
import torch

from tests.checkpoint.checkpoints import TOOL_FREE, quantized_checkpoint
from tests.parallel import cases
from tests.parallel.world import Worlds

# The CPU tries the tests themselves.
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    worlds = Worlds(tmp_path_factory.mktemp("pair"), "spawn")
    yield worlds
    worlds.close()


def test_two_ranks_on_one_card_give_the_whole_logits_through_marlin(pair, tmp_path, device):
    pair.run(2, cases.own_kernels, "int4wo-128", "llama", 1, device)
    pair.run(2, cases.own_kernels, "int4wo-128", "qwen2_moe", 2, device)
    quantized_checkpoint(tmp_path, TOOL_FREE["awq-gemm"], dtype=torch.bfloat16, num_hidden_layers=1)
    pair.run(2, cases.loaded_on_its_own_kernel, tmp_path, device)


def test_a_group_of_one_on_nccl_is_captured(pair, device):
    pair.run(2, cases.alone_in_a_graph, device)
