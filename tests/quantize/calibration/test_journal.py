import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import safetensors.torch

from aoquant.cli import main
from aoquant.quantize.calibration import driver, journal
from tests.pretrained import language_model

TEXT = "\n".join(f"Text number {number} says that {number * number} is a square." for number in range(8))


class Command:
    """`aoquant quantize` on a model of three blocks, which counts the blocks that it calibrates."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.fitted, self.limit = folder, 0, None
        self.source, self.text = folder / "float", folder / "text.txt"
        self.make("llama")
        self.text.write_text(TEXT)
        self.flags = {"torchao-config": "int4wo-64", "method": "gptq", "calibration": self.text, "device": "cpu"}
        fitting = driver.BlockCalibrator

        def counted(*arguments):
            if self.fitted == self.limit:
                raise KeyboardInterrupt
            self.fitted += 1
            return fitting(*arguments)

        monkeypatch.setattr(driver, "BlockCalibrator", counted)

    def make(self, family):
        language_model(self.source, family, num_hidden_layers=3)

    def arguments(self):
        flags = [f"--{name}={value}" for name, value in self.flags.items() if value]
        return ["quantize", f"--model={self.source}", *flags]

    def __call__(self, output, stop_after=None):
        self.fitted, self.limit = 0, stop_after
        return main([*self.arguments(), "--output", str(self.folder / output)])

    def files(self, output):
        return {path.name: path.is_file() and path.read_bytes() for path in (self.folder / output).iterdir()}


@pytest.fixture
def command(tmp_path, monkeypatch):
    return Command(tmp_path, monkeypatch)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_real_process_resumes_after_ctrl_c_kill_and_a_full_disk(command, capsys):
    command.flags["method"] = "best"
    script = [sys.executable, "-m", "tests.quantize.calibration.stopping", command.folder, *command.arguments()]
    done = subprocess.run(script, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[3])
    assert json.loads(done.stdout) == {"interrupted": 130, "killed": -9, "full": 1}
    assert "Make room" in done.stderr and done.stderr.count("the same command continues") == 2
    assert command("whole") == 0 and "Resumed" not in capsys.readouterr().err
    for output in ("interrupted", "killed", "full"):
        assert command(output) == 0 and command.fitted == 2
        assert "Resumed after block 1 of 3" in capsys.readouterr().err
        assert command.files(output) == command.files("whole")
    assert journal.FOLDER not in command.files("whole")


@pytest.mark.parametrize(
    ("family", "flags"),
    [("mixtral", {"method": "awq"}), ("gpt2", {"torchao-config": "fp8wo", "dtype": "bfloat16"})],
)
def test_resuming_twice_gives_the_same_files(command, family, flags):
    command.make(family)
    command.flags |= flags
    assert [command("out", stop_after=1), command("out", stop_after=1), command("out")] == [130, 130, 0]
    assert command.fitted == 1
    assert command("whole") == 0 and command.files("out") == command.files("whole")


def test_the_models_own_text_and_a_budgets_plan_are_kept(command, monkeypatch):
    monkeypatch.setattr("aoquant.quantize.calibration.data.Samples._written_shape", lambda self: (4, 16))
    monkeypatch.setattr("aoquant.quantize.calibration.allocation.LENGTH", 8)
    command.flags |= {"calibration": None, "torchao-config": "auto-6bit"}
    assert [command("whole"), command("out", stop_after=2)] == [0, 130]
    for step in ("generated_text.write", "allocation.costs"):
        monkeypatch.setattr(f"aoquant.quantize.calibration.{step}", lambda *_: pytest.fail("it was done again"))
    assert command("out") == 0 and command.fitted == 1 and command.files("out") == command.files("whole")


def test_a_failed_export_loses_no_block(command, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", fail)
        assert command("out") == 1
    assert command("out") == 0 and command.fitted == 0
    assert command("whole") == 0 and command.files("out") == command.files("whole")


def test_a_damaged_entry_is_calibrated_again(command):
    assert [command("whole"), command("stopped", stop_after=2)] == [0, 130]
    damages = [
        ("block2", lambda data: data[: len(data) // 2], 2),
        ("states2", lambda data: data[:5000] + bytes(64) + data[5064:], 2),
        ("block1", lambda data: b"", 3),
    ]
    for name, damage, again in damages:
        shutil.copytree(command.folder / "stopped", command.folder / name)
        (path,) = (command.folder / name / journal.FOLDER).glob(f"*-{name}.*")
        path.write_bytes(damage(path.read_bytes()))
        assert command(name) == 0 and command.fitted == again and command.files(name) == command.files("whole")


def test_another_models_or_calls_work_is_kept_but_never_used(command, capsys, monkeypatch):
    assert command("out", stop_after=1) == 130

    def resumes():
        capsys.readouterr()
        assert command("out", stop_after=0) == 130
        said = capsys.readouterr().err
        assert ("Resumed" in said) != ("is not used" in said)
        return "Resumed" in said

    own = command.flags
    for flags in ({"method": "awq"}, {"torchao-config": "int4wo-32"}, {"exclude": "layers.2"}, {"dtype": "float16"}):
        command.flags = own | flags
        assert not resumes()
    command.flags = own
    weights, config = command.source / "model.safetensors", command.source / "config.json"
    tensors = safetensors.torch.load(weights.read_bytes())
    tensors["model.layers.0.mlp.up_proj.weight"][5, 7] += 0.01
    for path, other in {
        weights: safetensors.torch.save(tensors, {"format": "pt"}),
        config: json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}).encode(),
        command.text: TEXT.replace("7", "9").encode(),
    }.items():
        original = path.read_bytes()
        path.write_bytes(other)
        assert not resumes()
        path.write_bytes(original)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "__version__", "0.0.0.1")
        assert not resumes()
    assert resumes()


def test_the_room_asked_for_is_checked_first_and_is_enough(command, capsys, monkeypatch):
    usage, asked, sizes = shutil.disk_usage(command.folder), [], []
    require_room, close = journal.Journal.require_room, journal.Journal.close

    def measure(self, finished):
        sizes.append(sum(path.stat().st_size for path in self.folder.parent.rglob("*")))
        close(self, finished)

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "require_room", lambda s, n, **k: asked.append(n) or require_room(s, n, **k))
        patch.setattr(journal.Journal, "close", measure)
        assert command("whole") == 0
    assert 0.95 * sizes[0] < asked[0] < 1.25 * sizes[0]

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=asked[0] - 1))
    assert command("new/out") == 1 and command.fitted == 0
    assert "not enough space" in capsys.readouterr().err and not (command.folder / "new").exists()


def test_two_commands_do_not_share_a_folder(command, capsys):
    with filelock.FileLock(command.folder / "out" / journal.FOLDER / "lock"):
        assert command("out") == 1
    assert "another command is calibrating" in capsys.readouterr().err
