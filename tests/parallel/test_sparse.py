"""Sharded chunked and indexed attention against the unpatched model, in one process, on each document alone."""

import pytest
import torch

import longctx
from longctx.hf.model_info import ModelInfo
from longctx.parallel import layout
from tests.hf.families import HAS_TOP_K_HELPERS
from tests.hf.mixers.test_sparse import build
from tests.hf.models import (
    assert_same_step,
    branched,
    each_alone,
    each_path_alone,
    packed,
    padded,
    random_documents,
    with_shared_prefixes,
)
from tests.hf.test_sharing import TREES
from tests.parallel.ranks import on_ranks
from tests.parallel.test_models import labelled, step

# Qwen4 has 2 KV heads, so that 3 and 4 ranks fetch all keys and 2 trade heads. The others have 4.
NAMES = {2: ["qwen4_n_grams", "glm_shared"], 3: ["qwen4", "hy_sinks"], 4: ["qwen4", "deepseek"]}


def everything(size, ring_size):
    layout.BLOCK = 3  # so that blocks of keys and chunks reach over several ranks
    documents, alike, few = random_documents(45, 1, 3, 26), with_shared_prefixes(), random_documents(2)
    branches, paths = branched(*TREES)
    for name in ["llama4", *NAMES[size] * HAS_TOP_K_HELPERS]:
        model, stock = longctx.patch(build(name), offload_activations=size == 2), build(name)
        for one in (model, stock):  # or DDP would wait for their gradients
            for path in ModelInfo.of(one).indexers():
                one.get_submodule(path).requires_grad_(False)
        parallel = longctx.SequenceParallel(size, model.config, ring_size=ring_size)
        for batch, (logits, *alone) in [
            (packed(documents), each_alone(stock, documents)),
            (padded(alike, "left"), each_alone(stock, alike)),
            (branches, each_path_alone(stock, paths)),
            (packed(few), each_alone(stock, few)),  # some ranks hold nothing
        ]:
            assert_same_step(*step(parallel, model, [labelled(batch)]), *alone)
            with torch.no_grad():
                inputs = parallel.shard(batch)
                got = parallel.gather(model(**inputs).logits, inputs)
            torch.testing.assert_close(got, logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("size", "ring_size"), [(3, 3), *(pytest.param(*split, marks=pytest.mark.slow) for split in [(2, 1), (4, 2)])]
)
def test_loss_logits_and_every_gradient(size, ring_size):
    on_ranks(size, everything, size, ring_size)
