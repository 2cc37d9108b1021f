"""The launches that make an int8 head's logits exact in the top-k. screen.cuh gives the argument."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

_GROUPS = 256
MAX_TOP_K = _GROUPS // 2
MAX_VOCABULARY = 2**20

_ARGS = Struct(
    x="const uint4*",
    weight="const uint4*",  # the float head
    radii="const float*",  # for each token, the most that its rough logit is off, for an x of norm 1
    logits="u16*",
    bounds="float*",  # scratch: for each row, each group's bound and then the norm of x
    rescored="int*",  # a running count
    top_k="int",
)
BOUNDS, RESCORE = (Source(__file__, name, _ARGS) for name in ("head_bounds", "head_rescore"))
CHECKSUM = Source(__file__, "head_checksum", Struct(weight="const uint4*", sums="u64*", rows="int", row_vectors="int"))


class Screen(NamedTuple):
    """A head's sizes, and what the model does to its output."""

    vocabulary: int
    hidden_size: int
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    def launches(self, gpu: Gpu, bf16: bool, rows: int) -> list[Launch]:
        sizes = {"VOCABULARY": self.vocabulary, "HIDDEN_SIZE": self.hidden_size, "GROUPS": _GROUPS}
        config = {**sizes, "LOGIT_SCALE": float(self.logit_scale), "LOGIT_CAP": float(self.logit_cap)}
        return [Launch(source.program(gpu, bf16, **config), (rows, _GROUPS), _GROUPS) for source in (BOUNDS, RESCORE)]

    def __call__(self, logits: Tensor, x: Tensor, weight: Tensor, radii: Tensor, top_k: int, rescored: Tensor) -> None:
        """Change the rough `logits` of `x` in place. All tensors are contiguous."""
        rows = logits.shape[0]
        bounds = radii.new_empty(rows * (_GROUPS + 1))
        for launcher in _launchers(self, x.dtype == torch.bfloat16, x.get_device(), rows):
            launcher(x=x, weight=weight, radii=radii, logits=logits, bounds=bounds, rescored=rescored, top_k=top_k)


def checksum_launch(gpu: Gpu, rows: int, hidden_size: int) -> Launch:
    sizes = {"rows": rows, "row_vectors": hidden_size // 8}
    return Launch(CHECKSUM.program(gpu, True), (-(-rows // 8), 1), 256, sizes)


def checksums(weight: Tensor) -> Tensor:
    """One for each row of a contiguous matrix of 16-bit floats."""
    device, sums = weight.get_device(), weight.new_empty(len(weight), dtype=torch.int64)
    bind(checksum_launch(Gpu.of(device), *weight.shape), device)(weight=weight, sums=sums)
    return sums


@lru_cache(256)
def _launchers(screen: Screen, bf16: bool, device: int, rows: int) -> list[Launcher]:
    return [bind(launch, device) for launch in screen.launches(Gpu.of(device), bf16, rows)]
