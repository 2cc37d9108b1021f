"""`aoquant embed`: a file of texts to a .npy file of vectors."""

from __future__ import annotations

import argparse
import errno
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from aoquant.cli import options, ranks
from aoquant.utils import texts

if TYPE_CHECKING:
    import numpy as np


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    ranks.add_arguments(parser)
    add = parser.add_argument_group("files").add_argument
    add("--input", required=True, metavar="FILE", help="one text a line, JSON Lines or a JSON list; - is stdin")
    add("--output", required=True, metavar="FILE", help="the .npy file to write, with a float32 row for each text")
    for flag, keywords in options.READING.items():
        add(flag, **keywords)

    group = parser.add_argument_group("embedding", "The model's own files give the defaults.")
    prompt = group.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="put one of the model's prompts there, such as query")
    add = group.add_argument
    add("--pooling", metavar="MODE", help="mean, cls, lasttoken, max, weightedmean or mean_sqrt_len_tokens")
    add("--normalize", action=argparse.BooleanOptionalAction, help="scale each vector to length 1")
    add("--max-length", type=options.number(int, 1), metavar="N", help="truncate longer texts to N tokens")
    add("--batch-size", type=options.number(int, 1), default=32, metavar="N", help="texts at a time (default: 32)")


def run(args: argparse.Namespace) -> None:
    _check_output(args.output, args.input)
    rows = texts.read_texts(args.input, format=args.input_format, field=args.field, encoding=args.encoding)
    ranks.run(_embed, args, rows)


def _embed(args: argparse.Namespace, rows: list[str]) -> None:
    load_options = options.load_options(args)

    from aoquant.embedding.embedder import Embedder
    from aoquant.hub.tokenizer import check_texts

    check_texts(rows)
    choices = {name: getattr(args, name) for name in ("prompt", "prompt_name", "pooling", "normalize", "max_length")}
    embedder = Embedder(args.model, **choices, **load_options)
    options.show_model(embedder.model, args)
    vectors = embedder.encode(rows, args.batch_size)
    if args.rank:
        return
    _write(vectors, args.output)
    print(f"Wrote {len(vectors)} x {vectors.shape[1]} float32 values to {args.output}", file=sys.stderr)


def _check_output(name: str, source: str) -> None:
    path = Path(name).expanduser()
    if name == "-" or name.endswith(os.sep) or path.is_dir():
        raise ValueError(f"--output {name} is not a file. Name one, such as vectors.npy.")
    if path.exists() and Path(source).expanduser().exists() and path.samefile(Path(source).expanduser()):
        raise ValueError(f"--output {name} is also the input, which would be lost. Name another file.")
    try:
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror}. Choose another --output.") from None


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and must not be replaced."""
    return path.exists() and not path.is_file()


def _write(vectors: np.ndarray, name: str) -> None:
    """Write beside the file and then rename, so that a failure leaves an earlier result as it was."""
    path = Path(name).expanduser()
    if _is_stream(path):
        return _save(vectors, path)
    path = path.resolve()
    partial = path.with_name(f".aoquant-{os.getpid()}.partial")
    try:
        _save(vectors, partial)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def _save(vectors: np.ndarray, path: Path) -> None:
    # `np.save` cannot write to a pipe, and hides why a write fell short.
    from numpy.lib import format as npy

    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(vectors))
        file.write(vectors.data)
