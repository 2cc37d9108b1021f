"""Run by a Python that has vLLM: one rank of its own layer classes, with aoquant's method.

python layers.py DEVICE RANK RANKS FILE_AT_WHICH_THE_RANKS_MEET
"""

import sys

import torch
from vllm import distributed
from vllm.config import DeviceConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

from tests.integrations import hosted_layers
from tests.integrations.hosted_layers import CONFIG, DTYPE, EXPERTS, HEAD_DIM, HEADS, HIDDEN, INNER, TOP_K


def build():
    options = {"params_dtype": DTYPE, "quant_config": get_quantization_config("aoquant")()}
    make_moe = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    config.compilation_config.static_forward_context.clear()
    return {
        "qkv": linear.QKVParallelLinear(HIDDEN, HEAD_DIM, HEADS, 1, bias=False, prefix="qkv_proj", **options),
        "gate_up": linear.MergedColumnParallelLinear(HIDDEN, [INNER] * 2, bias=False, prefix="gate_up_proj", **options),
        "down": linear.RowParallelLinear(INNER, HIDDEN, False, reduce_results=False, prefix="down_proj", **options),
        "experts": make_moe(EXPERTS, TOP_K, HIDDEN, INNER, prefix="experts", **options).routed_experts,
    }


def run_experts(layer, x, ids, weights):
    return layer.forward_modular(x=x, topk_weights=weights, topk_ids=ids)


if __name__ == "__main__":
    device, rank, ranks, meeting = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    load_general_plugins()
    parallel = ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="mp" if ranks > 1 else "uni")
    options = {"device_config": DeviceConfig(device), "additional_config": {"torchao_config": CONFIG}}
    config = VllmConfig(parallel_config=parallel, **options)
    config.scheduler_config.max_num_batched_tokens = 8  # few kernels to warm up
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{meeting}", rank, "gloo")
        distributed.initialize_model_parallel(ranks, backend="gloo")
        hosted_layers.check(build, run_experts, device, rank, ranks)
