"""A run's folder."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import filelock

from longctx import atomic
from longctx.config import Recipe, UserError
from longctx.recipe_files import save_recipe

METRICS = "metrics.jsonl"
UNFINISHED = "UNFINISHED"


class RunFolder(contextlib.ExitStack):
    """Checked at once, but not changed until a step has succeeded."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe, self.path = recipe, writable_output_dir(recipe)
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)
        self._held_at_first = held = self._held()
        only_final_is_missing = recipe.save_final and "final" not in held and self.checkpoints() and METRICS in held
        if held and not (self.is_unfinished or only_final_is_missing or recipe.overwrite_output_dir):
            raise UserError(
                f"output_dir {self.path} already holds a finished run ({held[0]}); "
                "choose another, or replace it with --overwrite_output_dir"
            )
        if held and os.environ.get("RANK", "0") == "0":
            self.claim()

    @property
    def is_unfinished(self) -> bool:
        return (self.path / UNFINISHED).exists()

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(self._lock)
        except filelock.Timeout:
            raise UserError(f"another process is training in output_dir {self.path}") from None
        if self._held() != self._held_at_first:
            raise UserError(f"another process has trained in output_dir {self.path} since this one started")

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        return _numbered(self.path, "checkpoint")

    def begin(self, done: int, metrics: bytes) -> None:
        note = "This run has not reached its last step. Run the same command again to go on.\n"
        atomic.write(self.path / UNFINISHED, note.encode())
        for leftover in self.path.glob(atomic.LEFTOVERS):
            shutil.rmtree(leftover, ignore_errors=True)
        for step, folder in _numbered(self.path / "eval", "step").items():
            if step > done:
                atomic.remove(folder)
        save_recipe(self._recipe, self.path / "resolved_recipe.yaml")
        atomic.write(self.path / METRICS, metrics)

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(metrics) + "\n")

    def finish(self) -> None:
        final = self.path / "final"
        if not self._recipe.save_final and final.resolve() != Path(self._recipe.model_name_or_path).resolve():
            for stale in (final, self.path / "adapter"):  # of the run that this one has overwritten
                atomic.remove(stale)
        atomic.remove(self.path / "eval" / "final")
        (self.path / UNFINISHED).unlink()

    def _held(self) -> list[str]:
        names = [name for name in ("final", "adapter", METRICS) if (self.path / name).exists()]
        return names + [folder.name for folder in self.checkpoints().values()]


def writable_output_dir(recipe: Recipe) -> Path:
    folder = Path(recipe.output_dir).expanduser()
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"output_dir {folder}: {nearest} is not a folder that we can write to")
    return folder


def _numbered(parent: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{prefix}-(\d+)", path.name), path) for path in parent.glob(f"{prefix}-*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match and path.is_dir()), reverse=True))
