"""`aoquant eval`: a row of quality metrics for each config string."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aoquant.cli import options
from aoquant.core.budget import parse_budget
from aoquant.utils import texts, windows

if TYPE_CHECKING:
    from aoquant.evaluation.quality import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, several=True)
    options.add_method_arguments(parser)
    options.add_kv_cache_argument(parser)
    add = parser.add_argument_group("text").add_argument
    add("--text", required=True, metavar="FILE", help="plain text, JSON Lines or a JSON list; - is stdin")
    for flag, keywords in options.READING.items():
        add(flag, **keywords)
    add = parser.add_argument_group("measuring").add_argument
    add("--reference", type=options.model_name, metavar="NAME", help="the float model, if --model is quantized")
    add("--window", type=options.number(int, 2), metavar="N", help="tokens at once (default: 2048, if the model can)")
    add("--limit", type=options.number(int, 1), metavar="N", help="stop after N windows, or N texts to embed")
    add("--layers", action="store_true", help="also show the error after each block")
    add("--json", action="store_true", help="print a JSON object for each string instead, with every sample")


def run(args: argparse.Namespace) -> None:
    if args.layers and args.kv_cache_dtype != "auto":
        raise ValueError("the error after each block is not measured with an fp8 KV cache. Leave --layers out.")
    reading = {"format": args.input_format, "field": args.field, "encoding": args.encoding}
    with _rereadable(args.text) as path:
        # Every piece is read, so that a fault late in the file is found before a model is loaded.
        if not sum(len(piece.strip()) for piece in texts.read_running_text(path, **reading)):
            raise ValueError(f"{args.text} holds no text.")
        rows = []
        try:
            for name, size, result in _results(args, windows.TextFile(path, reading)):
                if args.json:
                    print(json.dumps({"config": name, "bytes": size} | result.to_dict()), flush=True)
                else:
                    rows.append((name, size, result))
        finally:  # a later string's failure does not lose the rows that took minutes
            if rows:
                print(_table(rows, args.layers))


@contextmanager
def _rereadable(name: str) -> Iterator[Path]:
    """A regular file with the text. Each config reads it anew, which a pipe does not allow."""
    path = Path(name).expanduser()
    if name != "-" and path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "stdin" if name == "-" else path.name)
        with nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _results(args: argparse.Namespace, text: windows.TextFile) -> Iterator[tuple[str, int, Evaluation]]:
    settings = options.load_options(args)
    strings = list(dict.fromkeys(settings.pop("torchao_config") or [None]))

    from aoquant.checkpoint.load.loader import load
    from aoquant.evaluation import kv_cache
    from aoquant.evaluation.quality import evaluate
    from aoquant.hub.repo import locate
    from aoquant.hub.tokenizer import load_tokenizer
    from aoquant.models import running
    from aoquant.quantize.calibration import data
    from aoquant.quantize.report import report

    calibrated = [string for string in strings if string and (args.method != "rtn" or parse_budget(string))]
    if not calibrated and (args.method != "rtn" or args.calibration):
        raise ValueError("--method needs a --torchao-config, and --calibration needs a --method or a budget.")
    if args.calibration == args.text:
        warnings.warn("the text that is scored is also the calibration text, which flatters the metrics.", stacklevel=2)
    method = {"method": args.method, "calibration": data.read(args.calibration)}
    folder = locate(args.model, code=args.trust_remote_code, revision=args.revision)
    tokenizer = load_tokenizer(args.model, folder, args.trust_remote_code)
    plain = {name: settings[name] for name in ("dtype", "device_map", "trust_remote_code")}
    if args.reference:
        reference = load(args.reference, **plain)
    else:
        reference = load(
            args.model, **plain, **{name: settings[name] for name in ("revision", "quantization", "kernel")}
        )
    if report(reference).coverage and (args.reference or any(strings)):
        raise ValueError(
            f"{args.reference or args.model} is quantized already. Give the float model as --model with "
            "--torchao-config, or as --reference to measure a quantized checkpoint."
        )
    if fp8_kv := args.kv_cache_dtype != "auto":
        kv_cache.check(reference)
    for string in strings:
        is_reference = string is None and not args.reference
        own = settings | (method if string in calibrated else {})
        model = reference if is_reference else load(args.model, torchao_config=string, **own)
        found = report(model)
        if found.coverage:
            options.show_model(model, args)
        if is_reference and len(strings) > 1 and not running.predicts_tokens(model):
            continue  # an embedding model has no metric without a reference
        choices: dict[str, Any] = {"tokenizer": tokenizer, "window": args.window, "limit": args.limit}
        against = None if is_reference and not fp8_kv else reference
        result = evaluate(model, text, reference=against, kv_cache_dtype=args.kv_cache_dtype, **choices)
        del model
        name = string or ("as saved" if found.coverage else "none")
        yield name + kv_cache.LABEL * fp8_kv, found.bytes_after, result


def _table(rows: list[tuple[str, int, Evaluation]], layers: bool) -> str:
    from aoquant.evaluation.quality import LABELS, figure

    shown = [name for name in LABELS if any(name in result.samples for *_, result in rows)]
    if any(result.kl is None for *_, result in rows):  # the float model has a row of its own
        shown = [name for name in shown if name != "reference_perplexity"]
    cells = [["config", "size", *(LABELS[name] for name in shown)]]
    cells += [[string, f"{size / 1e6:,.1f} MB", *(figure(one, name) for name in shown)] for string, size, one in rows]
    lines = [*_aligned(cells), "", f"{rows[-1][2].tokens:,} tokens; ± is one standard error"]
    if layers and (errors := {string: result.layers for string, _, result in rows if result.layers}):
        blocks = next(iter(errors.values()))
        cells = [[block, *(f"{each[block]:.2%}" for each in errors.values())] for block in blocks]
        lines += ["", *_aligned([["error after", *errors], *cells])]
    return "\n".join(lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
