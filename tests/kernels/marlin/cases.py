"""Every kind of weight that the CUDA kernels decode."""

from typing import NamedTuple

import torch

from aoquant.scheme import STRINGS, Scheme
from tests.weights import random_weight


class Kind(NamedTuple):
    scheme: Scheme
    scale_dtype: torch.dtype
    reordered: bool = False

    def __str__(self):
        return f"{self.scheme}-{str(self.scale_dtype)[6:]}{'-reordered' * self.reordered}"

    def weight(self, n, k, **more):
        return random_weight(self.scheme, n, k, scale_dtype=self.scale_dtype, reordered=self.reordered, **more)


def own(string):
    return Kind(STRINGS[string], torch.bfloat16 if string.startswith("int4") else torch.float32)


OWN = list(dict.fromkeys(map(own, STRINGS)))
FROM_CHECKPOINTS = [
    Kind(Scheme("int4", 128, symmetric=False), torch.float16),
    Kind(Scheme("int4", 32), torch.float16, reordered=True),
    Kind(Scheme("int4", 48), torch.float32),
    Kind(Scheme("int8", 128, symmetric=False), torch.float16, reordered=True),
    Kind(Scheme("int8", 64), torch.bfloat16),
    Kind(Scheme("int8"), torch.float16),
    Kind(Scheme("fp8", 128), torch.float32),
    Kind(Scheme("fp4", 32), torch.bfloat16),
]
KINDS = OWN + FROM_CHECKPOINTS
