"""One launch of one CUDA kernel: its description, and the short path that hands it to the driver."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from aoquant.kernels.marlin.compiler import Program, machine_code

_POINTERS = struct.Struct("12q")  # the first part of `Args` in cuda/args.cuh
_FUSED_AT = 128  # where its third part starts
_MAP, _MAP_AT = struct.Struct("128s"), 256  # its tensor map, and where that starts


class Sizes(NamedTuple):
    """The second part of `Args`."""

    rows: int = 0
    n: int = 0
    k: int = 0
    tiles: int = 0
    depth: int = 0
    experts: int = 1
    fan: int = 1
    batches: int = 0


class Boxes(NamedTuple):
    """How the copy engine cuts up x: into boxes of 128 bytes by `height` rows."""

    row_bytes: int
    rows: int
    height: int


@dataclass(frozen=True)
class Gpu:
    """What the choice of a launch knows about a device."""

    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # of one processor; each resident block gives up 1 KiB of it
    hopper: bool  # whether to use what only sm_90 has: wgmma, clusters, bulk copies and overlapping launches

    @staticmethod
    def of(index: int) -> Gpu:
        device = torch.cuda.get_device_properties(index)
        capability = device.major, device.minor
        shared_bytes = device.shared_memory_per_multiprocessor
        return Gpu(capability, device.multi_processor_count, shared_bytes, capability == (9, 0))

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}{'a' if self.hopper else ''}"

    def shared_for(self, resident: int) -> int:
        """The shared memory of each of `resident` blocks on one processor, less a little for static variables."""
        return self.shared_bytes // resident - 1024 - 384


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: tuple[int, int]
    threads: int
    sizes: Sizes = Sizes()  # noqa: RUF009
    shared_bytes: int = 0
    cluster: int = 1
    boxes: Boxes | None = None


class Launcher:
    """A launch made ready on one device, so that a call only fills in addresses and the stream."""

    def __init__(self, launch: Launch, device: int) -> None:
        from cuda.bindings import driver

        self._launch, self._device = driver.cuLaunchKernelEx, device
        self._function = _function(launch.program, device)
        attributes = []
        if dict(launch.program.defines)["HOPPER"]:
            attributes.append(overlap := driver.CUlaunchAttribute())
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
        if launch.cluster > 1:
            attributes.append(cluster := driver.CUlaunchAttribute())
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = cluster.value.clusterDim
            shape.x, shape.y, shape.z = launch.cluster, 1, 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid[0], launch.grid[1], 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)

        self._args = ctypes.create_string_buffer(_MAP_AT + _MAP.size)  # the driver takes as much as the kernel declares
        struct.pack_into(f"{len(launch.sizes)}i", self._args, _POINTERS.size, *launch.sizes)
        self._arg_list = ctypes.c_void_p(ctypes.addressof(self._args))
        self._arg_list_address = ctypes.addressof(self._arg_list)
        self._stream, self._boxes = 0, launch.boxes
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released

    def __call__(
        self,
        x: int = 0,
        x_stride: int = 0,
        y: int = 0,
        codes: int = 0,
        row_scales: int = 0,
        order: int = 0,
        bias: int = 0,
        x_scales: int = 0,
        ids: int = 0,
        routes: int = 0,
        shares: int = 0,
        largest: int = 0,
        *,
        fused: tuple[int, ...] = (),
    ) -> None:
        with self._lock:
            _POINTERS.pack_into(
                self._args, 0, x, x_stride, y, codes, row_scales, order, bias, x_scales, ids, routes, shares, largest
            )
            if fused:
                struct.pack_into(f"{len(fused)}q", self._args, _FUSED_AT, *fused)
            if self._boxes:
                _MAP.pack_into(self._args, _MAP_AT, _tensor_map(self._device, x, x_stride, self._boxes))
            self._send()

    def with_words(self, *words: int) -> None:
        """Launch a kernel whose argument is not `Args`, but these 64-bit fields."""
        with self._lock:
            struct.pack_into(f"{len(words)}q", self._args, 0, *words)
            self._send()

    def _send(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        # The plain launch fails in a thread that has not used CUDA yet, and so has no context.
        if torch._C._cuda_getDevice() != self._device or self._start()[0]:
            with _context(self._device):
                _checked(self._start())

    def _start(self) -> tuple[Any, ...]:
        return self._launch(self._config, self._function, self._arg_list_address, 0)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver answered {result[0].name}")
    return result[-1]


@cache
def _primary_context(device: int) -> Any:
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    from cuda.bindings import driver

    _checked(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@lru_cache(4096)  # torch hands out the same addresses again and again
def _tensor_map(device: int, address: int, stride: int, boxes: Boxes) -> bytes:
    from cuda.bindings import driver

    with _context(device):
        result = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            [driver.cuuint64_t(boxes.row_bytes), driver.cuuint64_t(boxes.rows)],
            [driver.cuuint64_t(stride)],
            [driver.cuuint32_t(128), driver.cuuint32_t(boxes.height)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(_checked(result).getPtr(), _MAP.size)


@cache
def _function(program: Program, device: int) -> Any:
    from cuda.bindings import driver

    code, attribute = machine_code(program), driver.CUfunction_attribute
    with _context(device):
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(code)), b"run"))
        static = _checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        # Every kernel asks for the same split of L1 and shared memory: a change of split would keep launches apart.
        for name, value in (
            (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, Gpu.of(device).shared_bytes - 1024 - static),
            (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            _checked(driver.cuFuncSetAttribute(function, name, value))
    return function
