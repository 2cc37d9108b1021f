"""Tiny models of each family that the fused step runs, and how far it is from their own forward pass."""

import torch

from aoquant import apply_quant
from aoquant.engine import families
from aoquant.engine.batch import needs_of
from aoquant.engine.fused.runner import FusedRunner
from aoquant.engine.pages import PagePool
from aoquant.engine.request import Request
from aoquant.engine.scheduler import Scheduler
from tests.tiny_models import VOCABULARY, tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
CONFIGS = {
    "llama": {"attention_bias": True, "rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": {"sliding_window": 9},
    "qwen2": {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "mixtral": {},
    "qwen2_moe": {"num_experts": 8},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0]},
}


@torch.no_grad()
def build(family, device, string="int4wo-128", dtype=torch.float16, **config):
    """A model whose attention is sharp enough to show a wrong position, and whose routing no rounding can tip.

    The routers read only the stream's first columns, which hold well-spaced values and which no layer writes.
    """
    model = tiny(family, dtype, initializer_range=0.1, **CONFIGS.get(family, {}) | config)
    model.generation_config.eos_token_id = None
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.7, 1.3)[:8] = 1
        elif name.endswith(("o_proj.weight", "down_proj.weight", "o_proj.bias")):
            weight[:8] = 0
        elif name.endswith("experts.down_proj"):
            weight[:, :8] = 0
        elif name.endswith("mlp.gate.weight"):
            weight.copy_(torch.eye(*weight.shape))[8:] = 0
    model.get_input_embeddings().weight[:, :8] = 0.05 * torch.rand(VOCABULARY, 8).argsort()
    return apply_quant(model.to(device), string)


@torch.no_grad()
def errors(model, inputs, steps, shift=0, runner=None, budget=32):
    """After the prompt and after each further token, how far each row's logits are from the model's own.

    The prompts are cut to the token `budget`, so the first rows decode beside chunks of the last.
    """
    ids, mask = inputs["input_ids"], torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
    rows, length = ids.shape
    ids = torch.cat([ids, torch.randint(3, VOCABULARY, (rows, steps)).to(ids.device)], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    positions[:, length:] += shift
    wanted = model(ids, attention_mask=mask, position_ids=positions).logits[:, length - 1 :].float()

    if runner is None:
        runner = FusedRunner(families.read(model), rows, budget)
        runner._build()
    scheduler = Scheduler(PagePool(10**6), rows, budget, needs=needs_of(runner))
    lengths = inputs["attention_mask"].sum(1).tolist()
    requests = [
        Request(row[length - own : length], steps + 1, None) for row, own in zip(ids.tolist(), lengths, strict=True)
    ]
    scheduler.waiting.extend(requests)
    found, following = torch.full_like(wanted, torch.nan), ids[:, length:].tolist()
    while batch := scheduler.schedule({}):
        for request, logits in zip(batch.sampled, runner.forward(batch, None), strict=True):
            row, step = requests.index(request), len(request.new_tokens)
            found[row, step] = logits
            request.tokens += following[row][step : step + 1]
    return (found - wanted).norm(dim=2) / wanted.norm(dim=2)
