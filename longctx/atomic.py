"""Files and folders that appear whole or not at all, however the process or the machine stops."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

LEFTOVERS = ".*.partial"


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write(path: Path, content: bytes) -> None:
    with partial(path).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial(path).replace(path)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields the folder to write to. An earlier one stays until that is whole."""
    new = partial(folder)
    shutil.rmtree(new, ignore_errors=True)
    try:
        new.mkdir(parents=True)
        yield new
        for path in (*new.rglob("*"), new):
            _flush(path)
    except BaseException:
        shutil.rmtree(new, ignore_errors=True)  # the disk may be full
        raise
    remove(folder)
    new.rename(folder)
    _flush(folder.parent)


def remove(folder: Path) -> None:
    old = partial(folder.with_name(f"{folder.name}.old"))
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old), ignore_errors=True)


def _flush(path: Path) -> None:
    if os.name == "posix":  # Windows flushes neither a folder nor a file that is open for reading
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
