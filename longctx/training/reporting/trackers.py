"""Sending metrics to TensorBoard and Weights & Biases, through accelerate."""

import contextlib
import dataclasses
import importlib.util
import os
from pathlib import Path

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from longctx.config import Recipe
from longctx.errors import UserError, as_user_error
from longctx.training.reporting.metrics import Metrics


class Trackers(contextlib.ExitStack):
    """The trackers that `report_to` names. Only the main rank starts them."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self._names = [name for name in recipe.report_to or () if name != "none"]
        self._trackers: list[GeneralTracker] = []
        for name in self._names:
            if importlib.util.find_spec(name) is None:
                raise UserError(f"report_to {name} needs a package: pip install {name}")

    def start(self, folder: Path, run_id: str, resumed_step: int) -> None:
        """Start reporting. A resumed run continues its curves after `resumed_step`."""
        if "tensorboard" in self._names:
            self._trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=resumed_step + 1))
        if "wandb" in self._names:
            options = {"id": run_id, "resume": "allow", "dir": folder, "config": dataclasses.asdict(self._recipe)}
            name = os.environ.get("WANDB_NAME", folder.resolve().name)
            self._trackers.append(WandBTracker(os.environ.get("WANDB_PROJECT", "longctx"), name=name, **options))
        for tracker in self._trackers:
            with as_user_error(f"cannot report to {tracker.name}"):
                tracker.start()
            self.callback(tracker.finish)

    def log(self, metrics: Metrics) -> None:
        values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
        for tracker in self._trackers:
            tracker.log(values, step=metrics["step"])
