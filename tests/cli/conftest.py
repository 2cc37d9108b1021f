from typing import NamedTuple

import pytest

from aoquant.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Run `aoquant` with these arguments, in this process."""

    def command(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return command


@pytest.fixture
def refusal(command, monkeypatch):
    """The one line with which a command refuses, before any weights are loaded."""

    def refusal(*arguments):
        with monkeypatch.context() as patch:
            for home in ("aoquant.embedding.embedder", "aoquant.checkpoint.load.loader"):
                patch.setattr(f"{home}.load", lambda *_, **__: pytest.fail("the model was loaded"))
            status, out, err = command(*arguments)
        assert status in (1, 2) and not out
        assert err.startswith("aoquant: error: ") and err.count("\n") == 1
        return err

    return refusal
