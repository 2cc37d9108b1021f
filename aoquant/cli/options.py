"""The flags that name a model and say how to quantize and run it, which several commands share."""

from __future__ import annotations

import argparse
from typing import Any

from aoquant import scheme

DTYPES = {
    "auto": "auto",
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
}


def add_model_arguments(parser: argparse.ArgumentParser, *, runs: bool = True) -> None:
    """Add the flags that `load_options` reads. `runs=False` leaves out `--kernel` and `--device`."""
    group = parser.add_argument_group("model")
    group.add_argument("--model", "--model-path", required=True, metavar="NAME", help="a hub name or a folder")
    group.add_argument(
        "--torchao-config",
        type=config_string,
        metavar="STRING",
        help=f"how to quantize a float model: {', '.join(scheme.STRINGS)} or none (the default)",
    )
    group.add_argument(
        "-q",
        "--quantization",
        metavar="FORMAT",
        help="the format that a quantized checkpoint must have (detected if left out): "
        "awq, awq_marlin, gptq, gptq_marlin, compressed-tensors or fp8",
    )
    group.add_argument(
        "--dtype",
        type=str.lower,
        choices=DTYPES,
        default="auto",
        metavar="TYPE",
        help="bfloat16, float16, float32 or auto (the default: the checkpoint's own)",
    )
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--trust-remote-code", action="store_true", help="run the Python code that the model brings")
    if runs:
        group.add_argument("--kernel", metavar="NAME", help="force one kernel; aoquant doctor lists them")
        group.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default: GPUs, if any)")


def config_string(text: str) -> str | None:
    """An argparse type: the usual spelling of a config string, or None for "none"."""
    try:
        parsed = scheme.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return None if parsed is None else str(parsed)


def hub_options(args: argparse.Namespace) -> dict[str, Any]:
    """What every `from_pretrained` call needs, a tokenizer's included."""
    return {"revision": args.revision, "trust_remote_code": args.trust_remote_code}


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `aoquant.load` that the flags ask for."""
    import torch

    from aoquant import kernels

    options = {"torchao_config": args.torchao_config, "quantization": args.quantization, **hub_options(args)}
    name = DTYPES[args.dtype]
    options["dtype"] = name if name == "auto" else getattr(torch, name)
    if "device" in args:
        options["kernel"] = None if args.kernel is None else kernels.named(args.kernel).name
        options["device_map"] = _device_map(args.device)
    return options


def _device_map(text: str) -> str:
    import torch

    name = text.strip().lower()
    if name == "auto":
        return "auto" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda" if name == "gpu" else f"cuda:{name}" if name.isdecimal() else name)
    except RuntimeError:
        raise ValueError(f"unknown --device {text!r:.60}. Use cpu, cuda, cuda:N or auto.") from None
    found = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if found is not None and found.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise ValueError(f"--device {text}: PyTorch sees {count} {device.type} devices. Run aoquant doctor for more.")
    return str(device)
