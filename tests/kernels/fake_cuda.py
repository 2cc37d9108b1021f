"""Stand-ins on the CPU for aten's CUDA-only matmuls, which refuse what the real ones refuse."""

import functools
import inspect

import torch

from aoquant.kernels.aten import scaled_mm as scaled_mm_kernel
from aoquant.kernels.aten import tinygemm
from aoquant.kernels.cuda import marlin


def fragment_positions(rows, columns):
    """The row and the column of each nibble of the packed words, as `[rows / 8, columns / 128, 32, 4, 8]`."""
    down, across, lane, word, nibble = torch.meshgrid(
        *map(torch.arange, (rows // 8, columns // 128, 32, 4, 8)), indexing="ij"
    )
    pair = 64 * across + 16 * word + 4 * (nibble % 4) + lane % 4
    return 8 * down + lane // 4, 2 * pair + nibble // 4


def convert_weight_to_int4pack(pairs, inner_tiles):
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and inner_tiles == 8 and pairs.shape[1] % 64 == 0
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).long()
    return (codes[fragment_positions(*codes.shape)] << 4 * torch.arange(8)).sum(4).int()


def weight_int4pack_mm(x, words, group_size, table):
    rows, columns = 8 * words.shape[0], 128 * words.shape[1]
    assert x.dtype == table.dtype == torch.bfloat16 and words.dtype == torch.int32
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (x, words, table))
    assert group_size in (32, 64, 128, 256) and columns % group_size == 0
    assert len(x) and x.shape[1] == columns and table.shape == (columns // group_size, rows, 2)
    codes = torch.empty(rows, columns)
    codes[fragment_positions(rows, columns)] = (words.unsqueeze(4) >> 4 * torch.arange(8) & 15).float()
    scales, offsets = table.float().repeat_interleave(group_size, 0).unbind(2)
    return (x.float() @ ((codes.T - 8) * scales + offsets).bfloat16().float()).bfloat16()


def int_mm(a, b):
    assert a.dtype == b.dtype == torch.int8 and a.is_contiguous() and b.T.is_contiguous()
    assert len(a) > 16 and b.shape[0] % 8 == 0 and b.shape[1] % 8 == 0
    return (a.double() @ b.double()).int()


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a.is_contiguous() and b.T.is_contiguous()
    assert b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (scale_a, scale_b))
    if scale_a.numel() > 1 or scale_b.numel() > 1:
        assert (scale_a.shape, scale_b.shape, out_dtype) == ((len(a), 1), (1, b.shape[1]), torch.bfloat16)
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def pretend(monkeypatch, capability=(9, 0)):
    """Make the `tinygemm` and `scaled_mm` kernels run on CPU tensors, as if on a GPU of this capability."""
    probe = tinygemm._why_not_this_build.__wrapped__
    monkeypatch.setattr(tinygemm, "_why_not_this_build", lambda device: probe(torch.device("cpu")))
    rowwise = inspect.unwrap(scaled_mm_kernel.why_no_rowwise)
    on_cpu = functools.wraps(rowwise)(lambda device: rowwise(torch.device("cpu")))
    for module in scaled_mm_kernel, marlin:
        monkeypatch.setattr(module, "why_no_rowwise", on_cpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    for function in (convert_weight_to_int4pack, weight_int4pack_mm, int_mm, scaled_mm):
        monkeypatch.setattr(torch, "_" + function.__name__, function)
