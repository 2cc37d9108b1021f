"""`aoquant quantize`: a checkpoint to a quantized one, a shard at a time."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

from aoquant.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, runs=False)
    options.add_method_arguments(parser)
    add = parser.add_argument_group("output").add_argument
    add("--output", required=True, metavar="DIR", help="the folder to write; a checkpoint that is there is replaced")
    add(
        "--format",
        metavar="NAME",
        help="compressed-tensors, bitsandbytes, native, awq, gptq, gptq_v2 or gguf (default: the first that fits)",
    )
    add("--max-shard-size", default="2GB", metavar="SIZE", help="also the memory that is needed (default: 2GB)")
    add = parser.add_argument_group("quantizing").add_argument
    add("--exclude", **options.QUANTIZING["exclude"])
    add("--include", **options.QUANTIZING["include"])
    add("--device", default="auto", help="where to round: cpu, cuda, cuda:N or auto (the default: a GPU, if any)")


def run(args: argparse.Namespace) -> None:
    from aoquant.checkpoint.convert import convert
    from aoquant.checkpoint.save.gguf.writer import is_gguf, output_file
    from aoquant.hub.atomic import output_path
    from aoquant.quantize.calibration import journal, parse_method

    load_options = options.load_options(argparse.Namespace(**vars(args), kernel=None))
    device, _ = load_options.pop("device_map"), load_options.pop("kernel")
    file = output_file(args.output) if is_gguf(args.format) else None
    folder = file.parent if file else output_path(args.output)
    keeping = journal.keeping(folder, partial(print, file=sys.stderr, flush=True))
    with nullcontext() if parse_method(args.method) == "rtn" else keeping:
        specs, notes = convert(
            args.model,
            args.output,
            method=args.method,
            calibration=args.calibration,
            format=args.format,
            exclude=args.exclude,
            include=args.include,
            device="cuda" if device == "auto" else device,
            max_shard_size=args.max_shard_size,
            **load_options,
        )
    schemes = Counter(str(spec.scheme) for spec in specs.values())
    size = sum(path.stat().st_size for path in ([file] if file else folder.glob("model*.safetensors")))
    counts = ", ".join(f"{count} weights in {scheme}" for scheme, count in schemes.items())
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {counts} ({size / 1e6:,.1f} MB in all) to {file or args.output}", file=sys.stderr)
