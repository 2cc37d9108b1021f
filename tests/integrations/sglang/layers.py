"""Run by a Python that has SGLang: one rank of its own layer classes and of its own Llama, with aoquant's method.

python layers.py RANK RANKS FILE_AT_WHICH_THE_RANKS_MEET FLOAT_LLAMA ITS_AWQ_EXPORT
"""

import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from sglang.srt import runtime_context
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from tests.integrations import hosted_layers
from tests.integrations.hosted_layers import CONFIG, DTYPE, EXPERTS, HEAD_DIM, HEADS, HIDDEN, INNER, TOP_K


def build():
    from sglang.srt.layers import linear
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization import get_quantization_config

    options = {"params_dtype": DTYPE, "quant_config": get_quantization_config("aoquant")()}
    return {
        "qkv": linear.QKVParallelLinear(HIDDEN, HEAD_DIM, HEADS, 1, bias=False, prefix="qkv_proj", **options),
        "gate_up": linear.MergedColumnParallelLinear(HIDDEN, [INNER] * 2, bias=False, prefix="gate_up_proj", **options),
        "down": linear.RowParallelLinear(INNER, HIDDEN, False, reduce_results=False, prefix="down_proj", **options),
        "experts": FusedMoE(EXPERTS, HIDDEN, INNER, layer_id=0, top_k=TOP_K, prefix="experts", **options),
    }


def run_experts(layer, x, ids, weights):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return layer(x, StandardTopKOutput(weights, ids, None))


def check_model(folder, floats, rank, ranks):
    """SGLang's own config, model and loader. Each layer is read back by multiplying it with the identity."""
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import get_model

    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)  # imported without a GPU, and not run here
    config = ModelConfig(folder, dtype="bfloat16", quantization="aoquant")
    model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    layers = {"self_attn.qkv_proj": "qkv", "self_attn.o_proj": "o", "mlp.gate_up_proj": ["gate", "up"]}
    for name, parts in (layers | {"mlp.down_proj": ["down"]}).items():
        layer, parent = model.get_submodule(f"model.layers.1.{name}"), name.partition(".")[0]
        whole = [hosted_layers.rounded(floats[f"model.layers.1.{parent}.{part}_proj.weight"]) for part in parts]
        expected = torch.cat([each.chunk(ranks, int(len(parts) == 1))[rank] for each in whole])
        identity = torch.eye(expected.shape[1], dtype=DTYPE)
        hosted_layers.agree(lambda x, layer=layer: layer.quant_method.apply(layer, x), [identity], expected.T)
    print(f"the model from {folder} agrees on rank {rank} of {ranks}")


if __name__ == "__main__":
    rank, ranks, (meeting, *folders) = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    load_plugins()
    flags = f"--model-path {folders[0]} --device cpu --tp-size {ranks} --quantization aoquant --torchao-config {CONFIG}"
    runtime_context.publish(
        prepare_server_args(flags.split()), role="scheduler", ranks=runtime_context.SpawnRanks(rank)
    )

    from sglang.srt.distributed import parallel_state as distributed

    no_gpus = {"use_pynccl": False, "use_custom_allreduce": False, "use_message_queue_broadcaster": False}
    make_group = distributed.init_model_parallel_group
    distributed.init_model_parallel_group = lambda *args, **options: make_group(*args, **options | no_gpus)
    distributed.init_distributed_environment(ranks, rank, f"file://{meeting}", rank, "gloo")
    distributed.initialize_model_parallel()
    with torch.no_grad():
        hosted_layers.check(build, run_experts, "cpu", rank, ranks)
        for folder in folders:
            check_model(folder, load_file(f"{folders[0]}/model.safetensors"), rank, ranks)
