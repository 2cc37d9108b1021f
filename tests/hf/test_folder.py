import itertools
import os
import shutil

import pytest

from aoquant.hf.folder import replacing
from tests.hf.checkpoints import contents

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
