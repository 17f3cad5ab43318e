"""The `cudnn` backend. On a CPU, plain PyTorch stands in for cuDNN's two ops and for Triton's kernels."""

import random

import pytest
import torch

from longctx.parallel import layout
from longctx_kernels import Spans, attention, flash_attn_func, runtime
from longctx_kernels.attention import cudnn, dispatch
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.cudnn import plan
from tests.kernels.flash_oracle import reference
from tests.kernels.oracle import assert_exact, gpu, random_inputs, target
from tests.probes import no_host_sync

run = pytest.importorskip("longctx_kernels.attention.cudnn.run", reason="needs Triton")

ON_CPU, ON_GPU = ("cudnn", "cpu", torch.float32), ("cudnn", "cuda", torch.bfloat16)
everywhere = pytest.mark.parametrize("target", [target(*ON_CPU), target(*ON_GPU, gpu)])


def scores_of(q, k, causal, scale):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    return scores.masked_fill(~torch.ones_like(scores).tril().bool(), -torch.inf) if causal else scores


def plain_forward(q, k, v, bias, wants_lse, is_causal, scale):
    scores = scores_of(q, k, is_causal, scale)
    return scores.softmax(3) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1), scores.logsumexp(3, keepdim=True)


def plain_backward(d_out, q, k, v, out, lse, *others, scale):
    weights, group = (scores_of(q, k, others[-1], scale) - lse).exp(), q.shape[1] // k.shape[1]
    d_scores = weights * (d_out @ v.repeat_interleave(group, 1).mT - (d_out * out).sum(3, keepdim=True)) * scale
    dk, dv = (t.unflatten(1, (-1, group)).sum(2) for t in (d_scores.mT @ q, weights.mT @ d_out))
    return d_scores @ k.repeat_interleave(group, 1), dk, dv


@pytest.fixture
def blocks(request, monkeypatch):
    """A list of the blocks that cuDNN's forward is given. Tiles are 128 wide."""
    monkeypatch.setattr(plan, "tile_size", lambda width: 128)
    monkeypatch.setattr(plan, "ROUND", 16)
    monkeypatch.setattr(run, "tile_size", plan.tile_size)
    monkeypatch.setattr(layout, "BLOCK", 16)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(cudnn, "why_not", lambda problem: None)
        monkeypatch.setattr(runtime, "INTERPRETED", False)
        monkeypatch.setattr(run, "_TRITON", dispatch.load_backend("torch"))
        monkeypatch.setattr(cudnn.blocks, "_FORWARD", plain_forward)
        monkeypatch.setattr(cudnn.blocks, "_BACKWARD", plain_backward)
    found, forward = [], run.block_forward
    monkeypatch.setattr(run, "block_forward", lambda problem, block: found.append(block) or forward(problem, block))
    return found


def sequences(queries, keys, device, **options):
    return Spans.from_cu_seqlens(*(torch.tensor(cu, device=device) for cu in (queries, keys)), **options)


def ring_step(device, rank, source):
    dealt = layout.zigzag_indices(1024, 2, 1, device)
    return layout.ring_spans(Spans.causal([1024], device=device), dealt, rank)[source]


MASKS = {  # with the number of blocks
    "one document": (lambda device: Spans.causal([333], device=device), 1),
    "a batch by its bounds": (lambda device: sequences([0, 200, 400], [0, 200, 400], device), 1),
    "a batch": (lambda device: Spans.causal([200] * 3, device=device), 1),
    "a full batch": (lambda device: sequences([0, 150, 300], [0, 77, 154], device, causal=False), 1),
    "packed": (lambda device: Spans.causal([30, 420, 1, 0, 300], device=device), 4),
    "packed and full": (lambda device: Spans.full([300, 40, 130], device=device), 5),
    "after a cache": (lambda device: sequences([0, 140], [0, 500], device), 2),
    "short documents": (lambda device: Spans.causal([100, 127, 90], device=device), 0),
    "a window": (lambda device: Spans.causal([500], window=100, device=device), 0),
    "an earlier rank's keys": (lambda device: ring_step(device, 1, 0), 1),
    "a later rank's keys": (lambda device: ring_step(device, 0, 1), 1),
}


@everywhere
@pytest.mark.parametrize("mask", MASKS)
def test_is_exact_and_gives_cudnn_its_blocks(target, blocks, mask):
    make, count = MASKS[mask]
    spans = make(target[1])
    for _ in range(2):  # the first call may also warm up
        blocks.clear()
        assert_exact(target, *random_inputs(target, len(spans.lo), spans.keys), spans, scale=0.11)
    assert len(blocks) == count


@everywhere
@pytest.mark.parametrize("lengths", [[300], [40, 300]])
def test_sinks_and_a_gradient_through_the_lse(target, blocks, lengths):
    qkv, spans = random_inputs(target, sum(lengths), sum(lengths)), Spans.causal(lengths, device=target[1])
    assert_exact(target, *qkv, spans, sinks=torch.randn(4, device=target[1]), through_lse=True)
    assert blocks


@everywhere
@pytest.mark.parametrize("lengths", [[300], [40, 300]])
def test_any_strides(target, blocks, lengths):
    tokens = sum(lengths)
    q, k, v = random_inputs(target, tokens, tokens, kv_heads=1)
    q, k = q.transpose(0, 1).contiguous().transpose(0, 1), torch.cat([k, k], 2)[..., : k.shape[2]]
    misaligned = torch.cat([v.new_zeros(1), v.flatten()])[1:].view(v.shape)
    assert_exact(target, q, k, misaligned, Spans.causal(lengths, device=target[1]))
    assert blocks


def test_blocks_and_the_rest_cover_any_spans_exactly_once(monkeypatch):
    monkeypatch.setattr(plan, "tile_size", lambda width: 4)
    monkeypatch.setattr(plan, "ROUND", 2)
    covered = 0
    for draw in map(random.Random, range(300)):
        tokens, keys = draw.randint(1, 60), draw.randint(1, 60)
        starts = [0, *(draw.randint(0, keys) for _ in range(draw.randint(0, 3)))]
        lo = torch.tensor(sorted(draw.choices(starts, k=tokens)))
        hi = torch.tensor(sorted(draw.choices(range(keys + 1), k=tokens)))
        if draw.random() < 0.5:
            hi = (torch.arange(tokens) // 2 * 2 + draw.randint(-1, 3)).clamp(0, keys)
        lo, hi, key = lo.int(), hi.maximum(lo).int(), torch.arange(keys)
        found, rest_lo = plan.make_plan(lo, hi, keys, 8, insisted=True)
        rest = Spans(hi if rest_lo is None else rest_lo, hi, keys)  # which checks that they never decrease
        seen = ((rest.lo[:, None] <= key) & (key < hi[:, None])).int()
        for block in found:
            one = torch.ones(block.queries, block.keys, dtype=torch.int32)
            seen[block.rows, block.columns] += torch.block_diag(
                *[one.tril() if block.causal else one] * block.sequences
            )
        assert torch.equal(seen.bool(), (lo[:, None] <= key) & (key < hi[:, None]))
        assert seen.max() <= 1
        covered += bool(found)
    assert covered > 150


def test_a_dense_batch_is_planned_as_from_its_spans_without_reading_them(blocks, monkeypatch):
    monkeypatch.setattr(cudnn, "is_default_on", lambda device: True)
    monkeypatch.setattr(run, "SHORTEST", 0)
    monkeypatch.setattr(plan, "LONG", 2)
    monkeypatch.setattr(run, "make_plan", None)
    for draw in map(random.Random, range(60)):
        batch, queries, keys = draw.randint(1, 3), draw.choice([1, 5, 6]), draw.choice([1, 5, 6])
        options = {"causal": draw.random() < 0.5, "window_size": draw.choices([-1, -1, 0, 3, 4, 5], k=2)}
        q, (k, v) = torch.randn(batch, queries, 2, 8), torch.randn(2, batch, keys, 1, 8)
        want = torch.stack([reference(*qkv, **options)[0] for qkv in zip(q, k, v, strict=True)])
        torch.testing.assert_close(flash_attn_func(q, k, v, **options), want.float())
    assert {block.causal for block in blocks} == {False, True}


def test_packed_rows_of_any_lengths_need_one_execution_plan():
    shapes, draw = set(), random.Random(0)
    for _ in range(10):
        spans = Spans.causal([draw.randint(1, 40000) for _ in range(4)])
        shapes |= {block[2:] for block in plan.make_plan(spans.lo, spans.hi, spans.keys, 4096, False).blocks}
    assert shapes == {(4096, 4096, False, 1)}


@pytest.mark.parametrize(("length", "whole"), [(512, False), (2048, True), (3001, False), (30001, True)])
def test_by_default_only_a_length_that_repays_it_gets_its_own_plan(length, whole):
    spans = Spans.causal([length])
    assert (plan.make_plan(spans.lo, spans.hi, length, 4096, False).rest_lo is None) == whole


def test_a_plan_is_made_once_for_spans_and_again_if_they_are_overwritten(blocks, monkeypatch):
    made = []
    monkeypatch.setattr(run, "make_plan", lambda *arguments: made.append(1) or plan.make_plan(*arguments))
    qkv, spans = random_inputs(ON_CPU, 300, 300), Spans.causal([10, 290])
    for _ in range(2):
        assert_exact(ON_CPU, *qkv, spans)
    assert len(made) == 1
    spans.lo.copy_(Spans.causal([20, 280]).lo)
    assert_exact(ON_CPU, *qkv, spans)


@pytest.mark.parametrize(
    ("capability", "options", "chosen"),
    [
        ((8, 0), {}, "triton"),
        ((9, 0), {}, "hopper"),
        ((10, 0), {}, "cudnn"),
        ((12, 0), {}, "cudnn"),
        ((10, 0), {"softcap": 30.0}, "triton"),
        ((10, 0), {"dropout": 0.1}, "triton"),
        ((10, 0), {"deterministic": True}, "triton"),
    ],
)
def test_it_is_the_default_from_blackwell_on(monkeypatch, capability, options, chosen):
    monkeypatch.setattr(runtime, "capability", lambda device: capability)
    monkeypatch.setattr(runtime, "is_hopper", lambda device: capability == (9, 0))
    monkeypatch.setattr(runtime, "why_no_triton", lambda device, dtype: None)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(cudnn, "_is_nvidia", lambda device: True)
    monkeypatch.setattr(cudnn, "_pytorch_offers", lambda *_: True)
    assert dispatch.backend_for(128, torch.bfloat16, torch.device("meta"), Options(**options)) == chosen


@gpu
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (72, torch.bfloat16), (256, torch.bfloat16)])
def test_other_head_dims_are_exact_or_refused(blocks, dim, dtype):
    target, spans = ("cudnn", "cuda", dtype), Spans.causal([333], device="cuda")
    qkv = random_inputs(target, 333, 333, dim=dim)
    if cudnn._pytorch_offers(qkv[0].device, dtype, dim, dim):
        assert_exact(target, *qkv, spans)
    else:
        with pytest.raises(NotImplementedError, match=f"keys of dim {dim}"):
            attention(*qkv, spans, backend="cudnn")


@gpu
@pytest.mark.parametrize("make", [Spans.causal, Spans.full])
def test_scores_far_below_zero_give_finite_gradients(blocks, make):
    """A kernel that pads its keys with zeros must not weigh those by exp(0 - lse)."""
    q, k, v = (t.requires_grad_() for t in random_inputs(ON_GPU, 333, 333))
    out = attention(q + 5, k - 5, v, make([333], device="cuda"), backend="cudnn")
    assert all(t.isfinite().all() for t in torch.autograd.grad(out, (q, k, v), torch.randn_like(out)))


@gpu
def test_only_the_first_call_on_spans_waits_and_a_cuda_graph_never_does(blocks):
    qkv, spans = random_inputs(ON_GPU, 340, 340), Spans.causal([40, 300], device="cuda")
    want = attention(*(t.requires_grad_() for t in qkv), spans, backend="cudnn")
    with no_host_sync():
        attention(*qkv, spans, backend="cudnn").sum().backward()
    graph, cu = torch.cuda.CUDAGraph(), torch.tensor([0, 100, 340], device="cuda")
    with torch.no_grad(), torch.cuda.graph(graph):
        got = attention(*qkv, Spans.from_cu_seqlens(cu, cu), backend="cudnn")
    cu[1] = 40
    graph.replay()
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)
