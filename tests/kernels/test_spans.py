import itertools
import random

import pytest
import torch

from longctx_kernels import Spans, attention
from longctx_kernels.attention.spans import queries_of_keys


def as_mask(lo, hi, columns):
    column = torch.arange(columns)
    return (column >= lo[:, None]) & (column < hi[:, None])


def test_causal_window_counts_the_query():
    spans = Spans.causal([3, 2], window=2)
    assert (spans.lo.tolist(), spans.hi.tolist(), spans.keys) == ([0, 0, 1, 3, 3], [1, 2, 3, 4, 5], 5)


def test_full():
    spans = Spans.full([2, 0, 1])
    assert (spans.lo.tolist(), spans.hi.tolist()) == ([0, 0, 2], [2, 2, 3])


@pytest.mark.parametrize("seed", range(20))
def test_cu_seqlens_align_to_the_bottom_right_and_transpose(seed):
    draw = random.Random(seed)
    sizes = [(draw.randint(0, 6), draw.randint(0, 6)) for _ in range(5)]
    causal, window = draw.random() < 0.5, draw.choice([None, 1, 3])
    blocks = []
    for queries, keys in sizes:
        behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
        blocks.append(((behind >= 0) | (not causal)) & (behind.abs() < (window or 99)))
    expected = torch.block_diag(*blocks)
    cu_q, cu_k = (torch.tensor([0, *itertools.accumulate(side)]) for side in zip(*sizes, strict=True))
    spans = Spans.from_cu_seqlens(cu_q, cu_k, causal=causal, window=window)
    assert torch.equal(as_mask(spans.lo, spans.hi, spans.keys), expected)
    assert torch.equal(as_mask(*queries_of_keys(spans.lo, spans.hi, spans.keys), len(expected)), expected.T)


def test_rows_past_the_last_sequence_are_zero():
    x, cu = torch.randn(6, 1, 4), torch.tensor([0, 4])
    out = attention(x, x, x, Spans.from_cu_seqlens(cu, cu))
    assert out[:4].all()
    assert not out[4:].any()


def test_spans_used_for_inference_can_train_afterwards():
    x, cu = torch.randn(4, 1, 4, requires_grad=True), torch.tensor([0, 4])
    spans = Spans.from_cu_seqlens(cu, cu)
    with torch.inference_mode():
        attention(x, x, x, spans)
    attention(x, x, x, spans).sum().backward()
    assert x.grad.any()


t = torch.tensor


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Spans(t([1, 0]), t([1, 2]), 2), "never decrease"),
        (lambda: Spans(t([0, 0]), t([2, 1]), 2), "never decrease"),
        (lambda: Spans(t([1]), t([0]), 2), "lo <= hi"),
        (lambda: Spans(t([-1]), t([0]), 2), "0 <= lo"),
        (lambda: Spans(t([0]), t([2**32 + 1]), 2), "hi <= keys"),
        (lambda: Spans(t([0.0]), t([1.0]), 2), "int32 or int64"),
        (lambda: Spans(t([0]), t([1, 1]), 2), "one length"),
        (lambda: Spans.causal([3, -1]), "negative"),
        (lambda: Spans.causal([3], window=0), "at least 1"),
        (lambda: Spans.from_cu_seqlens(t([3, 5]), t([3, 5])), "start at 0"),
        (lambda: Spans.from_cu_seqlens(t([0, 5, 3]), t([0, 3, 5])), "never decrease"),
    ],
)
def test_bad_spans_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
