"""DPO as an objective: its steps, and its evaluation."""

import numpy as np
import torch
from torch import Tensor, nn

from longctx.data.mix import Mix
from longctx.data.steps import Step, Steps
from longctx.hf.model_info import DROPOUT_NAME
from longctx.ownership import REFERENCE
from longctx.training.checkpoint.manager import CheckpointManager
from longctx.training.dpo.answers import PairBatch, answer_log_probs, of_all_ranks, pair_batches, score_answers
from longctx.training.dpo.losses import Answers, dpo_loss, dpo_metrics
from longctx.training.dpo.reference import Reference
from longctx.training.engines import Engine
from longctx.training.objectives import Forward, Objective, WeightedBatch


class DpoObjective(Objective):
    """The loss of all a step's pairs, on all ranks, as one batch. `mix` holds the pairs that are trained."""

    def __init__(self, engine: Engine, mix: Mix, reference: Reference) -> None:
        super().__init__(engine.distributed)
        self._engine, self._recipe, self._mix, self._reference = engine, engine.recipe, mix, reference

    def micro_batches(self, step: Step) -> list[WeightedBatch]:
        self._step, self._step_reference = step, self._reference.answers(self._mix, step.documents)
        self._scored: list[tuple[PairBatch, Tensor]] = []
        return list(pair_batches(step, self.distributed))

    def loss(self, forward: Forward, batch: WeightedBatch) -> Tensor:
        assert isinstance(batch, PairBatch)
        log_probs, models_own = answer_log_probs(forward, batch, self.distributed)
        self._scored.append((batch, log_probs.detach()))
        reference = Answers(
            *(part.to(log_probs.device) for part in self._reference.answers(self._mix, batch.documents))
        )
        share = dpo_loss(self._recipe, log_probs, reference, self._step_reference.lengths)
        return (share * self.distributed.parallel.data_size).to(models_own.dtype) + models_own

    def step_metrics(self) -> dict[str, float]:
        log_probs = torch.from_numpy(of_all_ranks(self._scored, self._step, self.distributed)[:, :2])
        return dpo_metrics(self._recipe, log_probs, self._step_reference) | {"pairs": len(log_probs)}

    def evaluate(self, steps: Steps) -> dict[str, float]:
        """Return the loss and the metrics of all these steps' pairs, as one batch. All ranks call it."""
        documents = np.concatenate([steps.documents(index) for index in range(len(steps))])
        log_probs = torch.from_numpy(np.concatenate([score_answers(self._engine, step)[:, :2] for step in steps]))
        reference = self._reference.answers(steps.mix, documents)
        loss = dpo_loss(self._recipe, log_probs, reference, reference.lengths).item()
        return {"loss": loss, **dpo_metrics(self._recipe, log_probs, reference), "pairs": len(documents)}


def start_dpo(engine: Engine, steps: Steps, held_out: Mix | None, checkpoints: CheckpointManager) -> DpoObjective:
    """Return a run's objective. The engine must hold the starting model still, and not a checkpoint's."""
    parallel, runs = engine.distributed.parallel, [steps]
    if held_out:
        runs.append(Steps.once_through(held_out, engine.recipe, parallel.data_rank, parallel.data_size))
    _turn_off_dropout(engine.model)
    reference = Reference([run.mix for run in runs])
    if stored := checkpoints.read(REFERENCE):
        reference.load(stored)
    reference.complete(engine, runs)
    checkpoints.keep(REFERENCE, reference.to_bytes())
    return DpoObjective(engine, steps.mix, reference)


def _turn_off_dropout(model: nn.Module) -> None:
    """Turn off the model's own noise, which would read as a difference from the reference. LoRA's is the user's."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in path:
            module.p = 0.0
        rates = [name for name, value in vars(module).items() if DROPOUT_NAME.search(name) and isinstance(value, float)]
        vars(module).update(dict.fromkeys(rates, 0.0))
