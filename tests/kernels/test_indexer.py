"""`select_keys` against its definition. Small integers make every score exact, and many of them equal."""

import pytest
import torch

from longctx_kernels import Spans, select_keys
from tests.kernels.oracle import gpu, needs_interpreter, target

TARGETS = [
    target("torch", "cpu", torch.float64),
    target("triton", "cpu", torch.float16, needs_interpreter),
    *(target("triton", "cuda", dtype, gpu) for dtype in (torch.bfloat16, torch.float32)),
]


def by_definition(q, k, spans, count, weights=None, gaps=None):
    products = torch.einsum("qhd,kd->qhk", q.double(), k.double()).relu()
    scores = (products if weights is None else products * weights[:, :, None]).sum(1).tolist()
    rows = []
    for query, (lo, hi) in enumerate(zip(spans.lo.tolist(), spans.hi.tolist(), strict=True)):
        gap = range(0) if gaps is None else range(*gaps[query].tolist())
        best = sorted((-scores[query][key], key) for key in range(lo, hi) if key not in gap)[:count]
        rows.append(sorted(key for _, key in best) + [-1] * (count - len(best)))
    return rows


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("weighted", "levels"), [(False, 1), (True, 9)])
def test_the_best_keys_and_of_equal_ones_the_first(target, weighted, levels, monkeypatch):
    monkeypatch.setattr("longctx_kernels.indexer.api.PANEL_QUERIES", 13 if target[1] == "cpu" else 200)
    _, device, dtype = target
    lo = torch.tensor([0] * 10 + [37] * 6 + [150] * 4).repeat_interleave(1 if device == "cpu" else 20)
    hi = torch.tensor([0, 1, 6, 7, 8, 9, 30, 31, 36, 37, 38, 60, 99, 130, 149, 150, 150, 170, 2200, 2301])
    spans = Spans(lo.to(device), hi.repeat_interleave(len(lo) // len(hi)).to(device), 2301)
    q, k = (torch.randint(-levels, levels + 1, shape).to(device, dtype) for shape in ((len(lo), 3, 24), (2301, 24)))
    options = {}
    if weighted:
        starts = spans.lo + torch.randint(-3, 20, lo.shape, device=device)
        options = {"weights": torch.randint(-4, 5, (len(lo), 3), device=device) / 4}
        options["gaps"] = torch.stack([starts, starts + torch.randint(-2, 25, lo.shape, device=device)], 1)
    assert select_keys(q, k, spans, 7, **options).tolist() == by_definition(q, k, spans, 7, **options)


@gpu
@pytest.mark.parametrize(("heads", "dim"), [(16, 256), (64, 128)])
def test_real_shapes_agree_with_float64(heads, dim):
    spans = Spans.from_cu_seqlens(*torch.tensor([[0, 300], [0, 9000]], device="cuda"))
    q, k = torch.randn(300, heads, dim, device="cuda").bfloat16(), torch.randn(9000, dim, device="cuda").bfloat16()
    got, want = select_keys(q, k, spans, 512), select_keys(q.double(), k.double(), spans, 512)
    assert (got != want).any(1).sum() <= 2  # float32 sums may flip a very close choice


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(5, 1, 8)}, r"k \[keys, dim\]"),
        ({"k": torch.zeros(5, 8).double()}, "one floating-point dtype"),
        ({"count": 0}, "at least 1"),
        ({"weights": torch.zeros(5)}, r"weights must be \[5, 2\]"),
        ({"spans": Spans.causal([4])}, "for 4 queries"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"q": torch.zeros(5, 2, 8), "k": torch.zeros(5, 8), "spans": Spans.causal([5]), "count": 2}
    with pytest.raises(ValueError, match=message):
        select_keys(**arguments | changes)
