"""The `aoquant` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(args)`.

Those modules import torch inside `run`, so that help and mistyped flags are answered at once. `run` refuses by
raising, and `main` turns any exception into one line.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from aoquant.version import __version__

COMMANDS = {
    "generate": "answer a prompt with a model, quantized as it loads",
    "embed": "turn a file of texts into a .npy file of vectors",
    "serve": "answer OpenAI's HTTP API with a model, on one machine",
    "quantize": "quantize or convert a model, and save it for other engines",
    "eval": "measure what each config string costs a model, on your text",
    "bench": "time prefill and decode, and compare config strings",
    "doctor": "show versions, the GPU, and which kernels can run",
}
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
# Importing torchao logs these, about its own compiled extensions and enums, none of which aoquant uses.
_IRRELEVANT = {"torchao": "Failed to load", "torch.utils._pytree": "register_constant()"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"aoquant: error: {_one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if argv is None and not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # in a log they are only noise
    try:
        try:
            args = _parse(list(sys.argv[1:] if argv is None else argv))
            with plain_warnings():
                args.run(args)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_stdout()
        return PIPE_CLOSED
    except Exception as error:
        if debugging():
            raise
        print(f"aoquant: error: {describe(error)}", file=sys.stderr)
        return 1
    return 0


def debugging() -> bool:
    return os.environ.get("AOQUANT_DEBUG", "0") not in ("", "0")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="aoquant", description="One string makes a PyTorch model smaller and faster.")
    parser.add_argument("--version", action="version", version=f"aoquant {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # An abbreviation that works today would break when a flag with the same start is added.
        command = commands.add_parser(name, help=summary, description=f"{name}: {summary}", allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv or ["--help"])


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as one line, and hide those of `_IRRELEVANT`."""

    def relevant(record: logging.LogRecord) -> bool:
        return _IRRELEVANT[record.name] not in record.getMessage()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"aoquant: warning: {_one_line(str(message))}", file=sys.stderr)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show
        for logger in map(logging.getLogger, _IRRELEVANT):
            logger.addFilter(relevant)
            stack.callback(logger.removeFilter, relevant)
        yield


def _drop_stdout() -> None:
    """Keep Python from reporting the closed pipe a second time, when it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return _one_line(f"{error.filename}: {error.strerror}")
    if isinstance(error, ValueError | OSError | RuntimeError | ImportError) and str(error):
        return _one_line(str(error))
    return _one_line(f"{type(error).__name__}: {error} (set AOQUANT_DEBUG=1 to see where)")


def _one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))
