"""What makes each peer of a bfloat16 model.

Of stock torchao's 4-bit and fp8 tensors, only fp8dq has a kernel for transformers' stacks of experts. tinygemm's can be
indexed only by a number on the host, which no graph allows, and fp8wo dequantizes every expert for every token.
"""

from functools import partial

import torchao.quantization as ao

import aoquant
from benchmarks.decoding import humming


def _stock(model, config, *, experts=False):
    aoquant.apply_quant(model, config)
    for layer in model.model.layers if experts else ():
        ao.quantize_(layer.mlp.experts, ao.FqnToConfig({"gate_up_proj": config, "down_proj": config}), filter_fn=None)


_FP8DQ = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
CONVERT = {
    "bf16": lambda model: None,
    "torchao-int4": partial(_stock, config=ao.Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d")),
    "torchao-fp8wo": partial(_stock, config=ao.Float8WeightOnlyConfig()),
    "torchao-fp8dq-experts": partial(_stock, config=_FP8DQ, experts=True),
    "humming-int4": partial(humming.convert, element="int4"),
    "humming-int4-experts": partial(humming.convert, element="int4", experts=True),
    "humming-fp8": partial(humming.convert, element="fp8"),
    "humming-fp8-experts": partial(humming.convert, element="fp8", experts=True),
}
# Coordinate descent makes Inductor dequantize these inside the matmul, as it makes it read float experts in place.
TUNED = ("torchao-fp8wo",)
