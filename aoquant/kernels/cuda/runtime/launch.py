"""One launch of one CUDA kernel: its description, and the short path that hands it to the driver."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from aoquant.kernels.cuda.runtime.compiler import checked, machine_code
from aoquant.kernels.cuda.runtime.gpu import Gpu
from aoquant.kernels.cuda.runtime.source import Program
from aoquant.utils.compat.torch import current_device, current_raw_stream

Launcher = Callable[..., None]  # takes the kernel's arguments by name, and launches it on torch's current stream


class _DryRun(threading.local):
    kernels: set[tuple[Program, int]] | None = None


_dry_run = _DryRun()


class TmaBox(NamedTuple):
    """How TMA tiles a matrix of `rows` by `row_bytes`: into boxes of `height` rows by 128 bytes."""

    row_bytes: int
    rows: int
    height: int


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: tuple[int, int]
    threads: int
    constants: Mapping[str, float] = field(default_factory=dict)  # the arguments that are the same in every call
    smem_bytes: int = 0
    cluster: int = 1
    tma_box: TmaBox | None = None


def on_half_sm(gpu: Gpu, launch: Launch, larger: bool = False) -> Launch:
    """The launch with exactly one block on each SM, and room for one more. Its idle blocks call `hold_half_sm`.

    With PDL, each kernel of a chain of these prefetches its weights while the one before finishes. The GPU puts a block
    wherever there is room first, so after any other launch two blocks of the next can land on one SM, at half the
    speed, and so on down the chain. That lasts until one asks for the `larger` half, of which an SM has only one.
    """
    if launch.grid[0] > gpu.num_sms:
        return launch
    program = replace(launch.program, config=tuple((dict(launch.program.config) | {"HALF_SM": True}).items()))
    least = gpu.smem_per_block(2) + 512 if larger else gpu.smem_bytes // 3
    return replace(launch, program=program, grid=(gpu.num_sms, 1), smem_bytes=max(launch.smem_bytes, least))


def bind(launch: Launch, device: int) -> Launcher:
    """Compile and load the kernel, so that a call only fills in its arguments and the stream."""
    args = launch.program.source.args
    buffer = ctypes.create_string_buffer(args.size)
    sender = _sender(launch, device, buffer) if _dry_run.kernels is None else None

    def send() -> None:
        nonlocal sender
        if _dry_run.kernels is not None:
            return _dry_run.kernels.add((launch.program, device))
        sender = sender or _sender(launch, device, buffer)
        sender()

    return args.filler(buffer, send, launch.constants, partial(_tensor_map, device, launch.tma_box))


@contextlib.contextmanager
def precompiling() -> Iterator[None]:
    """A dry run: this thread's kernels are only noted, and leave garbage. At the end all are compiled side by side."""
    kernels = _dry_run.kernels = set()
    try:
        yield
    finally:
        _dry_run.kernels = None
    _load_all(kernels)


def _load_all(kernels: set[tuple[Program, int]]) -> None:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32))
    try:
        list(pool.map(lambda kernel: _function(*kernel), kernels))
    finally:
        pool.shutdown(cancel_futures=True)


def _sender(launch: Launch, device: int, buffer: ctypes.Array[ctypes.c_char]) -> Callable[[], None]:
    """A function that launches the kernel with the arguments in `buffer`."""
    from cuda.bindings import driver

    config, function, launch_kernel = _driver_config(launch), _function(launch.program, device), driver.cuLaunchKernelEx
    parameters, last_stream = ctypes.c_void_p(ctypes.addressof(buffer)), 0

    def send() -> None:
        nonlocal last_stream
        stream, address = current_raw_stream(device), ctypes.addressof(parameters)
        if stream != last_stream:
            config.hStream = last_stream = stream
        # The plain launch fails in a thread that has not used CUDA yet, and so has no context.
        if current_device() != device or launch_kernel(config, function, address, 0)[0]:
            with _context(device):
                checked(launch_kernel(config, function, address, 0))

    return send


def _driver_config(launch: Launch) -> Any:
    from cuda.bindings import driver

    pdl, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    cluster.id, shape = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
    shape.x, shape.y, shape.z = launch.cluster, 1, 1
    attributes = [pdl] * launch.program.hopper + [cluster] * (launch.cluster > 1)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid[0], launch.grid[1], 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.smem_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@cache
def _primary_context(device: int) -> Any:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@lru_cache(4096)  # torch hands out the same addresses again and again
def _tensor_map(device: int, box: TmaBox, address: int, stride: int) -> bytes:
    from cuda.bindings import driver

    with _context(device):
        result = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            [driver.cuuint64_t(box.row_bytes), driver.cuuint64_t(box.rows)],
            [driver.cuuint64_t(stride)],
            [driver.cuuint32_t(128), driver.cuuint32_t(box.height)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(checked(result).getPtr(), 128)


@cache
def _function(program: Program, device: int) -> Any:
    from cuda.bindings import driver

    code, attribute = machine_code(program), driver.CUfunction_attribute
    with _context(device):
        module = checked(driver.cuModuleLoadData(code))
        function = checked(driver.cuModuleGetFunction(module, program.source.function.encode()))
        static = checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        # Every kernel asks for the same shared memory carveout: kernels with different ones cannot overlap.
        for name, value in (
            (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, Gpu.of(device).smem_bytes - 1024 - static),
            (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            checked(driver.cuFuncSetAttribute(function, name, value))
    return function
