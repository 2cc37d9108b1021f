"""`aoquant doctor`: versions, devices and which kernels can run on each, or how one model would run."""

from __future__ import annotations

import argparse
import platform
from collections import defaultdict
from importlib import metadata
from typing import TYPE_CHECKING, Any

from aoquant.cli import options
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.version import __version__

if TYPE_CHECKING:
    import torch

    from aoquant.core.spec import Spec
    from aoquant.kernels.base import Kernel

_PACKAGES = ("torch", "torchao", "transformers", "accelerate", "safetensors", "cuda-bindings")
_SCHEMES = list(dict.fromkeys(STRINGS.values()))
_FEATURES = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each kernel that can run is also tried on one small bfloat16 matrix. A failure exits with 1."
    add = parser.add_argument_group("model", "Say instead, from its config alone, how a model would run.").add_argument
    add("--model", type=options.model_name, metavar="NAME", help="a hub name, a folder, or one of bench's shapes")
    add("--dtype", type=str.lower, choices=options.DTYPES, default="auto", metavar="TYPE", help="default: the config's")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="run the Python code that the model brings")


def run(args: argparse.Namespace) -> None:
    if args.model:
        return _show_model(args)
    if args.dtype != "auto" or args.revision or args.trust_remote_code:
        raise ValueError("--dtype, --revision and --trust-remote-code describe a model. Name it with --model.")
    # Versions come before torch is imported, since they matter most when that fails.
    print(f"{'aoquant':<14}{__version__}")
    print(f"{'python':<14}{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        print(f"{package:<14}{_version(package)}", flush=True)

    import torch

    devices = {torch.device("cpu"): f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"}
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            devices[torch.device("cuda", index)] = (
                f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
            )
    gpus = f"{len(devices) - 1} found" if len(devices) > 1 else f"none: {_why_no_gpu()}"
    print(f"{'GPU':<14}{gpus}")

    failed = []
    for device, description in devices.items():
        print(f"\n{device}: {description}")
        failed += _show_kernels(device)
    if failed:
        raise RuntimeError(f"{', '.join(failed)} failed the trial above. Use --kernel to choose another.")


def _show_model(args: argparse.Namespace) -> None:
    import torch

    from aoquant.checkpoint.load.empty import empty_model
    from aoquant.quantize.sizes import bytes_after

    dtype = getattr(torch, options.DTYPES[args.dtype], None)
    model, quantized = empty_model(args.model, dtype, revision=args.revision, trust_remote_code=args.trust_remote_code)
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{'model':<14}{type(model).__name__}, {count:,} parameters, {str(model.dtype).removeprefix('torch.')}")
    _show_paths(model)
    if quantized:
        print("\nThe checkpoint is quantized already. These are the sizes that its float original would have.")
    print(f"\n{'string':<18}{'GB on a GPU':>12}{'GB on this CPU':>16}")
    for scheme in (None, *_SCHEMES):
        on_gpu, on_cpu = (bytes_after(model, scheme, on_gpu) / 1e9 for on_gpu in (True, False))
        print(f"{scheme or 'none'!s:<18}{on_gpu:>12.3f}{on_cpu:>16.3f}", flush=True)


def _show_paths(model: Any) -> None:
    import torch

    from aoquant.engine import causal, paths

    try:
        causal.check_model(model)
    except ValueError as error:
        return print(f"{'path':<14}none: {error}")
    found = {name: paths.forecast(model, torch.device(kind)) for name, kind in (("GPU", "cuda"), ("CPU", "cpu"))}
    for name, (path, reason) in found.items():
        print(f"{'on a ' + name:<14}{path}, because {reason}")
    loop = "on the fused step on a GPU" if found["GPU"][0] == "fused" else "in transformers' own loop"
    print(f"{'':<14}These are the paths of Decoder for the quantized model. model.generate runs {loop}.")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _why_no_gpu() -> str:
    import torch

    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    return f"torch has CUDA {torch.version.cuda} but sees no device (check nvidia-smi and CUDA_VISIBLE_DEVICES)"


def _spec(scheme: Scheme) -> Spec:
    import torch

    from aoquant.core.rounding import round_to_nearest
    from aoquant.core.spec import Spec

    return Spec.of(round_to_nearest(torch.ones(_FEATURES, _FEATURES, dtype=torch.bfloat16), scheme))


def _show_kernels(device: torch.device) -> list[str]:
    """Print the kernels in order of preference, and return those that fail their self-test."""
    import torch

    from aoquant import kernels

    specs = {scheme: _spec(scheme) for scheme in _SCHEMES}
    failed = []
    for name, kernel in kernels.KERNELS.items():
        reasons = _grouped({s: kernels.objection(kernel, spec, device, torch.bfloat16) for s, spec in specs.items()})
        lines = []
        if runs := reasons.pop(None, None):
            failure = _self_test(kernel, runs[0], device)
            lines.append(f"FAILED at {runs[0]}: {failure}" if failure else f"runs {_listed(runs)}")
            failed += [f"{name} on {device}"] if failure else []
            caveats = _grouped({scheme: kernel.caveat(specs[scheme], device, torch.bfloat16) for scheme in runs})
            lines += [f"for {_listed(schemes)}: {caveat}" for caveat, schemes in caveats.items() if caveat]
        for reason, schemes in reasons.items():
            lines.append(f"cannot run{'' if schemes == _SCHEMES else ' ' + _listed(schemes)}: {reason}")
        print(f"  {name:<12}" + f"\n{'':<14}".join(lines), flush=True)
    return failed


def _grouped(reasons: dict[Scheme, str | None]) -> dict[str | None, list[Scheme]]:
    groups = defaultdict(list)
    for scheme, reason in reasons.items():
        groups[reason].append(scheme)
    return groups


def _listed(schemes: list[Scheme]) -> str:
    return "every string" if schemes == _SCHEMES else ", ".join(map(str, schemes))


def _self_test(kernel: Kernel, scheme: Scheme, device: torch.device) -> str | None:
    """What goes wrong when the kernel multiplies a random matrix, or None."""
    import torch

    from aoquant.core.rounding import round_to_nearest
    from aoquant.core.spec import Spec

    values = torch.randn(_FEATURES + 1, _FEATURES, generator=torch.Generator().manual_seed(0)).bfloat16()
    x, weight = values[:1], round_to_nearest(values[1:], scheme)
    try:
        packed = kernel.pack(weight.to(device))
        kernel.written(packed)
        found = kernel.linear(x.to(device), packed, Spec.of(weight), None).cpu().double()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    expected = x.double() @ weight.dequantize(torch.float64).T
    rel_error = float((found - expected).norm() / expected.norm())
    # Rounding to bf16 costs about 0.3%, and rounding the activations to fp8 about 3%.
    return None if rel_error < (0.06 if scheme.activation else 0.015) else f"the result is off by {rel_error:.1%}"
