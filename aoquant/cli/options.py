"""The flags that name a model and say how to quantize and run it, which several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from aoquant.core import scheme
from aoquant.core.budget import parse_budget
from aoquant.quantize.calibration import METHODS
from aoquant.utils import texts

DTYPES = {
    "auto": "auto",
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
}


def add_model_arguments(parser: argparse.ArgumentParser, *, runs: bool = True, several: bool = False) -> None:
    """Add the flags that `load_options` reads.

    `runs=False` leaves out `--kernel`, `--device` and `--report`. `several` makes `--torchao-config` a list.
    """
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", "--model-path", type=model_name, required=True, metavar="NAME", help="a hub name or a folder"
    )
    group.add_argument("--torchao-config", **QUANTIZING["config"], **(_SEVERAL if several else {}))
    group.add_argument(
        "-q",
        "--quantization",
        metavar="FORMAT",
        help="the format that a quantized checkpoint must have (detected if left out): "
        "awq, awq_marlin, gptq, gptq_marlin, compressed-tensors, fp8, fbgemm_fp8, mxfp8, mxfp4, auto-round or modelopt",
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
        group.add_argument("--kernel", **QUANTIZING["kernel"])
        group.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default: GPUs, if any)")
        group.add_argument("--report", action="store_true", help="print each weight's scheme, kernel and size")


def add_compile_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--enable-torch-compile", action="store_true", help="compile the decode step first, which can take minutes"
    )


def add_kv_cache_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-cache-dtype",
        type=str.lower,
        choices=["auto", "fp8", "fp8_e4m3"],
        default="auto",
        metavar="TYPE",
        help="fp8 halves a 16-bit KV cache, at a small loss (default: auto, the model's own dtype)",
    )


def add_speculation_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `speculation_options` reads."""
    group = parser.add_argument_group("speculation", "Drafts that one step verifies, which leaves the answer as it is.")
    add, count = group.add_mutually_exclusive_group().add_argument, number(int, 1)
    add("--prompt-lookup-num-tokens", type=count, metavar="N", help="copy up to N drafts from the text so far")
    add("--assistant-model", type=model_name, metavar="NAME", help="draft with a smaller model of the same tokenizer")
    add("--use-mtp", action="store_true", help="draft with the checkpoint's multi-token prediction layer")
    group.add_argument("--num-assistant-tokens", type=count, metavar="N", help="those two's most drafts (default: 7)")


def check_speculation(args: argparse.Namespace) -> None:
    if args.num_assistant_tokens and not (args.assistant_model or args.use_mtp):
        raise ValueError("--num-assistant-tokens needs a drafter. Add --assistant-model or --use-mtp.")


def speculation_options(args: argparse.Namespace, model: Any) -> dict[str, Any]:
    """The arguments of `generate` that the flags ask for. An assistant is loaded, and quantized, as the model was."""
    names = ("prompt_lookup_num_tokens", "use_mtp", "num_assistant_tokens")
    options = {name: getattr(args, name) for name in names if getattr(args, name)}
    if args.assistant_model:
        from aoquant import formats
        from aoquant.checkpoint.load.loader import load
        from aoquant.hub.repo import locate

        is_float = not formats.detect(locate(args.assistant_model, code=args.trust_remote_code))
        options["assistant_model"] = load(
            args.assistant_model,
            torchao_config=args.torchao_config if is_float and not parse_budget(args.torchao_config) else None,
            dtype=model.dtype,
            device_map=str(model.device),
            trust_remote_code=args.trust_remote_code,
        )
    return options


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("calibration").add_argument
    add("--method", **QUANTIZING["method"])
    add("--calibration", **QUANTIZING["calibration"])


def model_name(text: str) -> str:
    """An argparse type, which refuses at once what can only be a path and is not there."""
    if not text or (text.startswith((".", "/", "~")) and not os.path.exists(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"there is no folder {text!r:.200}")
    return text


def config_string(text: str) -> str | None:
    """An argparse type: the usual spelling of a config string, or None for "none"."""
    try:
        parsed = parse_budget(text) or scheme.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return None if parsed is None else str(parsed)


_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
# For each argument of `apply_quant`, the keywords of its flag.
QUANTIZING: dict[str, dict[str, Any]] = {
    "config": {
        "type": config_string,
        "metavar": "STRING",
        "help": f"how to quantize a float model: {', '.join(scheme.STRINGS)}, "
        "a budget such as auto-4.5bit or auto-6GB, or none (the default)",
    },
    "method": {
        "type": str.lower,
        "choices": METHODS,
        "default": "rtn",
        "help": "how to choose the codes (default: rtn)",
    },
    "calibration": {
        "metavar": "FILE",
        "help": "text or JSON Lines for the method; without it the model writes its own",
    },
    "exclude": {**_SEVERAL, "metavar": "PATTERN", "help": "more layers to leave float"},
    "include": {**_SEVERAL, "metavar": "PATTERN", "help": "layers to quantize after all, like lm_head"},
    "kernel": {"metavar": "NAME", "help": "force one kernel; aoquant doctor lists them"},
}
# The flags that say how to read a file of texts.
READING: dict[str, dict[str, Any]] = {
    "--input-format": {"type": str.lower, "choices": texts.FORMATS, "default": "auto", "help": "default: auto"},
    "--field": {"metavar": "NAME", "help": "the field of a JSON record that holds its text (default: text)"},
    "--encoding": {"metavar": "NAME", "help": "for a file that is neither UTF-8 nor UTF-16, such as cp1252"},
}


def number(kind: type, minimum: float, maximum: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: an `int` or a `float` from `minimum` to `maximum`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(value := kind(text)) and minimum <= value <= maximum:
                return value
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not a {'whole ' * (kind is int)}number {bounds}")

    return parse


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `aoquant.load` that the flags ask for."""
    import torch

    from aoquant import kernels

    options = {
        name: getattr(args, name) for name in ("torchao_config", "quantization", "revision", "trust_remote_code")
    }
    name = DTYPES[args.dtype]
    options["dtype"] = name if name == "auto" else getattr(torch, name)
    if "device" in args:
        options["kernel"] = None if args.kernel is None else kernels.named(args.kernel).name
        options["device_map"] = _device_map(args.device)
    if "tp_size" in args:
        options |= {"tp_size": args.tp_size, "ep_size": args.ep_size}
    return options


def show_model(model: Any, args: argparse.Namespace) -> None:
    """Say on stderr what was loaded: its size and kernels with every fallback, or with `--report` the whole table."""
    from aoquant.quantize.report import report

    found = report(model)
    quantized = [weight for weight in found.weights if weight.scheme]
    if args.kernel and not quantized:
        warnings.warn("--kernel does nothing for a float model. Add --torchao-config to quantize it.", stacklevel=2)
    if args.report:
        print(found, end="\n\n", file=sys.stderr)
        return
    kinds = ", ".join(dict.fromkeys(f"{weight.scheme} (kernel {weight.kernel})" for weight in quantized))
    size = f"{found.bytes_after / 1e6:,.0f} MB" + (f", from {found.bytes_before / 1e6:,.0f} MB" if quantized else "")
    print(f"{args.model} on {model.device}: {kinds or 'not quantized'}, {size}", file=sys.stderr)
    for note in dict.fromkeys([*(note for weight in quantized for note in weight.notes), *found.notes]):
        print(f"note: {note}", file=sys.stderr)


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
