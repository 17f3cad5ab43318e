"""A dataset that is files on this machine."""

import datetime
import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from longctx.config import Source
from longctx.data.rows import Record, RowReader
from longctx.data.sources.formats import format_of, read_records
from longctx.errors import UserError

_CLOCK_STEP_NS = 2 * 10**9  # of the coarsest file systems


class Stamp(NamedTuple):
    """What a file held when it was read."""

    digest: str
    inode: int
    changed_ns: int | None  # None if a later change need not show in it


class Files:
    """`skipped` are the paths that a folder or a pattern gave and that are no data, each with the reason."""

    def __init__(self, source: Source, files: Sequence[Path], skipped: Mapping[Path, str] | None = None) -> None:
        self.source, self.skipped = source, skipped or {}
        self.formats = {file: format_of(file, source.format) for file in files}
        if odd := [file for file in files if not file.is_file()]:
            raise UserError(f"{odd[0]} is not a file that can be read twice: a pipe, say, or a broken link")
        stats = [file.stat() for file in files]
        self.version = [
            (str(file.resolve()), form, stat.st_size, stat.st_mtime_ns)
            for (file, form), stat in zip(self.formats.items(), stats, strict=True)
        ]
        self.size: int | None = sum(stat.st_size for stat in stats)
        self.date = datetime.datetime.fromtimestamp(max(stat.st_mtime for stat in stats))
        self.position = 0  # how much of `size` has been read
        self.stamps: list[Stamp] = []  # of the files that `records` has opened
        self.empty: list[str] = []  # those of them that had no row

    def records(self) -> Iterator[Record]:
        reader, done, self.stamps, self.empty = RowReader(self.source), 0, [], []
        for file, form in self.formats.items():
            record = None
            try:
                self.stamps.append(_stamp(file))
                with file.open("rb") as raw:
                    for record in read_records(file, raw, form, reader):
                        self.position = done + raw.tell()
                        yield record
                done += file.stat().st_size
            except OSError as error:
                raise UserError(f"cannot read {file}: {error}") from None
            self.empty += [str(file)] * (record is None)

    def is_as_stamped(self, stamps: Sequence[Stamp]) -> bool:
        """Return whether the files hold what they did. An edit may keep a file's size and time, but not its ctime."""
        for file, (digest, *then) in zip(self.formats, stamps, strict=False):
            stat = file.stat()
            if [stat.st_ino, stat.st_ctime_ns] != then and _digest(file) != digest:
                return False
        return True


def _stamp(file: Path) -> Stamp:
    stat = file.stat()
    is_settled = os.name == "posix" and time.time_ns() - stat.st_ctime_ns > _CLOCK_STEP_NS
    return Stamp(_digest(file), stat.st_ino, stat.st_ctime_ns if is_settled else None)


def _digest(file: Path) -> str:
    digest = hashlib.blake2b(digest_size=16)
    with file.open("rb") as raw:
        while block := raw.read(2**20):
            digest.update(block)
    return digest.hexdigest()
