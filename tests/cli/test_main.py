import errno
import os
import subprocess
import sys

import pytest

import aoquant
from aoquant.cli import COMMANDS, doctor


@pytest.mark.parametrize("arguments", [[], ["--help"], *([name, "--help"] for name in COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "aoquant", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: aoquant")
    assert "argparse" in imported and not imported & {"torch", "transformers", "numpy"}


def test_version(command):
    assert command("--version") == (0, f"aoquant {aoquant.__version__}\n", "")


def test_a_mistyped_command_lists_the_commands(refusal):
    assert "generate" in refusal("generat")


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("two\n  lines"), 1, "aoquant: error: two lines\n"),
        (OSError(errno.ENOENT, "No such file", "a.txt"), 1, "aoquant: error: a.txt: No such file\n"),
        (KeyError("k"), 1, "aoquant: error: KeyError: 'k' (set AOQUANT_DEBUG=1 to see where)\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_one_line(command, monkeypatch, error, status, line):
    def fail(args):
        raise error

    monkeypatch.setattr(doctor, "run", fail)
    monkeypatch.delenv("AOQUANT_DEBUG", raising=False)
    assert command("doctor") == (status, "", line)
    if status == 1:
        monkeypatch.setenv("AOQUANT_DEBUG", "1")
        with pytest.raises(type(error)):
            command("doctor")


@pytest.mark.parametrize("argument", ["doctor", "--help"])
def test_a_closed_pipe_is_quiet(argument, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "aoquant", argument], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
