"""Humming's kernels in place of a model's linear layers and experts."""

import json
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from aoquant.quantize.selection import select
from benchmarks import contenders

# Humming builds a kernel for every range of rows that it tunes apart. These ranges hold the cases, and take the kernels
# that it chooses for them, so that it builds a few instead of dozens.
_BOUNDS, _ROWS = (0, 1, 16, 1024, 1 << 30), (1, 16, 128, 2048)
_MOST_SLOTS = 512
_LAYERS = []  # copies of a block share these, and each call lends them its own tensors


@cache
def _tuning(index, slots):
    """For a dense layer, which has no slots, the ranges of rows. For experts, one kernel."""
    from humming.tune import get_heuristics_config as choose

    config = _LAYERS[index].humming_config
    if slots:
        return choose(config, shape_m=min(slots, _MOST_SLOTS), gemm_type="indexed")
    return [[*bounds, choose(config, shape_m=rows)] for bounds, rows in zip(pairwise(_BOUNDS), _ROWS, strict=True)]


@torch.compiler.assume_constant_result
def _block_rows(index, slots):
    return _tuning(index, slots)["block_shape"][0]


def _tensors(layer):
    return dict(layer.named_parameters()) | dict(layer.named_buffers())


@torch.library.custom_op("benchmarks::humming", mutates_args=())
def _product(x: Tensor, tensors: list[Tensor], routes: list[Tensor], index: int, fan: int, width: int) -> Tensor:
    """An opaque call, so that all around it compiles. With routes, each row of `x` goes to `fan` experts."""
    layer = _LAYERS[index]
    options = {"tuning_config": json.dumps(_tuning(index, len(x) * fan if routes else 0))}
    if routes:
        options |= dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routes, strict=True))
        options |= {"top_k": fan, "compute_config": json.dumps({"gemm_type": "indexed"})}
    lent = dict(zip(_tensors(layer), tensors, strict=True))
    return torch.func.functional_call(layer, lent, (x.contiguous(),), options)


_product.register_fake(lambda x, tensors, routes, index, fan, width: x.new_empty(x.shape[0] * fan, width))


def route(ids, experts, block):
    """Slots sorted by expert and padded to whole blocks, each block's expert, and the length in use.

    A slot is a place in `ids.flatten()`, and padding is the count of slots. No shape depends on the routing.
    """
    owners, count, device = ids.flatten(), ids.numel(), ids.device
    blocks = min(count, count // block + experts)
    ranks = (owners == torch.arange(experts, device=device)[:, None]).cumsum(1)  # [experts, slots], from 1
    lengths = (ranks[:, -1] + block - 1) // block
    ends = lengths.cumsum(0)
    places = (ends - lengths)[owners] * block + ranks.gather(0, owners[None])[0] - 1
    slots = owners.new_full([blocks * block], count).scatter(0, places, torch.arange(count, device=device))
    block_owners = (torch.arange(blocks, device=device)[:, None] >= ends[:-1]).sum(1)
    return [slots.int(), block_owners.int(), (ends[-1] * block).int()]


class _Packed(nn.Module):
    """The tensors are this module's buffers, so that one compiled block can serve all its copies."""

    def __init__(self, weight, element):
        super().__init__()
        layer = contenders.humming(element)(weight.data)
        self.index, self.width, self.names = len(_LAYERS), weight.shape[-2], tuple(_tensors(layer))
        _LAYERS.append(layer)
        for name, tensor in _tensors(layer).items():
            self.register_buffer(name, tensor.detach())

    def multiply(self, x, routes, fan):
        return _product(x, [getattr(self, name) for name in self.names], routes, self.index, fan, self.width)

    def bytes_read(self, batch):
        return sum(getattr(self, name).nbytes for name in self.names if name != "locks")


class _Linear(_Packed):
    def __init__(self, linear, element):
        super().__init__(linear.weight, element)
        self.bias = linear.bias

    def forward(self, x):
        y = self.multiply(x.reshape(-1, x.shape[-1]), [], 1).view(*x.shape[:-1], self.width)
        return y if self.bias is None else y + self.bias


class _Stack(_Packed):
    def __init__(self, weight, element, top_k):
        super().__init__(weight, element)
        self.count, self.top_k = len(weight), top_k
        # One token's experts all differ, so each has a block to itself whichever they are, and nothing needs sorting.
        slots, _, length = route(torch.arange(top_k, device=weight.device), self.count, _block_rows(self.index, top_k))
        self.register_buffer("lone_slots", slots)
        self.register_buffer("lone_length", length)

    def forward(self, x, ids, fan):
        if len(ids) == 1:
            return self.multiply(x, [self.lone_slots, ids.flatten().int(), self.lone_length], fan)
        return self.multiply(x, route(ids, self.count, _block_rows(self.index, ids.numel())), fan)

    def bytes_read(self, batch):
        return super().bytes_read(batch) * (1 - (1 - self.top_k / self.count) ** batch)


class _Experts(nn.Module):
    def __init__(self, experts, element, top_k):
        super().__init__()
        self.gate_up, self.down = (_Stack(w, element, top_k) for w in (experts.gate_up_proj, experts.down_proj))

    def forward(self, x, ids, shares):
        out = self.down(contenders.gate(self.gate_up(x, ids, ids.shape[1])), ids, 1)
        return (out.view(*ids.shape, -1) * shares[..., None]).sum(1).to(x.dtype)


def convert(model, element, *, experts=False):
    for choice in select(model, element):
        if choice.scheme and isinstance(linear := choice.site.module, nn.Linear):
            model.set_submodule(choice.site.name.rpartition(".")[0], _Linear(linear, element))
    for layer in model.model.layers if experts else ():
        layer.mlp.experts = _Experts(layer.mlp.experts, element, model.config.num_experts_per_tok)


def bytes_per_step(model, batch):
    """What `timing.bytes_per_step` leaves out, since it counts only parameters."""
    return sum(module.bytes_read(batch) for module in model.modules() if isinstance(module, _Packed))


def forget():
    _LAYERS.clear()
    _tuning.cache_clear()
