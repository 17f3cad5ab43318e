"""A sharded, patched model under DDP against the unpatched one, in one process, on each document alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import longctx
from tests.hf.models import (
    BATCHES,
    assert_same_gradients,
    each_alone,
    gradients,
    packed,
    random_documents,
    tiny_model,
)
from tests.parallel.ranks import on_ranks
from tests.probes import attention_forwards


def labelled(batch):
    return batch | {"labels": batch["input_ids"]}


def step(parallel, model, batches):
    wrapped = DistributedDataParallel(model, find_unused_parameters=hasattr(model.config, "vision_config"))
    model.zero_grad()
    total = 0
    for inputs in parallel.shard(batches):
        loss = wrapped(**inputs).loss
        loss.backward()
        total += loss.detach()
    return parallel.reduce_loss(total), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_one_process(family, size, documents, split, ring_size=None, **changes):
    model = longctx.patch(tiny_model(family, **changes))
    parallel = longctx.SequenceParallel(size, model.config, ring_size=ring_size)
    loss, found = step(parallel, model, [labelled(batch) for batch in split(parallel)])
    _, want, expected = each_alone(tiny_model(family, **changes), documents)
    torch.testing.assert_close(loss, want, rtol=1e-5, atol=0)
    assert_same_gradients(found, expected, tolerance=1e-5)


def families(size):
    documents = random_documents(17, 1, 9, 13)
    cases = zip(["llama", "qwen2", "gemma2", "gemma3_multimodal", "qwen3_moe", "longrope", "dynamic", "phi3"], BATCHES)  # noqa: B905
    for family, form in cases:
        assert_one_process(family, size, documents, lambda _, form=form: [BATCHES[form](documents)])
    assert_one_process("mistral", size, documents, lambda _: [packed(documents)], ring_size=size)
    ring_size = {2: 1, 3: 3, 4: 2}[size]  # Ulysses, the ring, and both; Gemma 2 above is split in the same ways
    for family in ("gpt_oss", "deepseek_v3"):
        assert_one_process(family, size, documents, lambda _: [packed(documents)], ring_size)
    short, long = random_documents(3, 15)  # 2 and 14 targets
    assert_one_process("llama", size, [short, long], lambda _: [packed([short]), packed([long])])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_loss_and_every_gradient(size):
    on_ranks(size, families, size)


def two_by_two():
    documents = random_documents(17, 3, 9, 13)
    for ring_size in (1, 2):
        assert_one_process(
            "qwen2", 2, documents, lambda p: [packed([d]) for d in documents[p.data_rank :: 2]], ring_size
        )


def test_data_parallel_2_by_sequence_parallel_2():
    on_ranks(4, two_by_two)


def edge_cases():
    model = longctx.patch(tiny_model())
    parallel = longctx.SequenceParallel(2, model.config, ring_size=2)
    tokens = torch.arange(1, 9)[None]
    inputs = parallel.shard(labelled({"input_ids": tokens}))
    assert parallel.gather(inputs["shift_labels"], inputs).tolist() == [2, 3, 4, 5, 6, 7, 8, -100]

    one_target = torch.tensor([[-100, 2, *[-100] * 6]])
    for labels in (one_target, torch.full_like(tokens, -100)):
        loss, found = step(parallel, model, [{"input_ids": tokens, "labels": labels}])
        assert all(t.isfinite().all() for t in found.values())
        torch.testing.assert_close(loss, tiny_model()(tokens, labels=labels).loss.nan_to_num())

    with pytest.raises(ValueError, match="different batches"):
        parallel.shard({"input_ids": tokens + torch.distributed.get_rank()})


def test_few_targets_no_targets_and_unequal_batches():
    on_ranks(2, edge_cases)


@torch.no_grad()
def reach():
    def moved(model, batch):
        parallel, logits = longctx.SequenceParallel(3, model.config), []
        for first in (5, 6):
            batch["input_ids"][0, 0] = first
            inputs = parallel.shard(batch)
            logits.append(parallel.gather(model(**inputs).logits, inputs))
        return (logits[0] != logits[1]).any(1).nonzero()[:, 0].tolist()

    assert moved(longctx.patch(tiny_model()), packed(random_documents(6, 9))) == list(range(6))
    # Each of two layers reaches three tokens further.
    assert moved(longctx.patch(tiny_model("mistral", sliding_window=4)), packed(random_documents(15))) == list(range(7))


def test_a_token_reaches_neither_the_next_document_nor_past_its_window():
    on_ranks(3, reach)


def attention_runs_once():
    batch = labelled(packed(random_documents(32)))
    for offload in (False, True):
        model = longctx.patch(tiny_model(), offload_activations=offload)
        with attention_forwards() as forwards:
            step(longctx.SequenceParallel(4, model.config), model, [batch])
        assert len(forwards) == 2 * 2  # layers, and steps of the ring


def test_checkpointing_does_not_repeat_the_ring():
    on_ranks(4, attention_runs_once)


def router_loss(family, size):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    stock, model = tiny_model(family, **settings), longctx.patch(tiny_model(family, **settings))
    batch = labelled({"input_ids": random_documents(17)[0][None]})
    loss, found = step(longctx.SequenceParallel(size, model.config), model, [batch])
    want = stock(**batch).loss
    torch.testing.assert_close(loss, want)
    assert_same_gradients(found, gradients(stock, want))


@pytest.mark.parametrize(("family", "size"), [("qwen3_moe", 3), ("gpt_oss", 4)])
def test_the_router_loss_is_that_of_the_whole_row(family, size):
    on_ranks(size, router_loss, family, size)


@pytest.mark.slow
def test_the_example_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/parallelism.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.run([*torchrun, tmp_path / "example.py"], check=True, capture_output=True, text=True).stdout
    losses = [float(line) for line in printed.split()]
    assert len(losses) == 5
    assert losses == sorted(losses, reverse=True)
