"""The sort by expert, where several blocks share it."""

import torch

from aoquant.kernels.cuda.gemm.gemm import max_m_blocks
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.moe.experts import sort_launch
from aoquant.kernels.cuda.runtime import Gpu, bind
from tests.kernels.cuda.cases import own, problem


def test_each_slot_lies_in_one_m_block_of_its_expert(marlin_device):
    ids, layout = torch.randint(71, [2501], device=marlin_device), problem(own("int4wo-128"), "sm_80", 1).layout
    grouped = Problem(layout, Gpu.of(ids.get_device()), True, len(ids), num_experts=70)
    start = 4 + 4 * max_m_blocks(grouped, 16)
    routes = ids.new_full([start + len(ids)], -1, dtype=torch.int32)
    bind(sort_launch(grouped, 16), ids.get_device())(topk_ids=ids, routes=routes)
    seen = []
    for expert, first, count, _ in routes[4:start].view(-1, 4)[: routes[0]].tolist():
        slots = routes[start + first : start + first + count]
        assert 0 < count <= 16 and (ids[slots] == expert).all()
        seen += slots.tolist()
    assert sorted(seen) == list(range(len(ids)))
