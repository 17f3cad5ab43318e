"""Writing files and folders that appear whole or not at all, however the process or the machine stops.

The functions for folders delete and rename only what `ownership` says that longctx wrote.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from longctx import ownership
from longctx.errors import UserError
from longctx.ownership import PREFIX

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers. macOS gives RENAME_SWAP the same number


class WriteError(UserError):
    """The disk is full, or would not take a write for another reason."""


def partial(path: Path) -> Path:
    """Return the name under which `path` is written until it is whole."""
    return path.with_name(f"{PREFIX}{path.name}.partial")


def write(path: Path, content: bytes) -> None:
    """Write a file, in place of any that is there."""
    with naming(path):
        try:
            with partial(path).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial(path).replace(path)
        except BaseException:
            partial(path).unlink(missing_ok=True)
            raise


def check_replaceable(folder: Path) -> None:
    """Raise a `UserError` unless `replacing(folder)` may run. Call it before the work whose result goes there."""
    check_writable(folder.parent)
    if foreign := ownership.foreign_paths(folder):
        raise not_ours(foreign[0])


def check_writable(folder: Path) -> None:
    """Raise a `UserError` unless `folder` is, or can become, a folder to write in."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"cannot write in {folder}: {nearest} is not a folder that we can write to")


def not_ours(path: Path) -> UserError:
    """Return the error for a path that is in the way, and that longctx did not write."""
    return UserError(
        f"{path} is in the way: longctx did not write it, or it has been changed since, so it is never replaced, "
        "not even with --overwrite_output_dir. Move it, or choose another output_dir"
    )


@contextlib.contextmanager
def replacing(folder: Path, *, record: bool = True) -> Iterator[Path]:
    """Yield an empty folder to write in, and then put it at `folder`. An earlier one stays readable until then.

    A checkpoint, whose manifest lists its files, needs no `record`. If something that longctx did not write is in the
    way by the end, the new folder is kept beside it, and a `UserError` names both.
    """
    new = partial(folder)
    with naming(folder):
        _restore(folder)
        shutil.rmtree(new, ignore_errors=True)
        try:
            new.mkdir(parents=True)
            yield new
            if record:
                write(new / ownership.RECORD, ownership.record_of(new))
            for path in (*new.rglob("*"), new):
                _flush(path)
            if foreign := ownership.foreign_paths(folder):
                kept = new.rename(_unused_name(folder, "new"))
                raise UserError(f"{not_ours(foreign[0])}. What was to become {folder} is in {kept}")
            _swap_in(new, folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)  # half of the new one, or by now the old one


def remove(folder: Path) -> None:
    """Delete what longctx wrote in `folder`, and the folder itself unless it holds more."""
    discarded = partial(folder)
    shutil.rmtree(discarded, ignore_errors=True)
    if _move_written_files(folder, discarded):
        shutil.rmtree(discarded, ignore_errors=True)


def set_aside(folder: Path, reason: str) -> Path:
    """Move what longctx wrote in `folder` to `REASON-NAME-xxxx` beside it, and return that path."""
    aside = _unused_name(folder, reason)
    _move_written_files(folder, aside)
    return aside


def recover(parent: Path) -> None:
    """Put back any folder in `parent` that a kill caught between two renames. Call it before reading one."""
    for old in parent.glob(f"{PREFIX}*.old"):
        folder = old.with_name(old.name.removeprefix(PREFIX).removesuffix(".old"))
        if not os.path.lexists(folder):
            with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                old.rename(folder)


def remove_leftovers(parent: Path) -> None:
    """Delete the temporary folders that killed processes left in `parent`."""
    recover(parent)
    for leftover in (*parent.glob(f"{PREFIX}*.partial"), *parent.glob(f"{PREFIX}*.old")):
        shutil.rmtree(leftover, ignore_errors=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make a failure to write name `path`: the error of a full disk names nothing."""
    try:
        yield
    except WriteError as error:  # of a file within, whose temporary name would mean nothing to the user
        raise WriteError(f"cannot write {path}: {error.__cause__}") from error.__cause__
    except UserError:
        raise
    except Exception as error:
        # safetensors and tokenizers pass on Rust's I/O errors in exceptions of other types.
        if isinstance(error, OSError) or "(os error " in str(error):
            raise WriteError(f"cannot write {path}: {error}") from error
        raise


def _swap_in(new: Path, folder: Path) -> None:
    """Put `new` at `folder`, in such a way that `recover` can undo a swap that a kill left half done."""
    if not folder.exists():
        new.rename(folder)
    elif not _exchange(new, folder):
        folder.rename(_old(folder))
        try:
            new.rename(folder)
        finally:
            _flush(folder.parent)
            _restore(folder)
    _flush(folder.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one system call. Return False on a system or a file system, such as NFS, that cannot."""
    if sys.platform == "win32":
        return False
    libc, names = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        status = libc.renamex_np(*names, _RENAME_EXCHANGE)
    else:
        return False
    if status and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        raise OSError(code, os.strerror(code))
    return not status


def _old(folder: Path) -> Path:
    return folder.with_name(f"{PREFIX}{folder.name}.old")


def _restore(folder: Path) -> None:
    """Put the old folder back if nothing has taken its place, and otherwise delete it."""
    if _old(folder).exists():
        # Renamed first, so that half of it can never be put back.
        shutil.rmtree(partial(folder), ignore_errors=True)
        _old(folder).rename(partial(folder) if os.path.lexists(folder) else folder)


def _move_written_files(folder: Path, target: Path) -> bool:
    """Move what longctx wrote in `folder` to `target`, and return whether there was any."""
    if not (ours := ownership.written_files(folder)):
        return False
    if not ownership.foreign_paths(folder):
        folder.rename(target)
        return True
    for name in sorted(ours, key=lambda name: name in (ownership.RECORD, ownership.MANIFEST)):  # the proof goes last
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(target / name)
    return True


def _unused_name(folder: Path, prefix: str) -> Path:
    while os.path.lexists(name := folder.with_name(f"{prefix}-{folder.name}-{uuid.uuid4().hex[:4]}")):
        pass
    return name


def _flush(path: Path) -> None:
    if os.name == "posix":  # Windows flushes neither a folder nor a file that is open for reading
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
