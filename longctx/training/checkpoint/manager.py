"""Choosing the checkpoint to resume from, and saving new ones. All ranks call a method unless it says otherwise."""

import sys
import uuid
from pathlib import Path
from typing import Any

from longctx import atomic
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.export.exporter import Exporter
from longctx.models.spec import ModelSpec
from longctx.models.vocabulary import Vocabulary
from longctx.ownership import MANIFEST, METRICS, MODEL_FILES
from longctx.training.checkpoint import format as files
from longctx.training.checkpoint.compatibility import Identity, is_same_run, refuse_changes
from longctx.training.checkpoint.request import ResumePoint, StartRequest
from longctx.training.checkpoint.saved_model import has_same_base, model_record, recorded_vocabulary, weight_renamer
from longctx.training.engines import Engine
from longctx.training.reporting.progress import say
from longctx.training.run_folder import RunFolder
from longctx.training.runtime.distributed import DistributedContext


class CheckpointManager:
    """A run's checkpoints. Making it chooses the one to resume from, and refuses a recipe that no longer fits it."""

    def __init__(self, recipe: Recipe, run: RunFolder, distributed: DistributedContext, identity: Identity) -> None:
        self._recipe, self._run, self._distributed, self._identity = recipe, run, distributed, identity
        self._request = StartRequest.of(recipe)
        self._damaged: list[Path] = []
        self._kept: dict[str, bytes] = {}
        self._model: dict[str, Any] | None = None  # made when it is first needed, as it may read the whole base
        self._resume = self._choose()
        self.resumed_step: int = self._resume.manifest["step"] if self._resume else 0  # 0 for a new run
        self._in_place = self._resume is not None and self._resume.folder.resolve().parent == run.path.resolve()
        self.run_id: str = self._resume.manifest["run_id"] if self._resume and self._in_place else uuid.uuid4().hex
        if self._resume:
            refuse_changes(self._resume.folder, self.resumed_step, self._resume.manifest["identity"], identity, recipe)

    def vocabulary(self, spec: ModelSpec) -> Vocabulary | None:
        """Return the vocabulary of the run that is resumed, or None for a new run."""
        return self._resume and recorded_vocabulary(self._resume.manifest, spec)

    def read(self, name: str) -> bytes | None:
        """Return a file of the checkpoint that the run resumes from, or None if there is no such file."""
        if self._resume is None or name not in self._resume.manifest["files"]:
            return None
        return (self._resume.folder / name).read_bytes()

    def keep(self, name: str, content: bytes) -> None:
        """Have every later checkpoint hold this file."""
        self._kept[name] = content

    def restore(self, engine: Engine) -> None:
        """Load the checkpoint that the run resumes from, if there is one, into the engine."""
        if self._resume is None:
            return
        (folder, manifest), rename = self._resume, weight_renamer(engine.model)
        with files.SavedTensors(folder, manifest, rename) as saved:
            saved.require(engine.state_shapes())
            if not has_same_base(manifest, engine.spec, lambda: iter(engine.frozen_checksums)):
                raise UserError(
                    f"cannot resume from {folder}: the model's frozen weights are not those that it was trained on"
                    + (", as random_init draws others on another set-up" if self._recipe.random_init else "")
                )
            engine.restore(saved.read_into, {rename(name): count for name, count in manifest["updates"].items()})
        self._distributed.print(f"Resuming from {folder}")

    def rewind_folder(self) -> None:
        """Take the run's folder back to the resumed step, setting aside or deleting checkpoints that do not lead to it.

        Only the main rank calls it.
        """
        self._run.lock()
        metrics = (self._resume.folder / METRICS).read_bytes() if self._resume else b""
        # A checkpoint that was set aside is of another branch than those that now have the plain names.
        plain_name = self._run.checkpoint(self.resumed_step)
        same_branch = self._resume and self._resume.folder.resolve() == plain_name.resolve()
        for step, folder in self._run.checkpoints().items():
            if folder in self._damaged or not (folder / MANIFEST).exists():
                _set_aside(folder, "damaged")
            elif not self._in_place:  # of the run that overwrite_output_dir gives up
                _discard(folder)
            elif step > self.resumed_step or not same_branch:
                _set_aside(folder, "superseded")
        self._run.begin(self.resumed_step, metrics)

    def save(self, step: int, engine: Engine, exporter: Exporter) -> None:
        """Write the checkpoint of this step, and then delete those beyond `save_total_limit`."""
        distributed, folder = self._distributed, self._run.checkpoint(step)
        if distributed.is_main and self._model is None:
            self._model = model_record(exporter)
        manifest = {
            "step": step,
            "run_id": self.run_id,
            "start": self._request._asdict(),
            "identity": self._identity,
            "model": self._model,
            "frozen_checksum": engine.frozen_checksums[0],
            "updates": engine.update_counts(step),
        }
        partial = atomic.partial(folder)
        try:
            with atomic.replacing(folder, record=False) if distributed.is_main else atomic.naming(folder):
                distributed.barrier()
                local = files.write_tensors(partial, distributed.rank, engine.local_state())
                entries = {name: entry for part in distributed.gather(local) for name, entry in part.items()}
                if distributed.is_main:
                    entries |= files.write_file(partial / METRICS, (self._run.path / METRICS).read_bytes())
                    for name, content in {MODEL_FILES: exporter.files, **self._kept}.items():
                        entries |= files.write_file(partial / name, content)
                    files.write_manifest(partial, manifest | {"files": entries})
        except atomic.WriteError as error:
            raise UserError(f"{error}. The checkpoints before it are whole") from None
        if distributed.is_main and self._recipe.save_total_limit:
            for old in list(self._run.checkpoints().values())[self._recipe.save_total_limit :]:
                _discard(old)
        distributed.barrier()  # a launcher ends every rank once one has exited

    def _choose(self) -> ResumePoint | None:
        """Return the newest whole checkpoint that this command may resume from, or None to start afresh."""
        request, run = self._request, self._run
        choice, named, candidates = request.resume_from_checkpoint, request.named_checkpoint, request.candidates(run)
        if choice is False and candidates:
            raise UserError(f"{run.path} holds checkpoints; to start afresh there, add --overwrite_output_dir")
        for folder in candidates:
            manifest = files.read_manifest(folder)
            if request.is_explicit and manifest and not self._is_by_this_command(manifest):
                if named and not request.replaces_run and named.resolve().parent != run.path.resolve():
                    raise UserError(f"{run.path} holds another run's checkpoints; add --overwrite_output_dir")
            elif damaged := self._damaged_file(folder, manifest):
                self._damaged.append(folder)
                self._distributed.print(f"longctx: {folder / damaged} is damaged or missing", file=sys.stderr)
            elif manifest:
                return ResumePoint(folder, manifest)
        if named:
            manifest = files.read_manifest(named)
            if (damaged := self._damaged_file(named, manifest)) or not manifest:
                raise UserError(f"resume_from_checkpoint: {named / str(damaged)} is damaged or missing")
            return ResumePoint(named, manifest)
        if choice is True:
            raise UserError(f"resume_from_checkpoint is true, but {run.path} has no whole checkpoint to resume from")
        return None

    def _is_by_this_command(self, manifest: files.Manifest) -> bool:
        return self._request.wrote(manifest) and is_same_run(manifest["identity"], self._identity)

    def _damaged_file(self, folder: Path, manifest: files.Manifest | None) -> str | None:
        """Return the name of a damaged or missing file, if there is one. Each rank checks a share of them."""
        rank, ranks = self._distributed.rank, self._distributed.world_size
        damaged = files.damaged_file(folder, manifest, rank, ranks) if manifest else MANIFEST
        return next(filter(None, self._distributed.gather(damaged)), None)


def _discard(folder: Path) -> None:
    """Delete a checkpoint, unless its files have changed: they may be somebody's work."""
    if files.looks_whole(folder):
        atomic.remove(folder)
    else:
        _set_aside(folder, "damaged")


def _set_aside(folder: Path, reason: str) -> None:
    say(f"{folder} is set aside as {atomic.set_aside(folder, reason)}")
