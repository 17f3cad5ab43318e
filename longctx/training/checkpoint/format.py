"""A checkpoint on disk. It belongs to no engine and no number of ranks, and holds no pickle.

Each rank writes its `local_rows` of every tensor. A tensor is its pieces end to end, in the order of the files' names.
"""

import contextlib
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from longctx import atomic
from longctx.errors import UserError
from longctx.ownership import MANIFEST, crc32

FORMAT_VERSION = 1
_FILE_BYTES = 2**29  # a rank holds one file in host memory, twice over

Manifest = dict[str, Any]  # the JSON object in manifest.json
FileEntries = dict[str, dict[str, int]]  # each file's `bytes` and `crc32`, by its name


def write_tensors(folder: Path, rank: int, tensors: Iterable[tuple[str, Tensor]]) -> FileEntries:
    """Write a rank's rows of the tensors, and return the files' entries for the manifest."""
    entries: FileEntries = {}
    for number, group in enumerate(_group_into_files(tensors)):
        entries |= write_file(folder / f"rank{rank:05}-{number:05}.safetensors", safetensors.torch.save(group))
    return entries


def write_file(path: Path, content: bytes) -> FileEntries:
    """Write a file, and return its entry for the manifest."""
    atomic.write(path, content)
    return {path.name: {"bytes": len(content), "crc32": zlib.crc32(content)}}


def write_manifest(folder: Path, contents: Manifest) -> None:
    """Write the manifest, which makes the checkpoint whole, so it must be written last."""
    if missing := [name for name in contents["files"] if not (folder / name).exists()]:
        raise UserError(f"the first rank cannot see {missing[0]}; output_dir must be on a disk that all machines share")
    contents = {"format_version": FORMAT_VERSION, **contents, "crc32": _checksum(contents)}
    atomic.write(folder / MANIFEST, json.dumps(contents, indent=1).encode())


def read_manifest(folder: Path) -> Manifest | None:
    """Return a checkpoint's manifest, or None if it is missing or damaged."""
    try:
        contents = json.loads((folder / MANIFEST).read_bytes())
        version, checksum = int(contents.pop("format_version")), contents.pop("crc32", None)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, AttributeError):
        return None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format_version {version}; upgrade longctx, which reads up to {FORMAT_VERSION}")
    return contents if checksum == _checksum(contents) else None


def damaged_file(folder: Path, manifest: Manifest, rank: int, ranks: int) -> str | None:
    """Return the name of a file, in this rank's share of them, that is missing or fails its checksum."""
    for name, entry in sorted(manifest["files"].items())[rank::ranks]:
        if not _has_size(folder / name, entry) or crc32(folder / name) != entry["crc32"]:
            return name
    return None


def looks_whole(folder: Path) -> bool:
    """Return whether a checkpoint's files have their sizes, without the cost of reading them."""
    manifest = read_manifest(folder)
    return manifest is not None and all(_has_size(folder / name, entry) for name, entry in manifest["files"].items())


class SavedTensors(contextlib.ExitStack):
    """A checkpoint's tensors, open for reading any of their rows."""

    def __init__(self, folder: Path, manifest: Manifest, rename: Callable[[str], str] = str) -> None:
        """`rename` gives the name that a weight of the checkpoint has now."""
        super().__init__()
        self._folder = folder
        self._pieces: defaultdict[str, list[Any]] = defaultdict(list)
        for name in sorted(name for name in manifest["files"] if name.endswith(".safetensors")):
            file = self.enter_context(safe_open(folder / name, "pt"))
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                part, _, weight = key.partition("/")
                self._pieces[f"{part}/{rename(weight)}"].append(file.get_slice(key))

    def shapes(self) -> dict[str, list[int]]:
        return {
            key: [sum(piece.get_shape()[0] for piece in pieces), *pieces[0].get_shape()[1:]]
            for key, pieces in self._pieces.items()
        }

    def require(self, shapes: dict[str, list[int]], prefix: str = "") -> None:
        """Raise unless the tensors whose keys start with `prefix` are exactly these."""
        saved = {key: shape for key, shape in self.shapes().items() if key.startswith(prefix)}
        for key in sorted(saved.keys() | shapes.keys(), reverse=True):
            if saved.get(key) != shapes.get(key):
                raise UserError(
                    f"{self._folder} is of another model: {key} is {saved.get(key, 'missing')} there, "
                    f"and {shapes.get(key, 'missing')} here"
                )

    def read(self, key: str) -> Tensor:
        return torch.cat([piece[:] for piece in self._pieces[key]])

    def read_into(self, key: str, first: int, rows: Tensor) -> None:
        """Fill `rows` with a tensor's rows from `first` on, reading only the pieces that hold them."""
        for piece in self._pieces[key]:
            count = piece.get_shape()[0]
            start, end = max(first, 0), min(first + len(rows), count)
            if start < end:
                rows[start - first : end - first].copy_(piece[start:end])
            first -= count


def _group_into_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield host copies of the tensors, a file's worth at a time. Refuse any that is not finite."""
    group, size = {}, 0
    for key, rows in tensors:
        if not rows.isfinite().all():
            raise UserError(f"{key} is no longer finite, so nothing is saved; lower learning_rate")
        if len(rows):
            group[key] = rows.to("cpu", copy=True).contiguous()
            size += rows.nbytes
        if size >= _FILE_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _has_size(path: Path, entry: dict[str, int]) -> bool:
    return path.is_file() and path.stat().st_size == entry["bytes"]


def _checksum(contents: Manifest) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
