"""Where a recipe asks its run to start."""

from pathlib import Path
from typing import NamedTuple

from longctx.config import Recipe
from longctx.training.checkpoint.compatibility import has_same_keys
from longctx.training.checkpoint.format import Manifest, looks_whole, read_manifest
from longctx.training.run_folder import RunFolder


class StartRequest(NamedTuple):
    """The recipe's keys of these names. A manifest records them as its `start`."""

    resume_from_checkpoint: bool | str | None
    overwrite_output_dir: bool

    @staticmethod
    def of(recipe: Recipe) -> "StartRequest":
        return StartRequest(recipe.resume_from_checkpoint, recipe.overwrite_output_dir)

    @property
    def named_checkpoint(self) -> Path | None:
        choice = self.resume_from_checkpoint
        return Path(choice).expanduser() if isinstance(choice, str) else None

    @property
    def replaces_run(self) -> bool:
        """Whether the run in `output_dir` is given up. With `resume_from_checkpoint` true, it is extended instead."""
        return self.overwrite_output_dir and self.resume_from_checkpoint is not True

    @property
    def is_explicit(self) -> bool:
        """Whether it says where to start. Repeated, such a command resumes only from checkpoints that it wrote."""
        return self.named_checkpoint is not None or self.replaces_run

    def wrote(self, manifest: Manifest) -> bool:
        """Return whether a checkpoint is of a run that was asked to start in this way."""
        return manifest["start"] == self._asdict()

    def candidates(self, run: RunFolder) -> list[Path]:
        """Return the checkpoints in the run's folder that this request does not give up outright, the newest first."""
        if self.replaces_run and (self.resume_from_checkpoint is False or not run.is_unfinished):
            return []
        return list(run.checkpoints().values())


class ResumePoint(NamedTuple):
    folder: Path
    manifest: Manifest


def checkpoint_to_resume(recipe: Recipe, run: RunFolder) -> ResumePoint | None:
    """Return the checkpoint that this recipe will resume from, as far as can be told before the data is read.

    It says how to read that data, and how the model was set up. `CheckpointManager` makes the final choice.
    """
    request = StartRequest.of(recipe)
    if request.resume_from_checkpoint is False:
        return None
    for folder in filter(None, (*request.candidates(run), request.named_checkpoint)):
        if (manifest := read_manifest(folder)) is None or not looks_whole(folder):
            continue
        is_repeated = request.wrote(manifest) and has_same_keys(manifest["identity"], recipe)
        if folder == request.named_checkpoint or not request.is_explicit or is_repeated:
            return ResumePoint(folder, manifest)
    return None
