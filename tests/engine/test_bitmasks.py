"""Token bitmasks, in plain torch and as a kernel, against their bits read one by one."""

import math
import random

import pytest
import torch

from aoquant.engine import bitmasks
from tests.kernels.cuda.emulator import emulate

ON_GPU = [pytest.param(path, marks=pytest.mark.gpu) for path in ("cuda-torch", "cuda-kernel")]


@pytest.fixture(params=["cpu-torch", "cpu-kernel", *ON_GPU])
def device(request, monkeypatch):
    kind, path = request.param.split("-")
    if request.param == "cpu-kernel":
        emulate(monkeypatch)
    if path == "torch":
        monkeypatch.setattr(bitmasks, "has_kernels", lambda logits: False)
    assert bitmasks.has_kernels(torch.empty(1, 1, device=kind)) == (path == "kernel")
    return torch.device(kind)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("vocabulary", [5, 2048, 4133])
def test_only_forbidden_tokens_change(device, dtype, vocabulary):
    """The masks are exact, short, long and empty. The rows lie within wider ones, and have broken logits too."""
    rng, size = random.Random(vocabulary), -(-vocabulary // 8)
    masks = {row: rng.randbytes(length) for row, length in ((4, size), (0, size // 2), (5, size + 9), (2, 0))}
    values = [*range(-9, 9), math.nan, math.inf, -math.inf]
    before = [rng.choices(values, k=vocabulary + 3) for _ in range(6)]
    for value in -math.inf, torch.finfo(dtype).min:
        wide, wanted = torch.tensor(before, dtype=dtype, device=device), [list(row) for row in before]
        for row, mask in masks.items():
            bits = int.from_bytes(mask, "little")
            for token in range(vocabulary):
                if not bits >> token & 1 and wanted[row][token] < math.inf:
                    wanted[row][token] = value
        logits = wide[:, :vocabulary]
        bitmasks.Bitmasks([(row, None, mask) for row, mask in masks.items()])(logits, value)
        torch.testing.assert_close(wide.cpu(), torch.tensor(wanted, dtype=dtype), rtol=0, atol=0, equal_nan=True)
