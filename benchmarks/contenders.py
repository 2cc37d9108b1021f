"""Each contender of kernels.py, as a function from float weights to something to call."""

import json
from dataclasses import replace

import torch

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.nn.tensor import QuantTensor
from benchmarks import vllm_peers

BF16 = torch.bfloat16
HUMMING = {
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
    "fp8": {"dtype": "float8e4m3"},
}


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def ours(string, *, dtype=BF16, scale_dtype=None, act_order=False):
    def make(matrix):
        order = torch.randperm(matrix.shape[1], device=matrix.device).int() if act_order else None
        weight = round_to_nearest(matrix[:, order] if act_order else matrix, parse(string))
        weight = replace(weight, scales=weight.scales.to(scale_dtype or weight.scales.dtype), order=order)
        return linear(QuantTensor.from_weight(weight, dtype, kernel="marlin"))

    return make


def stock(config):
    def make(matrix):
        import torchao.quantization as ao

        layer = linear(matrix.clone())
        ao.quantize_(layer, config(ao))
        return layer

    return make


def humming(element):
    def make(matrix):
        from humming.layer import HummingLayer

        experts = {"num_experts": len(matrix)} if matrix.ndim == 3 else {}
        layer = HummingLayer(*matrix.shape[-2:], dict(HUMMING[element]), torch_dtype=BF16, **experts).cuda()
        layer.load_from_unquantized(matrix)
        layer.transform()
        return layer

    return make


# name: (bits a weight, maker)
DENSE = {
    "bf16": (16, lambda matrix: linear(matrix.clone())),
    "torchao-int4": (4, stock(lambda ao: ao.Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d"))),
    "torchao-int8wo": (8, stock(lambda ao: ao.Int8WeightOnlyConfig())),
    "torchao-fp8wo": (8, stock(lambda ao: ao.Float8WeightOnlyConfig())),
    "torchao-fp8dq": (8, stock(lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()))),
    "humming-int4": (4, humming("int4")),
    "humming-fp8": (8, humming("fp8")),
    **vllm_peers.DENSE,
    "int4wo-128": (4, ours("int4wo-128")),
    # What AWQ and GPTQ checkpoints load as: float16 scales, and float16 activations unless bfloat16 is asked for.
    "int4-awq": (4, ours("int4wo-128", dtype=torch.float16, scale_dtype=torch.float16)),
    "int4-awq-bf16": (4, ours("int4wo-128", scale_dtype=torch.float16)),
    "int4-act-order": (4, ours("int4wo-128", dtype=torch.float16, scale_dtype=torch.float16, act_order=True)),
    **{string: (4, ours(string)) for string in ("nvfp4wo", "mxfp4wo", "nf4wo-64", "iq4wo-32")},
    **{string: (8, ours(string)) for string in ("int8wo", "fp8wo", "int8dq", "fp8dq")},
}


def input_for(layer, x):
    return x.to(layer.weight.dtype) if isinstance(getattr(layer, "weight", None), QuantTensor) else x


# A maker of experts takes both float stacks and gives `prepare(x, ids, shares)`, which does the untimed work and gives
# the timed call and a function that runs the whole layer for the check. Tokens are sorted by expert beforehand.
# The peers are timed on their two matmuls alone; ours include the gate and the weighted sum, which are fused in.


def gate(gate_up):
    return torch.nn.functional.silu(gate_up[:, : gate_up.shape[1] // 2]) * gate_up[:, gate_up.shape[1] // 2 :]


def two_matmuls(first, second, shares, unsort=lambda rows: rows):
    def timed():
        both = first()
        return second(both.view(-1)[: both.numel() // 2].view(len(both), -1))

    return timed, lambda: (unsort(second(gate(first()))).view(*shares.shape, -1) * shares[..., None]).sum(1)


def grouped_mm(gate_up, down):
    gate_up, down = gate_up.clone().mT, down.clone().mT

    def prepare(x, ids, shares):
        order = ids.flatten().argsort()
        rows, ends = x[order // ids.shape[1]], ids.flatten().bincount(minlength=len(down)).cumsum(0).int()
        return two_matmuls(
            lambda: torch._grouped_mm(rows, gate_up, ends),
            lambda hidden: torch._grouped_mm(hidden, down, ends),
            shares,
            lambda out: out[order.argsort()],
        )

    return prepare


def humming_experts(gate_up, down):
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layers, experts = [humming("int4")(stack) for stack in (gate_up, down)], len(down)

    def routed(layer, ids, fan):
        tuning = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
        *_, slots, owners, padded = generate_moe_tensors(ids.int(), experts, "indexed", tuning["block_shape"][0])
        configs = {"compute_config": json.dumps({"gemm_type": "indexed"}), "tuning_config": json.dumps(tuning)}
        return lambda x: layer(x, sorted_ids=slots, expert_ids=owners, num_tokens_padded=padded, top_k=fan, **configs)

    def prepare(x, ids, shares):
        first = routed(layers[0], ids, ids.shape[1])
        return two_matmuls(lambda: first(x), routed(layers[1], ids, 1), shares)

    return prepare


def our_experts(string, *, with_routing=False):
    def make(*stacks):
        rounded = [(round_to_nearest(matrix, parse(string)) for matrix in stack) for stack in stacks]
        tensors = [QuantTensor.from_experts(each, len(stacks[0]), BF16, kernel="marlin") for each in rounded]
        marlin, keys, packed = kernels.named("marlin"), [t.key for t in tensors], [t.packed for t in tensors]

        def prepare(x, ids, shares):
            if with_routing:
                return [lambda: marlin.swiglu_experts(x, ids, shares, *((t.packed, t.spec) for t in tensors))] * 2
            block = marlin.swiglu(*keys, len(stacks[0]), ids.shape, False, BF16, x.get_device())
            routes = block.gate_up.sort(ids)
            return [lambda: block(x, ids, routes, shares, *packed)] * 2

        return prepare

    return make


EXPERTS = {
    "bf16": (16, grouped_mm),
    "humming-int4": (4, humming_experts),
    "int4wo-128": (4, our_experts("int4wo-128")),
    "int4-with-sort": (4, our_experts("int4wo-128", with_routing=True)),
    **{string: (4, our_experts(string)) for string in ("nvfp4wo", "mxfp4wo", "nf4wo-64")},
    **{string: (8, our_experts(string)) for string in ("fp8wo", "int8dq", "fp8dq")},
}
