"""Drives one rank of an engine's own layers through their own weight loaders, and compares them with float64.

The scripts that build those layers run in the engine's environment.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

from aoquant import formats, hosting
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.core.spec import Spec

CONFIG, DTYPE = "int4wo-128", torch.bfloat16
HIDDEN, HEAD_DIM, HEADS, INNER, EXPERTS, TOP_K = 256, 64, 4, 384, 4, 2  # one KV head, and halves that cut a group
_MLP = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
SHAPES = {"q_proj": (HEADS * HEAD_DIM, HIDDEN), "k_proj": (HEAD_DIM, HIDDEN), "v_proj": (HEAD_DIM, HIDDEN), **_MLP}
SHAPES |= {f"experts.{expert}.{name}": shape for expert in range(EXPERTS) for name, shape in _MLP.items()}
_SHARDS = {"q_proj": ("qkv", "q"), "k_proj": ("qkv", "k"), "v_proj": ("qkv", "v"), "down_proj": ("down",)}
_SHARDS |= {"gate_proj": ("gate_up", 0), "up_proj": ("gate_up", 1)}
_EXPERT_SHARDS = {"gate_proj": ("w13_weight", "w1"), "up_proj": ("w13_weight", "w3"), "down_proj": ("w2_weight", "w2")}


def run_ranks(command, ranks, scratch, *more):
    """Run one of those scripts once for each rank, on the loopback interface alone, and give what each printed."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1"}
    logs, processes = [scratch / f"{rank}.log" for rank in range(ranks)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                arguments = [*command, str(rank), str(ranks), scratch / "meeting", *more]
                processes.append(subprocess.Popen(arguments, env=environment, stdout=file, stderr=file))
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(600) == 0, log.read_text()[-4000:]
    finally:
        for process in processes:
            process.kill()
    return [log.read_text() for log in logs]


def rounded(matrix):
    return round_to_nearest(matrix, parse(CONFIG)).dequantize(torch.float64)


def through_a_checkpoint(weights, format):
    """The weights as an engine's loader gets them from a folder in this format."""
    writer = formats.plan(format, {name: Spec.of(weight) for name, weight in weights.items()}, DTYPE)
    tensors = {f"{name}.{key}": each for name in weights for key, each in writer.write(name, weights[name]).items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": writer.config}))
        return list(hosting.read_checkpoint(tensors.items(), folder, None, DTYPE))


def load(layers, tensors):
    for key, tensor in tensors:
        *parents, name, _ = key.split(".")
        if parents:
            parameter, shard = _EXPERT_SHARDS[name]
            param = getattr(layers["experts"], parameter)
            param.weight_loader(param, tensor, f"experts.{parameter}", shard_id=shard, expert_id=int(parents[1]))
        else:
            layer, *shard = _SHARDS[name]
            layers[layer].weight.weight_loader(layers[layer].weight, tensor, *shard)
    for layer in layers.values():
        layer.quant_method.process_weights_after_loading(layer)


def check(build, run_experts, device, rank, ranks):
    """`build()` gives the layers qkv, gate_up, down (which does not reduce) and experts, by name."""
    torch.manual_seed(0)
    floats = {name: torch.randn(shape, dtype=DTYPE) / 16 for name, shape in SHAPES.items()}
    weights = {name: round_to_nearest(matrix, parse(CONFIG)) for name, matrix in floats.items()}
    exact = {name: weight.dequantize(torch.float64).to(device) for name, weight in weights.items()}

    def own(name):
        return exact[name] if name in ("k_proj", "v_proj") else exact[name].chunk(ranks, int("down" in name))[rank]

    def expert(index, x):
        gate, up, down = (own(f"experts.{index}.{name}") for name in _MLP)
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    for tensors in [(f"{name}.weight", each) for name, each in floats.items()], through_a_checkpoint(weights, "awq"):
        with torch.device(device):
            layers = build()
        load(layers, tensors)
        for tokens in 1, 5, 70:
            x, inner = (torch.randn(tokens, width, dtype=DTYPE, device=device) for width in (HIDDEN, INNER // ranks))
            shares, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
            every = torch.stack([expert(index, x.double()) for index in range(EXPERTS)], 1)
            chosen = every[torch.arange(tokens)[:, None], ids]
            agree(lambda *args: run_experts(layers["experts"], *args), [x, ids.int(), shares], chosen, shares)  # noqa: B023
            agree(layers["qkv"], [x], x.double() @ torch.cat([own("q_proj"), own("k_proj"), own("v_proj")]).T)
            agree(layers["gate_up"], [x], x.double() @ torch.cat([own("gate_proj"), own("up_proj")]).T)
            agree(layers["down"], [inner], inner.double() @ own("down_proj").T)
    print(f"layers agree on rank {rank} of {ranks}, on {device}")


def agree(layer, inputs, expected, shares=None):
    expected = expected if shares is None else (expected * shares[..., None]).sum(1)
    found = layer(*inputs)
    if expected.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = layer(*inputs)
        graph.replay()
    found = found[0] if isinstance(found, tuple) else found
    assert ((found - expected).norm(dim=1) <= 2 * torch.finfo(DTYPE).eps * expected.norm(dim=1)).all()
