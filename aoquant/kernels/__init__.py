"""The kernels, in order of preference, and the choice among them."""

from __future__ import annotations

import torch

from aoquant.core.spec import Spec
from aoquant.kernels.aten.scaled_mm import ScaledMM
from aoquant.kernels.aten.tinygemm import Tinygemm
from aoquant.kernels.base import Kernel
from aoquant.kernels.cpu.kernel import Cpu
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.reference import Reference

_PREFERENCE: list[Kernel] = [Marlin(), Tinygemm(), ScaledMM(), Cpu(), Reference()]
KERNELS = {kernel.name: kernel for kernel in _PREFERENCE}


def named(name: str) -> Kernel:
    if (kernel := KERNELS.get(str(name).strip().lower())) is None:
        raise ValueError(f"unknown kernel {name!r:.60}. The kernels are: {', '.join(KERNELS)}.")
    return kernel


def objection(kernel: Kernel, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `kernel` cannot run this weight here, or None if it can."""
    if kernel.device_types and device.type not in kernel.device_types:
        return f"it runs on {' or '.join(kernel.device_types)}, and the weight is on {device.type}"
    return kernel.why_not(spec, device, dtype)


def choose(spec: Spec, device: torch.device, dtype: torch.dtype, forced: str | None = None) -> tuple[Kernel, list[str]]:
    """The first kernel with no objection, and for the report the objections before it and its own caveat."""
    if forced is not None:
        candidates = [named(forced)]
    else:
        candidates = [k for k in _PREFERENCE if not k.device_types or device.type in k.device_types]
    notes: list[str] = []
    for kernel in candidates:
        if (reason := objection(kernel, spec, device, dtype)) is None:
            caveat = kernel.caveat(spec, device, dtype)
            return kernel, notes + ([caveat] if caveat else [])
        notes.append(f"not {kernel.name}: {reason}")
    raise ValueError(f"kernel {forced!r} cannot run {spec.scheme}: {reason}. Leave the kernel out to have one chosen.")
