"""GGUF's quantized blocks: a float16 scale and then 32 codes. They hold a `Weight`'s codes as they are."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats.module_tensors import FormatError

BLOCK = 32
_TYPES = {"int4": "Q4_0", "iq4": "IQ4_NL", "int8": "Q8_0"}


def block_type(name: str, spec: Spec) -> str:
    """The GGML type that holds the weight `name`, or an error that says which scheme would fit."""
    scheme = spec.scheme
    if scheme.element not in _TYPES or not scheme.symmetric or scheme.activation or (scheme.group_size or 0) % BLOCK:
        fitting = "'int8wo' (Q8_0)" if scheme.bits == 8 else "'int4wo-32-sym' (Q4_0) or 'iq4wo-32' (IQ4_NL)"
        raise FormatError(f"gguf cannot hold {name} ({scheme}). Quantize the float model with {fitting}.")
    if spec.reordered:
        raise FormatError(f"gguf cannot hold the act-order of {name}. Quantize the float model with 'int4wo-32-sym'.")
    if spec.in_features % BLOCK:
        raise FormatError(
            f"gguf cannot hold {name}: {BLOCK} does not divide its {spec.in_features} inputs. Exclude it."
        )
    return _TYPES[scheme.element]


def pack(name: str, weight: Weight) -> tuple[Tensor, bool]:
    """The blocks as `[N, K / 32, bytes]`, and whether float16 changed a scale."""
    weight = weight.regroup(BLOCK)
    exact, scales = weight.scales.float(), weight.scales.half()
    change = (scales.float() - exact).abs().max()
    if not change <= exact.abs().max() * torch.finfo(torch.bfloat16).eps / 2:
        raise FormatError(f"gguf cannot hold {name}: its scales are outside the range of float16. Exclude it.")
    codes = weight.codes.unflatten(1, (-1, BLOCK))
    # Q8_0's codes are signed. In the others, a byte has one code from each half of the block.
    codes = codes ^ 0x80 if weight.scheme.bits == 8 else codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
    return torch.cat([scales.flatten().view(torch.uint8).view(*scales.shape, 2), codes], 2), bool(change)
