"""The log-probabilities of preference pairs' answers, from a model however it is sharded."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longctx.data.steps import MicroBatch, Step
from longctx.training.engines import Engine
from longctx.training.objectives import Forward, WeightedBatch, weighted_by_targets
from longctx.training.runtime.distributed import DistributedContext
from longctx_kernels.layers.cross_entropy import IGNORE


@dataclass(frozen=True)
class PairBatch(WeightedBatch):
    """One forward pass over whole pairs. Its `weight` is that of the model's own loss terms, such as a router's."""

    documents: Sequence[int]  # the pairs' numbers in their mix
    edges: Tensor  # where each trunk and each branch starts among the real tokens, and where the last ends
    lengths: Tensor  # [pairs, 2]: the targets of each answer


def pair_batches(step: Step, distributed: DistributedContext) -> list[PairBatch]:
    """Return this rank's forward passes. All ranks call it."""
    weighted = weighted_by_targets(step, distributed)
    return [
        PairBatch(part.inputs, part.weight, batch.documents, *_find_answers(batch))
        for part, batch in zip(weighted, step.micro_batches, strict=True)
    ]


def answer_log_probs(forward: Forward, batch: PairBatch, distributed: DistributedContext) -> tuple[Tensor, Tensor]:
    """Return the answers' log-probabilities as [pairs, 2], and the weighted loss of the model's own terms.

    All ranks that share the batch get the same log-probabilities, and must use them in the same way.
    """
    # A mean over infinitely many targets is zero, which leaves whatever else the model adds to its loss.
    output = forward(**{**batch.inputs, "num_items_in_batch": math.inf}, return_log_probs=True)
    if distributed.parallel.data_size < distributed.world_size:
        tokens = distributed.parallel.gather(output.log_probs, batch.inputs)
    elif "attention_mask" in batch.inputs:
        tokens = output.log_probs[batch.inputs["attention_mask"].bool()]
    else:
        tokens = output.log_probs[0]
    # DPO takes small differences of large sums. `index_add` would sum in no fixed order on a GPU.
    running = functional.pad(tokens.to(torch.float64).cumsum(0), (1, 0))
    return running[batch.edges.to(running.device)].diff().view(-1, 2), output.loss * batch.weight


def score_answers(engine: Engine, step: Step) -> np.ndarray:
    """Return for each of a step's pairs its two log-probabilities, and then its two lengths. All ranks call it."""
    distributed = engine.distributed
    with engine.evaluating():
        batches = pair_batches(step, distributed)
        scored = [(batch, answer_log_probs(engine.forward, batch, distributed)[0]) for batch in batches]
        return of_all_ranks(scored, step, distributed)


def of_all_ranks(scored: Iterable[tuple[PairBatch, Tensor]], step: Step, distributed: DistributedContext) -> np.ndarray:
    """Return the table of `score_answers`, given this rank's batches with their log-probabilities."""
    own: dict[int, list[float]] = {}
    for batch, log_probs in scored:
        own.update(zip(batch.documents, torch.cat([log_probs.cpu(), batch.lengths], dim=1).tolist(), strict=True))
    rows = {document: row for part in distributed.gather(own) for document, row in part.items()}
    return np.array([rows[document] for document in step.documents.tolist()])


def _find_answers(batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Return a batch's `edges` and `lengths`. A trunk's targets are the chosen answer, and its branch's the other."""
    if not batch.documents:
        return torch.zeros(1, dtype=torch.int64), torch.zeros(0, 2, dtype=torch.float64)
    inputs = batch.inputs
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    positions = inputs.get("position_ids", torch.arange(real.shape[1]).expand_as(real))
    starts = ((positions == 0) | inputs.get("branch_starts", False))[real]
    edges = functional.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts))
    is_target = (inputs["labels"][real] != IGNORE) & ~starts
    return edges, functional.pad(is_target.cumsum(0), (1, 0))[edges].diff().view(-1, 2).to(torch.float64)
