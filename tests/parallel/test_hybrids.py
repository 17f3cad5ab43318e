"""Sharded hybrids and shared prefixes against the unpatched model, in one process, on each document alone."""

import pytest
import torch

import longctx
from longctx.parallel import layout
from tests.hf.families import tiny_family
from tests.hf.models import (
    assert_same_step,
    branched,
    each_alone,
    each_path_alone,
    gradients,
    packed,
    padded,
    random_documents,
    real,
    tiny_model,
    with_shared_prefixes,
)
from tests.hf.test_sharing import TREES, build, tokens_through_layers
from tests.parallel.ranks import on_ranks
from tests.parallel.test_models import labelled, step
from tests.probes import largest_allocation

SPLITS = [(2, 1), (3, 3), (4, 2)]  # Ulysses; a ring, among which neither 2 nor 4 heads divide; and both


def assert_sharded(family, size, ring_size, batch, alone):
    model = longctx.patch(build(family))
    parallel = longctx.SequenceParallel(size, model.config, ring_size=ring_size)
    with tokens_through_layers(model) as counts:
        assert_same_step(*step(parallel, model, [labelled(batch)]), *alone[1:])
    with torch.no_grad():
        inputs = parallel.shard(batch)
        torch.testing.assert_close(parallel.gather(model(**inputs).logits, inputs), alone[0], atol=2e-4, rtol=2e-4)
    return max(counts)


def hybrids(size, ring_size):
    layout.BLOCK = 2  # shorter than the convolution, whose window then reaches over several ranks
    documents = random_documents(17, 1, 2, 13)
    families = {2: ["qwen3_5", "mamba", "zaya"], 3: ["qwen3_next", "nemotron_h", "jamba", "recurrent_gemma"]}
    for family in families.get(size, ["kimi_linear", "mamba2", "lfm2", "minimax"]):
        assert_sharded(family, size, ring_size, packed(documents), each_alone(build(family), documents))
    for family in ("qwen3_5_text", "zaya"):  # some ranks hold nothing
        few = random_documents(2)
        assert_sharded(family, size, ring_size, packed(few), each_alone(build(family), few))


def prefixes(size, ring_size):
    documents, (batch, paths) = with_shared_prefixes(), branched(*TREES)
    for family in {2: ["gemma3_multimodal", "jamba"], 3: ["gpt_oss", "nemotron_h"], 4: ["gemma2", "qwen3_5"]}[size]:
        alone = each_alone(build(family), documents)
        assert assert_sharded(family, size, ring_size, padded(documents, "left"), alone) <= 96 / size
        assert_sharded(family, size, ring_size, batch, each_path_alone(build(family), paths))


def the_routers_loss(size):
    batch = padded(with_shared_prefixes(), "right")
    batch |= {"labels": batch["input_ids"].masked_fill(~real(batch), -100)}
    stock, model = (tiny_model("qwen3_moe", router_aux_loss_coef=1.0, output_router_logits=True) for _ in range(2))
    want = stock(**batch, use_cache=False).loss
    got = step(longctx.SequenceParallel(size, model.config), longctx.patch(model), [batch])
    assert_same_step(*got, want, gradients(stock, want))


def memory(size):
    """No tensor of the step is larger than a rank's share of the largest in one process."""
    batch, sizes = labelled(packed(random_documents(1024))), []
    for ranks in (1, size):
        layers = {
            "layer_types": ["linear_attention"],
            "num_hidden_layers": 1,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        }
        model = longctx.patch(tiny_family("qwen3_5_text", **layers))
        inputs = longctx.SequenceParallel(ranks, model.config).shard(batch)
        with largest_allocation() as largest:
            model(**inputs).loss.backward()
        sizes.append(largest.elements)
    assert sizes[1] <= 1.1 * sizes[0] / size


def everything(size, ring_size):
    prefixes(size, ring_size)
    if size == 2:
        the_routers_loss(size)
        memory(size)
    hybrids(size, ring_size)


@pytest.mark.parametrize(("size", "ring_size"), SPLITS)
def test_loss_logits_and_every_gradient(size, ring_size):
    on_ranks(size, everything, size, ring_size)
