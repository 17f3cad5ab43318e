"""Attention across ranks against float64 attention in one process."""

import random

import pytest
import torch
import torch.distributed as dist

from longctx.parallel import layout, ring
from longctx.parallel.groups import Groups, ulysses_size
from longctx.parallel.overlap import TRANSFER_SMS
from longctx.parallel.sequence import ShardedSequence
from longctx_kernels import Spans
from longctx_kernels.attention.contract import Options
from tests.kernels.oracle import ON_HOPPER, plain_attention
from tests.parallel.ranks import on_ranks
from tests.probes import attention_forwards


def assert_spread_attention(groups, spans, heads, kv_heads, dims=(8, 8), dtype=torch.float32, **options):
    tokens, device = spans.keys, spans.lo.device
    shapes = (heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1]), (heads, dims[1])
    *qkv, d_out = (torch.randn(tokens, *shape).to(device, dtype) for shape in shapes)
    sinks = [torch.randn(heads).to(device)] if options.pop("sinks", False) else []
    fp8 = options.pop("fp8", False)
    exact = [t.double().requires_grad_() for t in (*qkv, *sinks)]
    out = plain_attention(*exact[:3], spans.lo, spans.hi, sinks=exact[3] if sinks else None, **options)[0]
    want = [out, *torch.autograd.grad(out, exact, d_out.double())]

    sequence = ShardedSequence(tokens, groups, device)
    leaves = [t.requires_grad_() for t in (*map(sequence.local_part, qkv), *sinks)]
    options = Options(**options, fp8=fp8)
    out = sequence.attend(leaves[:3], sequence.local_spans(spans), options, sinks=leaves[3] if sinks else None)
    got = [out, *torch.autograd.grad(out, leaves, sequence.local_part(d_out))]
    if sinks:
        dist.all_reduce(got[4])
    for a, b in zip([*map(sequence.whole, got[:4]), *got[4:]], want, strict=True):
        assert (a - b).norm() <= (0.05 if fp8 else 1e-5 if dtype == torch.float32 else 6e-3) * b.norm() + 1e-5
    assert not fp8 or (sequence.whole(out) - want[0]).norm() > 0.008 * want[0].norm()


def assert_dropout(groups):
    """No one-process mask matches, so the gradient is held to finite differences, and the mask to its statistics."""
    sequence, spans = ShardedSequence(96, groups, "cpu"), Spans.full([96])

    def attend(qkv):
        torch.manual_seed(0)
        return sequence.whole(sequence.attend(qkv, sequence.local_spans(spans), Options(dropout=0.5)))

    qkv, direction = torch.randn(2, 3, 96, 2, 4).double().movedim(2, 0).unbind(1)
    qkv, direction = (sequence.local_part(t).movedim(1, 0) for t in (qkv, direction))
    slope = (torch.autograd.grad(attend(qkv.requires_grad_()).square().sum(), qkv)[0] * direction).sum()
    dist.all_reduce(slope)
    after, before = (attend(qkv + step * direction).square().sum().item() for step in (1e-6, -1e-6))
    assert slope.item() / groups.sequence.size == pytest.approx((after - before) / 2e-6, rel=1e-5)

    one_hot = sequence.local_part(torch.eye(96)[:, None].expand(-1, 2, -1))
    signs = attend((0 * one_hot, 0 * one_hot, one_hot)).transpose(0, 1).flatten(0, 1) * 96 - 1
    assert signs.mean().abs() < 0.04
    for lines in (signs, signs.T):
        assert (lines @ lines.T / lines.shape[1]).triu(1).abs().max() < 0.5


def every_shape(size):
    layout.BLOCK = 4  # so that short sequences are dealt in several rounds
    draw = random.Random(size)
    for heads, kv_heads in ((7, 1), (9, 3), (28, 4), (4, 2)):
        groups = Groups.create(size, kv_heads)
        for tokens in (1, 13, 17):
            assert_spread_attention(groups, Spans.causal([tokens]), heads, kv_heads)
        lengths = [draw.randint(0, 40) for _ in range(5)]
        assert_spread_attention(groups, Spans.causal(lengths, window=draw.choice([None, 1, 4])), heads, kv_heads)
        assert_spread_attention(groups, Spans.full(lengths), heads, kv_heads, dims=(12, 8))
        assert_spread_attention(groups, Spans.causal(lengths), heads, kv_heads, sinks=True, softcap=2.0, scale=0.7)
        assert_spread_attention(groups, Spans.causal(lengths), heads, kv_heads, dims=(32, 32), fp8=True)
    assert_dropout(Groups.create(size, 2))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_any_heads_lengths_and_masks(size):
    on_ranks(size, every_shape, size)


def transfers_and_skips():
    groups, events = Groups.create(3, 1), []

    class Watched(ring.RingTransfer):
        def __init__(self, *args, **kwargs):
            events.append("send")
            super().__init__(*args, **kwargs)

        def wait(self):
            events.append(f"wait after {len(forwards)}")
            return super().wait()

    ring.RingTransfer = Watched
    sequence, x = ShardedSequence(60, groups, "cpu"), torch.randn(20, 1, 4)
    with attention_forwards() as forwards:
        sequence.attend((x, x, x), sequence.local_spans(Spans.causal([60])))
    assert (events, len(forwards)) == (["send", "wait after 1", "send", "wait after 2"], 3)
    with attention_forwards() as forwards:
        sequence.attend((x, x, x), sequence.local_spans(Spans.causal([10] * 6)))
    assert len(forwards) == 1

    calls = []
    spans = sequence.local_spans(Spans.causal([60]))
    sequence.attend((x, x, x), spans, run=lambda call: calls.append(call) or call.run())
    assert [step.sm_margin for step in calls[0].steps()] == [TRANSFER_SMS, TRANSFER_SMS, 0]
    assert [step.sm_margin for step in calls[0].steps(caller_sends=True)] == [TRANSFER_SMS] * 3


def test_the_ring_computes_during_transfers_and_skips_what_it_cannot_see():
    on_ranks(3, transfers_and_skips)


def on_one_gpu(size):
    for ring_size in {1, 2, size}:
        groups = Groups.create(size, 4, ring_size)
        for window in (None, 700):
            spans = Spans.causal([2900, 1, 1100], window=window, device="cuda")
            with attention_forwards() as forwards:
                assert_spread_attention(groups, spans, 8, 4, (128, 128), torch.bfloat16)
            assert set(forwards) == {"hopper" if ON_HOPPER else "triton"}
            if ON_HOPPER:
                assert_spread_attention(groups, spans, 8, 4, (128, 128), torch.bfloat16, fp8=True)
        if ON_HOPPER:
            with attention_forwards() as forwards:
                for dim in (256, 512):
                    assert_spread_attention(groups, spans, 8, 4, (dim, dim), torch.bfloat16)
            assert set(forwards) == {"hopper"}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_share_a_gpu(size):
    on_ranks(size, on_one_gpu, size, gpu=True)


@pytest.mark.parametrize("ring_size", [2, 3, 8])
def test_the_layout_balances_any_mix_of_documents(ring_size):
    lengths = [40000, 25001, 18000, 12345, 9000, 7000, 5000, 4097, 3000, 2500, 2000, 1500, 900, 500, 229]
    spans, dealt = Spans.causal(lengths), layout.zigzag_indices(sum(lengths), ring_size, 1, "cpu")
    assert (dealt.diff() > 0).all()
    assert torch.equal(dealt.flatten().sort().values, torch.arange(dealt.numel()))
    pairs = [sum(int((s.hi - s.lo).sum()) for s in layout.ring_spans(spans, dealt, r)) for r in range(ring_size)]
    assert sum(pairs) == (spans.hi - spans.lo).sum()
    assert max(pairs) < 1.05 * sum(pairs) / ring_size


def test_ulysses_takes_what_the_heads_and_a_node_allow(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert [ulysses_size(size, 48, heads, None) for size, heads in ((8, 8), (8, 4), (16, 16), (3, 3))] == [8, 4, 8, 1]
    for size, ring_size, message in ((5, None, "number of processes"), (4, 3, "must divide"), (4, 1, "2 KV heads")):
        with pytest.raises(ValueError, match=message):
            ulysses_size(size, 8, 2, ring_size)
