import itertools
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from aoquant.hub.atomic import check_save_finished, replacing
from tests.checkpoint.checkpoints import contents

OLD = {"config.json": b"old", "both": b"old", "obsolete": b"old", "mine": b"mine"}
NEW = {"config.json": b"new", "both": b"new", "added": b"new"}


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def save(folder):
    with replacing(folder, lambda new: ["obsolete"]) as new:
        fill(new, NEW)


def test_an_interruption_at_any_rename_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    """A copy of the folder as it is at that moment stands for a process that was killed."""
    folder, rename = fill(tmp_path / "out", OLD), os.replace
    for stop in itertools.count():
        steps = itertools.count()

        def interrupted(source, destination, steps=steps, stop=stop):
            if next(steps) == stop:
                shutil.copytree(folder, tmp_path / f"killed{stop}")
                raise KeyboardInterrupt
            rename(source, destination)

        monkeypatch.setattr(os, "replace", interrupted)
        try:
            save(folder)
            break
        except KeyboardInterrupt:
            assert contents(folder) == OLD
        killed = tmp_path / f"killed{stop}"
        assert (killed / "config.json").exists() == (stop == 0)
        with pytest.raises(ZeroDivisionError), replacing(killed, lambda new: []):
            raise ZeroDivisionError
        assert contents(killed) == OLD
    assert stop == 6 and contents(folder) == NEW | {"mine": b"mine"}


def test_a_second_save_to_the_same_folder_is_refused(tmp_path):
    with replacing(tmp_path, lambda new: []) as new:
        fill(new, NEW)
        with pytest.raises(FileExistsError, match="another save"):
            save(tmp_path)
    assert contents(tmp_path) == NEW


def test_a_link_is_replaced_and_what_it_points_to_is_not(tmp_path):
    fill(tmp_path / "blobs", OLD)
    fill(tmp_path / "out", {}).joinpath("both").symlink_to(tmp_path / "blobs/both")
    save(tmp_path / "out")
    assert (contents(tmp_path / "out"), contents(tmp_path / "blobs")) == (NEW, OLD)


def test_a_users_folder_in_the_way_is_kept(tmp_path):
    fill(tmp_path / "added", {"mine": b"mine"})
    with pytest.raises(IsADirectoryError):
        save(tmp_path)
    assert contents(tmp_path) == {"added": False, "added/mine": b"mine"}


KILLED_SAVE = """
import itertools, os, signal, sys
from pathlib import Path
from aoquant.hub.atomic import replacing

steps = itertools.count()

def kill(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

for stop in itertools.count():
    sys.argv[2:] = [stop]
    if not os.fork():
        sys.addaudithook(kill)
        with replacing(Path(sys.argv[1], str(stop)), lambda new: ["obsolete"]) as new:
            for name in ("config.json", "both", "added"):
                (new / name).write_text("new")
        os._exit(0)
    if not os.WIFSIGNALED(status := os.wait()[1]):
        sys.exit(status or print(stop))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_after_a_kill_at_any_step_the_folder_is_whole_or_the_error_says_how_to_restore_it(tmp_path):
    root = fill(tmp_path / "it's here", {})
    for stop in range(40):
        fill(root / str(stop), OLD)
    steps = int(subprocess.run([sys.executable, "-c", KILLED_SAVE, root], capture_output=True, check=True).stdout)
    saved, cut_short = NEW | {"mine": b"mine"}, 0
    for folder in (root / str(stop) for stop in range(steps)):
        try:
            check_save_finished(folder)
            assert {name: data for name, data in contents(folder).items() if name[0] != "."} in (OLD, saved)
        except ValueError as error:
            cut_short += 1
            if cut_short % 2:  # the others are left to the next save
                subprocess.run(shlex.split(str(error).partition("back with: ")[2]), check=True)
                assert contents(folder) == OLD
        save(folder)
        assert contents(folder) == saved
    assert cut_short >= 5
