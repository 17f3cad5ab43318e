"""Telling the files that longctx wrote from everybody else's. A name proves nothing, so the contents decide.

A folder that longctx writes holds a record of its files' sizes and checksums. A checkpoint's manifest is such a record.
The folders of longctx 0.1, which wrote no records, are recognised by what their files say.
"""

import functools
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

PREFIX = ".longctx."  # of the record, and of everything temporary
RECORD = f"{PREFIX}json"
MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
MODEL_FILES = "model_files.zip"
RECIPE = "resolved_recipe.yaml"
REFERENCE = "dpo_reference.bin"  # in the safetensors format, but not one of a checkpoint's shards

_RECORD_VERSION = 1
_CHECKPOINT_SHARD = r"rank\d{5}-\d{5}\.safetensors"
_METRIC_NAMES = {"step", "loss", "target_tokens", "tflops_per_device"}
_UNRECORDED_MODEL_FILE = (
    r"(generation_|tokenizer_)?config\.json|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|tokenizer\.(json|model)|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt|(spiece|sentencepiece\.bpe)\.model"
)


def written_files(folder: Path) -> set[str]:
    """Return the relative paths of the files in `folder` that longctx wrote.

    Once somebody has changed one file of a recorded folder, all of it is theirs: they need the rest to use it.
    """
    if folder.is_symlink() or not folder.is_dir():
        return set()
    present = {name for name in _entries(folder) if is_plain_file(folder / name)}
    if RECORD in present:
        record = _read_json(folder / RECORD)
        if record.get("format_version") != _RECORD_VERSION or not isinstance(files := record.get("files"), dict):
            return set()
        kept = present & files.keys()
        return kept | {RECORD} if all(_matches(folder / name, files[name]) for name in kept) else set()
    return _checkpoint_files(folder, present) or _unrecorded_files(folder, present)


def foreign_paths(path: Path) -> list[Path]:
    """Return what replacing the folder at `path` would destroy, and longctx did not write."""
    if not os.path.lexists(path):
        return []
    if not (ours := written_files(path)):
        return [path]
    parents = {parent.as_posix() for name in ours for parent in Path(name).parents}
    return [path / name for name in sorted(set(_entries(path)) - ours - parents) if not name.startswith(PREFIX)]


def record_of(folder: Path, names: Iterable[str] | None = None) -> bytes:
    """Return the record of these files in `folder`, or of all. It depends on nothing but their names and contents."""
    files = [name for name in sorted(_entries(folder) if names is None else names) if is_plain_file(folder / name)]
    entries = {
        name: {"bytes": (folder / name).stat().st_size, "crc32": crc32(folder / name)}
        for name in files
        if name != RECORD
    }
    return json.dumps({"format_version": _RECORD_VERSION, "files": entries}, indent=1).encode()


def is_metrics_log(path: Path) -> bool:
    """Return whether every line is a step that longctx logged. A crash may have cut the last one short."""
    if not is_plain_file(path):
        return False
    steps = 0
    with path.open("rb") as lines:
        for line in lines:
            if _parse(line).keys() >= _METRIC_NAMES:
                steps += 1
            elif line.endswith(b"\n") or _parse(line) or not b'{"step": '.startswith(line.rstrip(b"\0")[:9]):
                return False
    return steps > 0 or bool(read_resolved_recipe(path.with_name(RECIPE)))


def read_resolved_recipe(path: Path) -> dict[str, Any]:
    """Return the keys of a resolved recipe, or none if the file holds anything else, such as a user's comments."""
    if not is_plain_file(path):
        return {}
    try:
        keys = yaml.safe_load(text := path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, ValueError):
        return {}
    if not isinstance(keys, dict) or not keys.keys() >= {"format_version", "needle_depths", "offload_parameters"}:
        return {}
    return keys if yaml.safe_dump(keys, sort_keys=False, allow_unicode=True).split() == text.split() else {}


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _matches(path: Path, entry: object) -> bool:
    status = path.stat()
    if not isinstance(entry, dict) or entry.get("bytes") != status.st_size:
        return False
    return entry.get("crc32") == _cached_crc32(path.absolute(), status.st_ino, status.st_ctime_ns, status.st_mtime_ns)


@functools.lru_cache(maxsize=4096)
def _cached_crc32(path: Path, *_version: int) -> int:
    """A model is checked before a run and again before it is replaced, but read only once."""
    return crc32(path)


def _checkpoint_files(folder: Path, present: set[str]) -> set[str]:
    """Return a checkpoint's files, also when it is damaged."""
    shards = {name for name in present if re.fullmatch(_CHECKPOINT_SHARD, name)}
    has_manifest = _read_json(folder / MANIFEST).keys() >= {"format_version", "run_id", "files"}
    return present & {*shards, MANIFEST, METRICS, MODEL_FILES, REFERENCE} if shards or has_manifest else set()


def _unrecorded_files(folder: Path, present: set[str]) -> set[str]:
    """Return the files of an evaluation, a model or an adapter that was written without a record."""
    results = _read_json(folder / "results.json")
    if list(results)[:2] in (["format_version", "step"], ["format_version", "model"]):
        plots = {f"{name}.png" for name in ("loss_by_position", "needles") if name in results}
        return present & {"results.json", *plots}
    recipe = read_resolved_recipe(folder.parent / RECIPE)
    # Only the recipes of longctx 0.1 lack ddp_timeout.
    if "ddp_timeout" in recipe or not recipe.get("save_final"):
        return set()
    if folder.name == "final" and "generation_config.json" in present:
        config = json.dumps(_read_json(folder / "config.json"))
        # transformers saves one of these two keys, and longctx adds the other.
        if '"model_type"' in config and ('"rope_parameters"' in config) == ('"rope_scaling"' in config):
            return {name for name in present if re.fullmatch(_UNRECORDED_MODEL_FILE, name)}
    if folder.name == "adapter" and _read_json(folder / "adapter_config.json").get("r", 0) == recipe.get("lora_r"):
        card = (folder / "README.md").read_bytes() if "README.md" in present else b""
        is_blank_card = b"# Model Card for Model ID" in card and re.search(rb"- PEFT \S+\s*\Z", card)
        return present & {"adapter_config.json", "adapter_model.safetensors", *["README.md"] * bool(is_blank_card)}
    return set()


def _entries(folder: Path) -> list[str]:
    """Return the relative path of everything under `folder`. Links are listed, and not followed."""
    return [
        Path(parent, name).relative_to(folder).as_posix()
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
    ]


def _read_json(path: Path) -> dict[str, Any]:
    return _parse(path.read_bytes()) if is_plain_file(path) else {}


def _parse(content: bytes) -> dict[str, Any]:
    """Return a JSON object, or an empty one for anything else."""
    try:
        parsed = json.loads(content)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
