"""Finding a missing file before the libraries that would read it have spent seconds on their imports.

Only what is certainly missing is reported. A name that may be on the Hub is left to the code that reads it.
"""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longctx.config import LoadedSource, as_list
from longctx.errors import UserError
from longctx.ownership import PREFIX
from longctx.recipe_files.values import KEYS, LOADED_LABEL

PATH_KEYS = ("model_name_or_path", "dataset", "eval_dataset", "chat_template", "deepspeed", "resume_from_checkpoint")

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt)(\.(gz|zst|bz2))?", re.IGNORECASE)


def check_exists(name: str, settings: Mapping[str, Any]) -> None:
    """Raise a `UserError` if a key of `PATH_KEYS` names a file or a folder that is not there."""
    value = settings[name]
    if name in ("dataset", "eval_dataset"):
        paths = [getattr(entry, "path", entry) for entry in as_list(value) if not isinstance(entry, LoadedSource)]
        if loaded := [path for path in paths if path.startswith(LOADED_LABEL)]:
            raise UserError(f"{name} {loaded[0]} was passed to longctx.train from Python; give {name} again")
        if missing := [f"{name} {path!r} does not exist" for path in paths if path and _is_missing_data(path)]:
            raise UserError("; ".join(missing))
    elif isinstance(value, str) and value and _must_be_a_path(name, value, settings) and not _exists(value):
        raise UserError(f"{name} {value} does not exist")


def may_be_on_hub(dataset: str) -> bool:
    """Return whether a dataset's name can be one on the Hub, rather than a path."""
    if not _HUB_NAME.fullmatch(dataset) or _DATA_FILE.fullmatch(dataset):
        return False
    return not Path(Path(dataset).parts[0]).exists()


def _must_be_a_path(name: str, value: str, settings: Mapping[str, Any]) -> bool:
    if name == "model_name_or_path":
        return not _HUB_NAME.fullmatch(value)
    if name == "chat_template":
        return value.lower().endswith((".jinja", ".j2")) and "{" not in value
    if name == "resume_from_checkpoint":  # a repeated command resumes from its own, once the named one is deleted
        return not any(Path(settings.get("output_dir", KEYS["output_dir"].default)).expanduser().glob("checkpoint-*"))
    return True


def _is_missing_data(path: str) -> bool:
    if path.startswith("stdlib:") or _exists(path) or may_be_on_hub(path):
        return False
    return next(glob.iglob(str(Path(path).expanduser()), recursive=True), None) is None


def _exists(name: str) -> bool:
    path = Path(name).expanduser()
    return path.exists() or (path.parent / f"{PREFIX}{path.name}.old").exists()  # which `atomic.recover` puts back
