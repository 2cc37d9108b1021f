"""Training beside quantized weights in two real processes, against one process that has float weights."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import aoquant


def adapted(seed, config, **options):
    """A trainable layer in front of two frozen ones, so that its gradient passes through them."""
    torch.manual_seed(seed)
    frozen = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False)
    return nn.Sequential(nn.Linear(64, 64, bias=False), aoquant.apply_quant(frozen, config, **options))


def train(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    inputs = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(9))
    for config in ("int4wo-32", "int8wo", "fp8wo"):
        twin = aoquant.dequantize(adapted(0, config))
        twin(inputs).square().mean().backward()

        # Rank 1 starts with other values, on another kernel.
        model = adapted(rank, config, kernel="reference" if rank else None)
        wrapped = DistributedDataParallel(model)
        wrapped(inputs[rank]).square().mean().backward()
        assert torch.equal(model[1][0].weight.dequantize(), twin[1][0].weight)
        torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad, atol=1e-6, rtol=1e-4)

    model = adapted(0, config)
    with pytest.raises(NotImplementedError, match=r"fully_shard\(module, ignored_params="):
        fully_shard(copy.deepcopy(model), mesh=(mesh := dist.init_device_mesh("cpu", (2,))))
    fully_shard(model, mesh=mesh, ignored_params={p for p in model.parameters() if not p.requires_grad})
    model(inputs[rank]).square().mean().backward()
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), twin[0].weight.grad, atol=1e-6, rtol=1e-4)

    with pytest.raises(ValueError, match="quantized differently"):
        DistributedDataParallel(adapted(0, "int8wo" if rank else "int4wo-32"))
    dist.destroy_process_group()


def test_ddp_and_fsdp_give_the_gradients_of_the_whole_batch(tmp_path, pytestconfig):
    lines = [[sys.executable, "-m", "tests.nn.test_ddp", str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(line, cwd=pytestconfig.rootpath) for line in lines]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2])
