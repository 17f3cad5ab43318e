"""Finding whether longctx is exact on a family, or refuses it by name. Anything else raises."""

import contextlib
import copy
import functools
import gc
import json
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import longctx
from longctx.config import Recipe
from longctx.hf import activations
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan
from longctx.models.flops import ModelFlops
from longctx.training.plan.fit import fit
from longctx.training.plan.hardware import Hardware
from tests.hf.families import tiny_family
from tests.hf.models import BATCHES, assert_same_step, each_alone, gradients, packed, random_documents, real
from tests.parallel.ranks import on_ranks

EXACT = "exact"
TOLERANCE = 2e-4


class NotBuiltError(Exception):
    """The tiny model cannot be built, or does not run even unpatched."""


def outcomes_of(families):
    """For each family, None if it is not built; otherwise EXACT or the refusal, when padded, packed and sharded."""
    outcomes, patchable = dict.fromkeys(families), []
    for family in families:
        with contextlib.suppress(NotBuiltError), _naming(family):
            outcomes[family] = found = in_one_process(family)
            found["sharded"] = found["padded"]  # if `patch` itself refuses
            if not found["padded"].startswith("longctx cannot patch"):
                patchable.append(family)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sharded.json")
        on_ranks(2, _on_two_ranks, patchable, path)
        for family, outcome in json.loads(path.read_text()).items():
            outcomes[family]["sharded"] = outcome
    return outcomes


def in_one_process(family):
    """For padded and for packed batches, EXACT or the refusal."""
    trial = _Trial(family)
    outcomes = {
        "padded": _outcome(trial.patch, *trial.batches("right", "left"), trial.own_loss),
        "packed": _outcome(trial.patch, *trial.batches("position_ids", "cu_seq_lens", "gaps")),
    }
    if EXACT in outcomes.values():
        trial.estimates()
    return outcomes


def _on_two_ranks(families, path):
    outcomes = {}
    for family in families:
        with _naming(family):
            trial = _Trial(family)
            outcomes[family] = _outcome(trial.patch, trial.ring, trial.default_split)
    if dist.get_rank() == 0:
        path.write_text(json.dumps(outcomes))


@contextlib.contextmanager
def _naming(family):
    try:
        yield
    except NotBuiltError:
        raise
    except Exception as error:
        raise AssertionError(f"{family} is neither exact nor refused") from error


def _outcome(*checks):
    """The first refusal. The checks after it still run, since they too must be exact or refused."""
    refusals = []
    for check in checks:
        try:
            check()
        except (NotImplementedError, ValueError) as error:
            raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if not raised_in.is_relative_to(Path(longctx.__file__).parent):
                raise
            refusals.append(str(error))
            if check is checks[0]:
                break
    return refusals[0] if refusals else EXACT


class _Trial:
    def __init__(self, family):
        gc.collect()  # a patched model is in reference cycles, and hundreds of them would fill the memory
        torch.manual_seed(0)
        self.documents = random_documents(17, 1, 9, 13)
        try:
            self.stock = tiny_family(family)
        except Exception as error:
            raise NotBuiltError(f"{family}: {error}") from error
        # A copy would give a hollow tower's weights their full size.
        self.model = copy.deepcopy(self.stock, {id(p): p for p in self.stock.parameters() if not p.requires_grad})

    def patch(self):
        longctx.patch(self.model)

    @functools.cached_property
    def alone(self):
        try:
            return each_alone(self.stock, self.documents)
        except Exception as error:
            raise NotBuiltError(f"{type(self.stock).__name__}: {error}") from error

    @functools.cached_property
    def router(self):
        """The argument that adds a router's loss, if the unpatched model has one that works."""
        tokens, argument = self.documents[0][None], {"output_router_logits": True}
        with contextlib.suppress(Exception), torch.no_grad():
            if self.stock(input_ids=tokens, labels=tokens, use_cache=False, **argument).aux_loss > 0:
                return argument
        return {}

    def batches(self, *forms):
        return [functools.partial(self._batch, BATCHES[form](self.documents)) for form in forms]

    def _batch(self, batch):
        logits, loss, expected = self.alone
        with torch.no_grad():
            _assert_same_logits(self.model.eval()(**batch, use_cache=False).logits[real(batch)], logits)
        got = self.model.train()(**batch, labels=batch["input_ids"]).loss
        assert_same_step(got, gradients(self.model, got), loss, expected)

    def own_loss(self):
        """What a model adds to the cross entropy, such as a router's loss, is over the batch's real tokens."""
        left, right = (BATCHES[side](self.documents) for side in ("left", "right"))
        got = self.model.train()(**left, labels=left["input_ids"], **self.router).loss
        assert_same_step(got, gradients(self.model, got), *self._stock_step(right))

    def estimates(self):
        """On a GPU each training step reads the model's sizes, to decide what to offload and to report MFU."""
        info = ModelInfo.of(self.model)
        layers = info.layers
        with mock.patch.object(activations, "gpu_memory", return_value=0):
            plan = activations.offloading_as_needed(info, LayerPlan(), layers, 100, torch.device("cuda"))
        assert plan.offloaded == len(layers)
        assert ModelFlops(info)(np.array([9])) > 0
        recipe = Recipe(model_name_or_path="tiny", engine="ddp", dtype="float32", max_length=100)
        assert fit(recipe, self.model, Hardware.of(recipe)).fits

    def _stock_step(self, batch):
        labels = batch["input_ids"].masked_fill(~real(batch), -100)
        loss = self.stock(**batch, labels=labels, use_cache=False, **self.router).loss
        return loss, gradients(self.stock, loss)

    def ring(self):
        logits, loss, expected = self.alone
        parallel = longctx.SequenceParallel(2, self.model.config, ring_size=2)
        with torch.no_grad():
            inputs = parallel.shard(packed(self.documents))
            _assert_same_logits(parallel.gather(self.model.eval()(**inputs).logits, inputs), logits)
        assert_same_step(*self._sharded_step(parallel, packed(self.documents)), loss, expected)

    def default_split(self):
        """Ulysses, wherever the KV heads allow it. On one document, so that the model's own loss is the oracle."""
        batch = {"input_ids": self.documents[0][None]}
        got = self._sharded_step(longctx.SequenceParallel(2, self.model.config), batch, **self.router)
        assert_same_step(*got, *self._stock_step(batch))

    def _sharded_step(self, parallel, batch, **options):
        loss = self.model.train()(**parallel.shard(batch | {"labels": batch["input_ids"]}), **options).loss
        by_rank = [None, None]
        dist.all_gather_object(by_rank, gradients(self.model, loss))
        first, second = by_rank
        return parallel.reduce_loss(loss), {n: (first.get(n, 0) + second.get(n, 0)) / 2 for n in first | second}


def _assert_same_logits(got, want):
    torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=TOLERANCE)
