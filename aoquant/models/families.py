"""Per-family tables of what a model's structure cannot tell. Most families need no row here."""

from __future__ import annotations

import re

from aoquant.formats import module_names

# Names of modules, each matched against one whole part of a dotted name.
HEADS = module_names.HEADS  # the writers of checkpoints need these too
TASK_HEADS = re.compile(r"score|classifier|qa_outputs")  # only as a direct child of a transformers model
ROUTERS = re.compile(r"router|router_\w+|\w+_router|shared_expert_gate")
GATES = re.compile(r"gate|gating|wg|\w+_gate")  # routers only beside experts: a plain MLP may have a gate too
RECURRENT_GATES = re.compile(r"in_proj_(a|b|ba)|[ab]_proj")  # only beside an `A_log`, the decay rates
ADAPTERS = re.compile(r"lora_[AB]")
TOWERS = re.compile(
    r"visual|(vision|visual|image|video|audio|speech)_(model|tower|encoder|backbone|adapter|projection|projector)"
    r"|embed_(vision|audio)|(image|audio)_embed|vision_embed_tokens|aligner|(multi_?modal|mm)_projector|connector|vqmodel"
)
TOWER_INPUTS = ("pixel_values", "input_features", "input_values")

# Names of classes.
ROUTER_CLASSES = re.compile(r"\w*(Router|Gating|MoEGate|MoeGate)")

# Matrices outside `nn.Linear` and transformers' experts interface: class -> parameter -> whether it is `[..., K, N]`.
MATRICES = {
    "Conv1D": {"weight": True},
    "Llama4TextExperts": {"gate_up_proj": True, "down_proj": True},
    "JetMoeParallelExperts": {"weight": False},
}

# Classes whose code reads these children's weights only on a path that a quantized model does not take.
UNUSED_READS = [
    # The fused path is turned off by any tensor subclass.
    (re.compile(r"TransformerEncoder(Layer)?|MultiheadAttention"), ("linear1", "linear2", "out_proj")),
    # Sliced only under the `slow_but_exact` debugging option.
    (re.compile(r"Bloom(Attention|MLP)"), ("dense", "dense_4h_to_h")),
]

# Sibling layers that read one input, and that engines merge into one matmul (QKV, gate-up). They need one scheme.
MERGED = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
]
