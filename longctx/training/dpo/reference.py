"""DPO's reference: what the model that a run starts from makes of each pair.

It never changes, so it is computed once, by the run's own model before the first step, and every checkpoint holds it.
"""

import contextlib
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from longctx import atomic
from longctx.data import cache
from longctx.data.mix import Mix
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.training.dpo.answers import score_answers
from longctx.training.dpo.losses import Answers
from longctx.training.engines import Engine

_SECONDS_BETWEEN_SAVES = 60
# How far the same model may come out on other hardware or ranks, as a mean over the answers, in nats a token.
_FLOAT32_ROUNDING, _NARROW_ROUNDING = 1e-3, 0.05


class Reference:
    """The reference's scores of the pairs of some mixes. Those that no step needs are never computed."""

    def __init__(self, mixes: Sequence[Mix]) -> None:
        # A table is stored under its mix's digest, with a row for each pair that the digest covers.
        self._names = {mix: mix.digest() for mix in mixes}
        self._rows = {mix: np.cumsum(mix.lengths > 0) - 1 for mix in mixes}
        self._tables = {self._names[mix]: np.full((self._rows[mix][-1] + 1, 4), np.nan) for mix in mixes}

    def answers(self, mix: Mix, documents: Sequence[int] | np.ndarray) -> Answers:
        return Answers(*torch.from_numpy(self._scores(mix, documents)).split(2, dim=1))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._tables)

    def load(self, content: bytes) -> None:
        """Take the scores that `to_bytes` stored, as far as they are of the same data, and not known yet."""
        for name, stored in safetensors.numpy.load(content).items():
            if name in self._tables:
                np.copyto(self._tables[name], stored, where=np.isnan(self._tables[name]))

    def complete(self, engine: Engine, runs: Sequence[Steps]) -> None:
        """Score the pairs that these steps take and that have no score yet. The engine must hold the starting model.

        All ranks call it. The batches are the steps' own, so the first step's policy and reference round alike.
        """
        if not (missing := [(steps, index) for steps in runs for index in self._unscored_steps(steps)]):
            return
        distributed, started = engine.distributed, time.perf_counter()
        distributed.print("Scoring the pairs with the starting model, which is DPO's reference")
        file = self._start(engine, runs[0])
        saved_at = time.perf_counter()
        for done, (steps, index) in enumerate(missing, 1):
            if np.isnan(self._scores(steps.mix, steps.documents(index))).any():
                self._add(steps.mix, steps.documents(index), score_answers(engine, steps[index]))
            if distributed.is_main and time.perf_counter() - saved_at > _SECONDS_BETWEEN_SAVES:
                self._save(file)
                saved_at = time.perf_counter()
                distributed.print(f"{done:,}/{len(missing):,} batches scored")
        if distributed.is_main:
            self._save(file)
        distributed.print(f"The reference took {time.perf_counter() - started:,.1f} s.")

    def _start(self, engine: Engine, steps: Steps) -> Path:
        """Score the first step, and return the cache's file for a model that scores it so. Take what that holds.

        A stopped job thus loses little, and runs that differ only in, say, beta share one pass.
        """
        first = steps[0]
        scores, known = score_answers(engine, first), self._scores(steps.mix, first.documents)
        recipe = engine.recipe
        is_narrow = recipe.dtype != "float32" or recipe.fp8_attention or recipe.fp8_linear
        difference = (np.abs(scores - known)[:, :2] / scores[:, 2:]).mean()  # NaN in a new run
        if difference > (_NARROW_ROUNDING if is_narrow else _FLOAT32_ROUNDING):
            raise UserError(
                f"cannot resume: some pairs have no reference yet, and {recipe.model_name_or_path} is no longer "
                "the model that the run started from; restore it, or resume with the same steps and held-out data"
            )
        self._add(steps.mix, first.documents, scores)
        model = [recipe.model_name_or_path, engine.spec.config.to_json_string(), self._names[steps.mix]]
        key = hashlib.sha256(ascii(model).encode() + scores.tobytes()).hexdigest()[:32]
        file, content = cache.root() / "reference" / f"{key}.bin", None
        if engine.distributed.is_main:
            with contextlib.suppress(OSError):
                content = file.read_bytes()
        if (content := engine.distributed.broadcast(content)) and content[:32] == hashlib.sha256(content[32:]).digest():
            self.load(content[32:])
        return file

    def _save(self, file: Path) -> None:
        content = self.to_bytes()
        with contextlib.suppress(OSError, atomic.WriteError):  # the run does not depend on its cache
            file.parent.mkdir(parents=True, exist_ok=True)
            atomic.write(file, hashlib.sha256(content).digest() + content)

    def _unscored_steps(self, steps: Steps) -> list[int]:
        """Return the index of each step that is the first to take a pair without a score."""
        rows, is_unscored = self._rows[steps.mix], np.isnan(self._tables[self._names[steps.mix]][:, 0])
        indices, left = [], np.count_nonzero(is_unscored)
        for index in range(len(steps)):
            if not left:
                break
            own = np.unique(rows[steps.documents(index)])
            if count := np.count_nonzero(is_unscored[own]):
                indices.append(index)
                is_unscored[own], left = False, left - count
        return indices

    def _scores(self, mix: Mix, documents: Sequence[int] | np.ndarray) -> np.ndarray:
        return self._tables[self._names[mix]][self._rows[mix][np.asarray(documents, np.int64)]]

    def _add(self, mix: Mix, documents: np.ndarray, scores: np.ndarray) -> None:
        if not np.isfinite(scores).all():
            raise UserError("the starting model gives an answer a log-probability that is not finite")
        known = self._scores(mix, documents)
        self._tables[self._names[mix]][self._rows[mix][documents]] = np.where(np.isnan(known), scores, known)
