"""A copy of a few words to the device, for a step that the GPU is already waiting for."""

from __future__ import annotations

import numpy as np

from aoquant.utils.compat.torch import current_device, current_raw_stream

MAX_WORDS = 1 << 13  # CUDA puts a copy of up to 64 KiB into the stream itself, and does not wait for the device


class SmallCopy:
    """It takes the host half the time of torch's copy from pinned memory. `words` may be written again at once."""

    def __init__(self, device: int) -> None:
        from cuda.bindings import driver

        self.words, self._device, self._copy = np.zeros(MAX_WORDS, np.int64), device, driver.cuMemcpyHtoDAsync
        self._source = self.words.ctypes.data

    def send(self, address: int, count: int) -> bool:
        """Queue the copy of the first words on torch's stream. False if this thread has another context, or none."""
        if current_device() != self._device:
            return False
        return not self._copy(address, self._source, 8 * count, current_raw_stream(self._device))[0]
