"""Scoring held-out tokens with the model that an engine holds, however it is sharded."""

import torch
from torch import Tensor

from longctx.data.steps import Step, Steps
from longctx.eval.scorer import Scores
from longctx.training.dpo import DpoObjective
from longctx.training.engines import Engine
from longctx.training.objectives import Objective, SftObjective


class EngineScorer:
    """The `Scorer` that evaluations use. Only `preferences` needs the run's objective, which must then be DPO."""

    def __init__(self, engine: Engine, objective: Objective | None = None) -> None:
        self._engine, self._objective, self._cross_entropy = engine, objective, SftObjective(engine.distributed)
        self.data_rank, self.data_size = engine.distributed.parallel.data_rank, engine.distributed.parallel.data_size

    def score(self, step: Step) -> Scores:
        losses, columns = [], []
        with self._engine.evaluating():
            for batch in self._cross_entropy.micro_batches(step):
                inputs = batch.inputs
                output = self._engine.forward(**inputs, return_token_scores=True)
                scores, tokens = output.token_scores, inputs["input_ids"]
                losses.append(output.loss * batch.weight)
                positions = inputs.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device))
                columns.append((positions.expand_as(tokens).flatten()[scores.places] + 1, scores.losses, scores.missed))
            loss = self._cross_entropy.step_loss(losses)
        return Scores(loss, *map(torch.cat, zip(*columns, strict=True)))

    def preferences(self, steps: Steps) -> dict[str, float]:
        assert isinstance(self._objective, DpoObjective)
        return self._objective.evaluate(steps)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._engine.distributed.all_reduce(tensor)
