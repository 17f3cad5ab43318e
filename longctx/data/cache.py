"""Documents on disk: flat files of tokens that are memory-mapped, and a manifest with each one's checksum."""

import contextlib
import json
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from longctx import atomic
from longctx.data.documents import Document
from longctx.data.documents.document import Fitted

# One for each document. Its labels are stored only if `labelled`.
INDEX = np.dtype(
    [
        ("length", "<i8"),
        ("targets", "<i8"),
        ("dropped", "<i8"),
        ("checksum", "<u4"),
        ("branches", "<u4"),
        ("status", "u1"),
        ("labelled", "?"),
        ("starts_row", "?"),
    ]
)
_ENTRY = struct.Struct("<qqqIIB??")
_TOKEN = np.dtype("<i4")
_ARRAYS = {"index": INDEX} | dict.fromkeys(("input_ids", "labels", "branches", "token_ids", "target_ids"), _TOKEN)
_MANIFEST = "manifest.json"


class Cached(NamedTuple):
    arrays: dict[str, np.ndarray]  # by the names in _ARRAYS
    about: dict[str, Any]


def root() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "longctx")


def checksum(document: Document) -> int:
    """Return a document's checksum. Checkpoints hold a digest of these, so it must never change."""
    total = 0
    for array in document:
        total = total if array is None else zlib.crc32(array.astype(_TOKEN, copy=False).tobytes(), total)
    return total


def read(folder: Path) -> Cached | None:
    """Return what the folder holds, or None if it is missing or any byte of it is damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest.pop("crc32") != _crc32_of(manifest):
            return None
        arrays = {}
        for name, dtype in _ARRAYS.items():
            with (folder / name).open("rb") as file:
                found = 0
                while block := file.read(2**22):
                    found = zlib.crc32(block, found)
                if [file.tell(), found] != manifest["files"][name]:
                    return None
                arrays[name] = np.asarray(np.memmap(file, dtype, "r")) if file.tell() else np.zeros(0, dtype)
        return Cached(arrays, manifest["about"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


class Writer:
    def __init__(self, folder: Path, vocab_size: int, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._checksums = dict.fromkeys(_ARRAYS, 0)
        self._is_input, self._is_target = np.zeros((2, vocab_size), bool)
        self.about: dict[str, Any] = {}  # goes into the manifest

    def add(self, fitted: Fitted, starts_row: bool) -> None:
        document, status, dropped = fitted
        input_ids, labels, branches = document
        counts = len(input_ids), document.targets, dropped, checksum(document), len(branches)
        self._append("index", _ENTRY.pack(*counts, status, labels is not None, starts_row))
        self._append("branches", branches.astype(_TOKEN).tobytes())
        self._append("input_ids", input_ids.astype(_TOKEN).tobytes())
        if labels is not None:
            self._append("labels", labels.astype(_TOKEN).tobytes())
        self._is_input[input_ids] = True
        self._is_target[input_ids[1:] if labels is None else labels[1:][labels[1:] >= 0]] = True

    def finish(self) -> None:
        for name, seen in (("token_ids", self._is_input), ("target_ids", self._is_target)):
            self._append(name, np.flatnonzero(seen).astype(_TOKEN).tobytes())
        files = {name: [file.tell(), self._checksums[name]] for name, file in self._files.items()}
        manifest = {"files": files, "about": self.about}
        (self._folder / _MANIFEST).write_text(json.dumps(manifest | {"crc32": _crc32_of(manifest)}), encoding="utf-8")

    def _append(self, name: str, content: bytes) -> None:
        self._checksums[name] = zlib.crc32(content, self._checksums[name])
        self._files[name].write(content)


@contextlib.contextmanager
def writing(folder: Path, vocab_size: int) -> Iterator[Writer]:
    """Yield a writer whose files replace the folder once they are whole. The caller must hold the folder's lock."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with atomic.naming(folder):
            partial.mkdir()
            with contextlib.ExitStack() as stack:
                yield (writer := Writer(partial, vocab_size, stack))
                writer.finish()
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _crc32_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
