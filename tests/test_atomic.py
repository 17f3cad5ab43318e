"""A folder is replaced whole or not at all, and never at the cost of a file that longctx did not write."""

import errno
import itertools
import os
import shutil

import pytest

from longctx import atomic, ownership
from longctx.errors import UserError


def write(folder, text):
    with atomic.replacing(folder) as new:
        (new / "part").mkdir()
        for name in ("weights", "part/more"):
            (new / name).write_text(text)


def read(folder):
    return [(folder / name).read_text() for name in ("weights", "part/more")]


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


class Killed(BaseException):
    pass


def kill_at(patch, count):
    """From its `count`th change to the disk on, the process changes nothing more, as if it were dead."""
    calls = itertools.count()

    def counting(function):
        def counted(*args, **kwargs):
            if next(calls) >= count:
                raise Killed
            return function(*args, **kwargs)

        return counted

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        patch.setattr(os, name, counting(getattr(os, name)))
    patch.setattr(atomic, "_exchange", counting(atomic._exchange))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_instant_leaves_the_old_or_the_new(tmp_path, monkeypatch, can_exchange):
    folder, seen = tmp_path / "final", set()
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    for count in range(30):
        write(folder, "old")
        assert [path.name for path in tmp_path.iterdir()] == ["final"]
        with monkeypatch.context() as patch:
            kill_at(patch, count)
            try:
                write(folder, "new")
                seen.add("finished")
            except Killed:
                pass
        if not can_exchange:
            atomic.recover(tmp_path)
        assert read(folder) in (["old", "old"], ["new", "new"])
        seen.add(read(folder)[0])
    assert seen == {"old", "new", "finished"}


@pytest.mark.parametrize("name", ["notes.txt", "part/notes.txt", ".hidden"])
def test_a_users_file_in_our_folder_stays(tmp_path, name):
    write(folder := tmp_path / "final", "old")
    (folder / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} is in the way"):
        atomic.check_replaceable(folder)
    with pytest.raises(UserError, match="is in the way"):
        write(folder, "new")
    assert (read(folder), read(*tmp_path.glob("new-final-*"))) == (["old", "old"], ["new", "new"])
    atomic.remove(folder)
    assert [path for path in folder.rglob("*") if path.is_file()] == [folder / name]


@pytest.mark.parametrize("change", ["edited", "no record", "link", "file"])
def test_what_only_looks_like_ours_is_left_alone(tmp_path, change):
    write(folder := tmp_path / "final", "old")
    if change == "edited":
        (folder / "weights").write_text("own")  # of the same size
    elif change == "no record":
        (folder / ownership.RECORD).unlink()
    elif change == "link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        shutil.rmtree(folder)
        folder.write_text("mine")
    before = listing(tmp_path)
    with pytest.raises(UserError, match="final is in the way"):
        atomic.check_replaceable(folder)
    atomic.remove(folder)
    assert listing(tmp_path) == before


def test_a_copy_is_still_ours(tmp_path):
    write(tmp_path / "final", "old")
    write(copy := shutil.copytree(tmp_path / "final", tmp_path / "copy", copy_function=shutil.copy), "new")
    assert read(copy) == ["new", "new"]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), Exception("I/O error: No space left (os error 28)")]
)
def test_a_full_disk_names_the_folder_and_leaves_the_old_one(tmp_path, error):
    write(folder := tmp_path / "final", "old")
    with pytest.raises(UserError, match=f"cannot write {folder}: .*No space left"), atomic.replacing(folder):
        raise error
    assert (read(folder), list(tmp_path.iterdir())) == (["old", "old"], [folder])
