"""Sending metrics to any of accelerate's trackers."""

import contextlib
import os
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from accelerate.utils import LoggerType

from longctx.config import Recipe
from longctx.errors import UserError, as_user_error
from longctx.recipe_files import recipe_settings
from longctx.training.reporting.metrics import Metrics


class Trackers(contextlib.ExitStack):
    """The trackers that `report_to` names. Only the main rank starts them."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.names = _tracker_names(recipe.report_to or [])
        self._trackers: list[GeneralTracker] = []

    def start(self, recipe: Recipe, folder: Path, run_id: str, resumed_step: int) -> None:
        """Start reporting. Where a tracker can, a resumed run continues its curves after `resumed_step`."""
        run_name = recipe.run_name or folder.resolve().name
        for name in self.names:
            first, options = _arguments(name, recipe, folder, run_id, resumed_step)
            with as_user_error(f"cannot report to {name}"):
                tracker = LOGGER_TYPE_TO_CLASS[name](first, **options)
                tracker.start()
                self.callback(tracker.finish)
                if name == "comet_ml":
                    tracker.tracker.set_name(run_name)
                if name != "tensorboard" and "config" not in options:  # resolved_recipe.yaml lies beside TensorBoard's
                    tracker.store_init_configuration(recipe_settings(recipe))
            self._trackers.append(tracker)

    def log(self, metrics: Metrics) -> None:
        values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
        for tracker in self._trackers:
            tracker.log(values, step=metrics["step"])


def _tracker_names(asked: list[str]) -> list[str]:
    """Return the trackers to use, and refuse one that accelerate does not know or whose package is missing."""
    installed = [str(name) for name in get_available_trackers()]
    names = list(dict.fromkeys(each for name in asked for each in {"all": installed, "none": []}.get(name, [name])))
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"report_to takes {', '.join(LOGGER_TYPE_TO_CLASS)}, all or none, not {name!r}")
        if name in LoggerType.list() and name not in installed:
            raise UserError(f"report_to {name} needs a package: pip install {name}")
    return names


def _arguments(name: str, recipe: Recipe, folder: Path, run_id: str, resumed_step: int) -> tuple[str, dict[str, Any]]:
    """Return a tracker's first argument and its keywords. Most take the project first, though they call it a run."""
    project, run_name = recipe.project or "longctx", recipe.run_name or folder.resolve().name
    own_folder, config = str(folder / name), recipe_settings(recipe)
    wandb = {"name": recipe.run_name or os.environ.get("WANDB_NAME", run_name), "id": run_id, "resume": "allow"}
    known: dict[str, tuple[str, dict[str, Any]]] = {
        "tensorboard": (name, {"logging_dir": folder, "purge_step": resumed_step + 1}),
        "wandb": (os.environ.get("WANDB_PROJECT", project), wandb | {"dir": folder, "config": config}),
        "trackio": (project, {"name": run_name, "resume": "allow" if resumed_step else "never", "config": config}),
        "mlflow": (project, {"run_name": run_name}),
        "comet_ml": (os.environ.get("COMET_PROJECT_NAME", project), {}),
        "clearml": (project, {"task_name": os.environ.get("CLEARML_TASK", run_name)}),
        "swanlab": (project, {"experiment_name": run_name}),
        "dvclive": (run_name, {"dir": own_folder, "resume": bool(resumed_step)}),
    }
    needs_folder = LOGGER_TYPE_TO_CLASS[name].requires_logging_directory
    return known.get(name, (run_name, {"logging_dir": own_folder} if needs_folder else {}))
