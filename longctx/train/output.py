"""A run's folder."""

import json
import os
from pathlib import Path
from typing import Any

from longctx.config import Recipe, UserError
from longctx.recipe_files import save_recipe


class RunFolder:
    """Checked at once, but not touched until the first step has succeeded."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = Path(recipe.output_dir).expanduser()
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"output_dir {self.path}: {nearest} is not a folder that we can write to")
        earlier = [name for name in ("final", "adapter", "metrics.jsonl") if (self.path / name).exists()]
        if earlier and not recipe.overwrite_output_dir:
            raise UserError(
                f"output_dir {self.path} already holds a run ({earlier[0]}); "
                "choose another, or replace it with --overwrite_output_dir"
            )

    def log(self, recipe: Recipe, metrics: dict[str, Any]) -> None:
        first = metrics["step"] == 1
        if first:
            self.path.mkdir(parents=True, exist_ok=True)
            save_recipe(recipe, self.path / "resolved_recipe.yaml")
        with (self.path / "metrics.jsonl").open("w" if first else "a", encoding="utf-8") as lines:
            lines.write(json.dumps(metrics) + "\n")
