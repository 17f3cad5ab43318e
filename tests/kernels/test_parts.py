import itertools

import pytest
import torch

from longctx_kernels import Spans
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.parts import BackwardParts, ForwardParts, add_to_sum
from tests.kernels.oracle import TARGETS, plain_attention, random_inputs


@pytest.mark.parametrize("target", TARGETS)
def test_keys_in_parts_give_the_whole_attention(target):
    backend, device, dtype = target
    q, k, v = random_inputs(target, 150, 140, heads=6)
    spans = Spans.from_cu_seqlens(*(torch.tensor(cu, device=device) for cu in ([0, 90, 150], [0, 80, 140])))
    calls, options = [], Options(backend=backend)
    for first, end in itertools.pairwise([0, 30, 100, 140]):
        lo, hi = ((bound - first).clamp(0, end - first) for bound in (spans.lo, spans.hi))
        calls.append(AttentionCall.checked(q, k[first:end], v[first:end], Spans(lo, hi, end - first), options))
    forward = ForwardParts(q, v.shape[2])
    for call in calls:
        forward.add(call)
    out, lse = forward.result()
    backward = BackwardParts(calls[0], out, lse, q, None)
    dk, dv = map(torch.cat, zip(*map(backward.add, calls), strict=True))

    exact = [t.double().requires_grad_() for t in (q, k, v)]
    want, want_lse = plain_attention(*exact, spans.lo, spans.hi)
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-5, rtol=1e-5)
    got = out, backward.query_gradient(), dk, dv
    for a, b in zip(got, [want, *torch.autograd.grad(want, exact, q.double())], strict=True):
        assert (a - b).norm() <= max(torch.finfo(dtype).eps, 1e-6) * b.norm()


@pytest.mark.parametrize("target", TARGETS)
def test_a_part_is_added_to_its_own_stretch_of_a_sum(target):
    _, device, dtype = target
    sums, part = torch.randn(9000, device=device), torch.randn(3, 1501, device=device).to(dtype).T
    want = sums.clone()
    want[7:4510] += part.flatten()
    add_to_sum(sums[7:4510], part)
    assert torch.equal(sums, want)
