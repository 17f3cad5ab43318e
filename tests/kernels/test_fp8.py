"""`fp8=True`: the emulation on a CPU and the kernels on a GPU against float64, and against each other."""

import pytest
import torch

from longctx_kernels import Spans, attention
from longctx_kernels.attention import dispatch
from longctx_kernels.attention.contract import Problem
from tests.kernels.oracle import HOPPER, gpu, needs_hopper, plain_attention, random_inputs, target

both = pytest.mark.parametrize("target", [target("torch", "cpu", torch.bfloat16), HOPPER[0]])
on_hopper = pytest.mark.parametrize("target", HOPPER[:1])


def results(q, k, v, spans, d_out, **options):
    """out, dq, dk, dv and lse."""
    leaves = [t.detach().requires_grad_() for t in (q, k, v)]
    if q.dtype == torch.float64:
        out, lse = plain_attention(*leaves, spans.lo, spans.hi, **options)
    else:
        out, lse = attention(*leaves, spans, fp8=True, return_lse=True, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype)), lse.detach()


def errors(got, want):
    return [((a.double() - b).norm() / b.double().norm()).item() for a, b in zip(got[:4], want, strict=False)]


def everything_at_once(device):
    """Documents over many blocks, more keys than queries, and rows that see nothing."""
    cu_q, cu_k = (torch.tensor(cu, device=device) for cu in ([0, 700, 700, 790, 1123], [0, 900, 905, 965, 1298]))
    return Spans.from_cu_seqlens(cu_q, cu_k)


@both
@pytest.mark.parametrize(
    ("dim", "value_dim", "options"), [(64, 64, {}), (128, 128, {}), (256, 256, {"softcap": 5.0}), (192, 128, {})]
)
def test_near_float64(target, dim, value_dim, options):
    spans, qkv = everything_at_once(target[1]), random_inputs(target, 1123, 1298, 4, 2, dim, value_dim)
    d_out = torch.randn(1123, 4, value_dim).to(qkv[0])
    got, want = (results(*inputs, spans, d_out, **options) for inputs in (qkv, [t.double() for t in qkv]))
    assert all(0.008 < error < 0.05 for error in errors(got, want))
    torch.testing.assert_close(got[4].double(), want[4], atol=0.06, rtol=0)


@on_hopper
@pytest.mark.parametrize(
    ("dims", "heads", "options"),
    [
        ((128, 128), 4, {}),
        ((128, 128), 2, {}),
        ((128, 128), 4, {"softcap": 5.0}),
        ((128, 128), 4, {"deterministic": True}),
        ((64, 64), 4, {}),
        ((256, 256), 4, {"softcap": 5.0}),
        ((192, 128), 4, {}),
        ((80, 64), 6, {}),
    ],
)
@pytest.mark.parametrize("window", [None, 700])
def test_the_kernels_round_as_the_emulation_does(target, dims, heads, options, window):
    """Sizes differ from block to block and from head to head, so that a wrong scale shows."""
    spans = Spans.causal([2900, 1, 70, 1129], window, device="cuda")
    qkv = random_inputs(target, 4100, 4100, heads, 2, *dims)
    tensors = [*qkv, torch.randn(4100, heads, dims[1]).to(qkv[0])]
    *qkv, d_out = (t * (0.4 + torch.rand(33, t.shape[1], 1)).repeat_interleave(128, 0)[:4100].to(t) for t in tensors)
    got, want = (results(*qkv, spans, d_out, backend=backend, **options) for backend in ("hopper", "torch"))
    assert max(errors(got, want)) < (0.015 if "softcap" in options else 0.01)  # the GPU's tanh tips some roundings
    torch.testing.assert_close(got[4], want[4], atol=0.02, rtol=0)


@both
@pytest.mark.parametrize("length", [1, 127, 129])
def test_short_lengths(target, length):
    spans, qkv = Spans.causal([length], device=target[1]), random_inputs(target, length, length)
    got, want = (results(*inputs, spans, qkv[0]) for inputs in (qkv, [t.double() for t in qkv]))
    assert all((a - b).norm() < 0.05 * max(b.norm(), want[0].norm()) for a, b in zip(got[:4], want, strict=False))


def last_queries(device, tokens=64, keys=131072):
    cu_q, cu_k = (torch.tensor([0, count], device=device) for count in (tokens, keys))
    return Spans.from_cu_seqlens(cu_q, cu_k)


@both
def test_a_sum_over_128k_keys_does_not_stall(target):
    q, k, v = random_inputs(target, 64, 131072, 2, 1)
    out = attention(torch.zeros_like(q), k, torch.ones_like(v), last_queries(target[1]), fp8=True)
    assert (out - 1).abs().max() < 0.01


@both
@pytest.mark.parametrize("place", [3, 70000, 131000])
def test_one_matching_key_among_128k(target, place):
    q, k, v = random_inputs(target, 64, 131072, 2, 1, dim=128)
    q[:] = k[place] = 2 * k[place]
    out = attention(q, k, v, last_queries(target[1]), fp8=True).float()
    assert ((out - v[place]).norm(dim=2) < 0.05 * v[place].float().norm()).all()


@both
def test_many_small_weights_still_count_beside_a_large_one(target):
    """Half of the weight is on one key. Each other key has less than FP8's range would keep beside it."""
    q, k, v = map(torch.zeros_like, random_inputs(target, 64, 131072, 2, 1, dim=128))
    q[..., 0], k[131000, :, 0], v[:131000] = 1, 11.75, 1
    spans = last_queries(target[1])
    want = plain_attention(q.double(), k.double(), v.double(), spans.lo, spans.hi, scale=1.0)[0]
    torch.testing.assert_close(attention(q, k, v, spans, scale=1.0, fp8=True).double(), want, atol=0.01, rtol=0)


@both
def test_early_keys_that_outscore_all_later_ones(target):
    q, k, v = random_inputs(target, 600, 600, dim=128)
    q[:] = k[5] = 4 * k[5, 0]
    out = attention(q, k, v, Spans.causal([600], device=target[1]), fp8=True)[5:].float()
    want = v[5].repeat_interleave(2, 0).float()
    assert ((out - want).norm(dim=2) < 0.05 * want.norm(dim=1)).all()


@on_hopper
@pytest.mark.parametrize("size", [3, 10, 30, 300])
def test_scores_so_large_that_a_step_of_their_integers_counts(target, size):
    spans, (q, k, v) = Spans.causal([1500], device="cuda"), random_inputs(target, 1500, 1500, dim=128)
    got, want = (results(size * q, size * k, v, spans, q, backend=backend) for backend in ("hopper", "torch"))
    assert errors(got, want)[0] < 0.03
    torch.testing.assert_close(got[4], want[4], atol=0.02, rtol=3e-3)  # a tie in rounding moves a score by 1e-3


@both
@pytest.mark.parametrize("which", range(4))
def test_a_huge_value_leaves_the_neighbouring_documents_alone(target, which):
    spans, qkv = Spans.causal([150, 60, 190], device=target[1]), random_inputs(target, 400, 400)
    tensors = [*qkv, torch.randn_like(qkv[0])]
    before = results(*tensors[:3], spans, tensors[3], deterministic=True)
    tensors[which][[150, 209]] *= 1e4
    after = results(*tensors[:3], spans, tensors[3], deterministic=True)
    others = [*range(150), *range(210, 400)]
    assert all(torch.equal(a[others], b[others]) for a, b in zip(before[:4], after, strict=False))


@both
def test_zeros_give_no_nan(target):
    q, k, v = map(torch.zeros_like, random_inputs(target, 300, 300))
    *zeros, lse = results(q, k, v, Spans.causal([300], device=target[1]), q)
    assert not any(t.any() for t in zeros)
    torch.testing.assert_close(lse.cpu(), torch.arange(1, 301).log().expand(4, -1), atol=1e-4, rtol=0)


@both
@pytest.mark.parametrize("which", range(3))
def test_rounding_does_not_swallow_a_nan(target, which):
    qkv = random_inputs(target, 300, 300)
    qkv[which][200, 0, 0] = torch.nan
    assert attention(*qkv, Spans.causal([300], device=target[1]), fp8=True)[200, 0, 0].isnan()


@both
def test_outliers_cost_at_most_half_of_what_they_do_with_one_scale(target):
    shape, spans = (3, 1024, 2, 128), Spans.full([1024], device=target[1])
    qkv = (torch.randn(shape) + 10 * torch.randn(shape) * (torch.rand(shape) < 0.001)).to(*target[1:])
    scales = qkv.abs().amax((1, 2, 3), keepdim=True).double() / 448
    rounded = (qkv / scales).to(torch.float8_e4m3fn).double() * scales
    exact, per_tensor = (plain_attention(*t, spans.lo, spans.hi)[0] for t in (qkv.double(), rounded))
    assert (attention(*qkv, spans, fp8=True) - exact).norm() < 0.5 * (per_tensor - exact).norm()


@gpu
@needs_hopper
def test_float32_is_refused_on_a_gpu():
    qkv = random_inputs(("hopper", "cuda", torch.float32), 9, 9)
    with pytest.raises(NotImplementedError, match=r"FP8 attention cannot run here.*not float32"):
        attention(*qkv, Spans.causal([9], device="cuda"), fp8=True)


def test_another_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(dispatch.runtime, "why_no_triton", lambda *_: None)
    x = torch.empty(1, 1, 128, device="meta", dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="FP8 attention cannot run here: it needs an H100"):
        dispatch.choose_backend(Problem(x, x, x, x, x, scale=1.0, fp8=True))
