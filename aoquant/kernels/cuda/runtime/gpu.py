"""The properties of a GPU that decide a launch."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    num_sms: int
    smem_bytes: int  # the shared memory of one SM; each resident block gives up 1 KiB of it
    hopper: bool  # whether to use wgmma, clusters, TMA and programmatic dependent launch (PDL)

    @staticmethod
    def of(index: int) -> Gpu:
        device = torch.cuda.get_device_properties(index)
        capability = device.major, device.minor
        smem_bytes = device.shared_memory_per_multiprocessor
        return Gpu(capability, device.multi_processor_count, smem_bytes, capability == (9, 0))

    def smem_per_block(self, blocks_per_sm: int) -> int:
        """The dynamic shared memory that each block may take, leaving a little for static variables."""
        return self.smem_bytes // blocks_per_sm - 1024 - 384

    def prefers_half_sm(self, hidden_size: int, num_tokens: int) -> bool:
        """Whether to launch `on_half_sm`. It pays only if a model's kernels all do, so it goes by what they share."""
        return self.hopper and 2048 <= hidden_size <= 4096 and num_tokens <= 32
