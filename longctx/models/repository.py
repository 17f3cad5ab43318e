"""The files of a model or an adapter, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import EntryNotFoundError

from longctx.errors import UserError, as_user_error

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
_DOWNLOADS_AT_ONCE = 8


def is_checkpoint(path: str) -> bool:
    return any(Path(path).expanduser().glob("rank00000-*.safetensors"))


@dataclass(frozen=True)
class Repository:
    """A folder, or one commit on the Hub, so that every file of a run comes from the same version of its model."""

    name: str  # an absolute path, or a name on the Hub
    revision: str | None = None  # None for a folder

    @staticmethod
    def find(name: str, label: str = "model_name_or_path", revision: str | None = None) -> Repository:
        """Return the model or adapter of that name. `label` says in an error where the name came from."""
        path = Path(name).expanduser()
        if path.suffix == ".gguf":
            raise UserError(f"{label} {name} is quantized as GGUF, which longctx cannot train; use the original model")
        if is_checkpoint(name):
            raise UserError(
                f"{label} {name} is a checkpoint; resume it with --resume_from_checkpoint, or make a model of it "
                "with `longctx export`"
            )
        if path.exists():
            if not any((path / file).is_file() for file in (CONFIG, ADAPTER_CONFIG)):
                raise UserError(f"{label} {name} must be a folder that holds a {CONFIG} or an {ADAPTER_CONFIG}")
            return Repository(str(path.absolute()))
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise UserError(f"{label} {name} does not exist")
        with as_user_error(f"{label} {name} is neither a model's folder nor a model that the Hub gives us"):
            try:
                file = hf_hub_download(name, CONFIG, revision=revision)
            except EntryNotFoundError:
                file = hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
        return Repository(name, Path(file).parent.name)  # the cache names each snapshot by its commit

    @property
    def on_hub(self) -> bool:
        return self.revision is not None

    def file(self, name: str) -> Path | None:
        """Return the path of one file, downloaded if need be, or None if there is no such file."""
        if not self.on_hub:
            return path if (path := Path(self.name, name)).is_file() else None
        with as_user_error(f"cannot download {name} of {self.name}"), contextlib.suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        return None

    def files(self, patterns: list[str]) -> dict[str, Path]:
        """Return the paths of the files that match, by name, downloaded side by side if need be."""
        wanted = [name for name in self._names if any(_matches(name, pattern) for pattern in patterns)]
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
            return {name: path for name, path in zip(wanted, downloads.map(self.file, wanted), strict=True) if path}

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        with as_user_error(f"cannot read {path}"):
            contents = json.loads(path.read_bytes())
        if not isinstance(contents, dict):
            raise UserError(f"{path} must hold a JSON object")
        return contents

    @cached_property
    def _names(self) -> list[str]:
        """The names of the files at the top and one folder down. Offline, those are the ones in the Hub's cache."""
        folder = Path(self.name)
        if self.on_hub:
            try:
                return list_repo_files(self.name, revision=self.revision)
            except Exception:  # offline, for which each version of huggingface_hub has its own exceptions
                folder = next(filter(None, map(self.file, (CONFIG, ADAPTER_CONFIG)))).parent
        return sorted(path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*")))


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and not name.startswith(".") and fnmatchcase(name, pattern)
