"""Bit packing of 4- or 8-bit codes into wider words, low bits first. Words are little-endian, as in safetensors."""

from __future__ import annotations

import torch
from torch import Tensor


def words_for(count: int, bits: int) -> int:
    """The number of int32 words that hold `count` codes."""
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The first `count` codes along the last axis, as uint8."""
    codes = _reinterpret(words, torch.uint8)
    if bits == 4:
        pairs = codes.to(torch.int16)
        codes = (
            pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
        )
    return codes[..., :count].contiguous()


def pack(codes: Tensor, bits: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """uint8 codes packed along the last axis into words, the last of which is padded with zeros."""
    if spare := -codes.shape[-1] % (dtype.itemsize * 8 // bits):
        codes = torch.nn.functional.pad(codes, (0, spare))
    if bits == 4:
        pairs = _reinterpret(codes, torch.int16)
        codes = (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    return _reinterpret(codes, dtype)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # A view as another dtype wants an aligned start and a last stride of 1, which "contiguous" does not promise.
    flat = tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    if flat.storage_offset() * flat.itemsize % dtype.itemsize:
        flat = flat.clone()
    return flat.view(dtype).view(*tensor.shape[:-1], -1)
