"""Writing the trained model: from the engine at the end of a run, or later from a checkpoint."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from longctx import atomic, ownership
from longctx.errors import UserError
from longctx.models.export.exporter import ADAPTER, FINAL, Exporter
from longctx.training.checkpoint.manager import CheckpointManager
from longctx.training.checkpoint.saved_model import open_checkpoint
from longctx.training.engines import Engine
from longctx.training.reporting.progress import say
from longctx.training.run_folder import RunFolder


def export_checkpoint(
    checkpoint: Path, output_dir: Path, base: str | None, *, overwrite: bool, trust_remote_code: bool
) -> list[str]:
    """Write `output_dir/final` and, after LoRA, `output_dir/adapter`, and return what to tell the user about them.

    `base` is where the model that the run started from is now, if it has moved.
    """
    atomic.check_writable(output_dir)
    atomic.recover(output_dir)
    with open_checkpoint(checkpoint, base, trust_remote_code) as (exporter, trained):
        for name in (FINAL, ADAPTER):
            if name == FINAL or exporter.recipe.lora_r:
                atomic.check_replaceable(output_dir / name)
            if ownership.written_files(output_dir / name) and not overwrite:
                raise UserError(
                    f"{output_dir / name} exists; choose another --output_dir, or add --overwrite_output_dir"
                )
        return exporter.write(output_dir, dict(trained) if exporter.recipe.lora_r else trained)


def export_from_engine(
    exporter: Exporter, engine: Engine, run: RunFolder, checkpoints: CheckpointManager, step: int
) -> None:
    """Write the trained model. If that fails, save a checkpoint from which it can be written. All ranks call it."""
    recipe, distributed, failure = exporter.recipe, engine.distributed, None
    engine.check_finite()
    frozen = list(engine.frozen_weights()) if recipe.random_init else []
    stream = engine.trained_weights()
    trained = dict(stream) if recipe.lora_r else _StreamedWeights(engine.trained_names, stream)
    try:
        for line in exporter.write(run.path, trained, frozen) if distributed.is_main else ():
            say(line)
    except Exception as error:
        failure = error
    for _ in stream:  # the other ranks take part in gathering every weight
        pass
    if not distributed.on_any_rank([failure is not None])[0]:
        return
    if not distributed.on_any_rank([distributed.is_main and step in run.checkpoints()])[0]:
        try:
            checkpoints.save(step, engine, exporter)
        except UserError as error:
            raise UserError(f"{failure}; and {error}" if failure else str(error)) from failure
    advice = f"Nothing is lost: `longctx export {run.checkpoint(step)} --output_dir DIR` writes the model"
    if isinstance(failure, UserError):
        raise UserError(f"{failure}. {advice}") from failure
    if failure:
        print(advice, file=sys.stderr)
        raise failure


class _StreamedWeights(Mapping[str, Tensor]):
    """Weights that arrive one after another, so that the whole model is never on the host. Each can be read once."""

    def __init__(self, names: list[str], stream: Iterator[tuple[str, Tensor]]) -> None:
        self._names, self._stream = dict.fromkeys(names), stream
        self._arrived: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        while name not in self._arrived:
            self._arrived.update([next(self._stream)])
        return self._arrived.pop(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
