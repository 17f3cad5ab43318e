import random

import pytest
import torch

from longctx_kernels import Spans, attention
from tests.kernels.oracle import (
    PORTABLE,
    TARGETS,
    assert_exact,
    gpu,
    needs_interpreter,
    plain_attention,
    random_inputs,
    target,
)

every_backend = pytest.mark.parametrize("target", TARGETS)


def cumulative(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0)


@every_backend
@pytest.mark.parametrize("length", [1, 2, 127, 128, 129, 192, 385])
def test_any_length(target, length):
    assert_exact(target, *random_inputs(target, length, length), Spans.causal([length], device=target[1]))


@every_backend
@pytest.mark.parametrize("window", [None, 1, 5, 200])
def test_packed_documents_and_windows(target, window):
    lengths = [0, 300, 1, 0, 77, 2, 0]
    spans = Spans.causal(lengths, window=window, device=target[1])
    assert_exact(target, *random_inputs(target, 380, 380), spans)


@every_backend
def test_both_directions(target):
    assert_exact(target, *random_inputs(target, 330, 330), Spans.full([260, 70], device=target[1]), scale=0.3)


@every_backend
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (7, 1), (9, 3)])
def test_grouped_heads(target, heads, kv_heads):
    spans = Spans.causal([140], device=target[1])
    assert_exact(target, *random_inputs(target, 140, 140, heads, kv_heads), spans)


@every_backend
def test_rows_and_whole_tiles_that_see_nothing(target):
    cu_q, cu_k = cumulative([300, 0, 140, 20], target[1]), cumulative([10, 300, 0, 150], target[1])
    spans = Spans.from_cu_seqlens(cu_q, cu_k)
    q, k, v = random_inputs(target, 460, 460)
    assert_exact(target, q, k, v, spans)
    out, lse = attention(q, k, v, spans, return_lse=True, backend=target[0])
    assert not out[:290].any()
    assert (lse[:, :290] == -torch.inf).all()


@every_backend
@pytest.mark.parametrize(("tokens", "keys"), [(0, 0), (0, 5), (5, 0)])
def test_no_queries_or_no_keys(target, tokens, keys):
    q, k, v = (t.requires_grad_() for t in random_inputs(target, tokens, keys))
    nothing = torch.zeros(tokens, dtype=torch.int32, device=target[1])
    out = attention(q, k, v, Spans(nothing, nothing, keys), backend=target[0])
    out.sum().backward()
    assert out.shape == q.shape
    assert not any(t.any() for t in (out, q.grad, k.grad, v.grad))


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_random_spans(target, seed):
    draw = random.Random(seed)
    largest = 1500 if target[0] == "torch" or target[1] == "cuda" else 300
    tokens, keys = draw.randint(1, largest), draw.randint(1, largest)
    a, b = ((torch.rand(tokens) ** draw.choice([0.2, 1, 5]) * (keys + 1)).int().sort().values for _ in range(2))
    spans = Spans(torch.minimum(a, b).to(target[1]), torch.maximum(a, b).to(target[1]), keys)
    assert_exact(target, *random_inputs(target, tokens, keys), spans)


def fused(t):
    return torch.cat([t, t, t], 1)[:, t.shape[1] : 2 * t.shape[1]]


def unaligned(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


LAYOUTS = {
    "fused": fused,
    "heads_first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "dims_first": lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
    "expanded": lambda t: t[:, :1].expand_as(t),
    "unaligned": unaligned,
}


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout):
    q, k, v = map(LAYOUTS[layout], random_inputs(target, 150, 150))
    assert_exact(target, q, k, v, Spans.causal([150], device=target[1]))


@every_backend
def test_a_gradient_with_zero_strides(target):
    leaves = [t.requires_grad_() for t in random_inputs(target, 70, 70)]
    out = attention(*leaves, Spans.causal([70], device=target[1]), backend=target[0])
    dense = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), dense)


@every_backend
def test_every_score_far_below_zero(target):
    q, k, v = random_inputs(target, 150, 150)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 0] = 256, -256
    leaves = [t.requires_grad_() for t in (q, k, v)]
    out = attention(*leaves, Spans.causal([150], device=target[1]), scale=1.0, backend=target[0])
    means = v.double().cumsum(0) / torch.arange(1, 151, device=v.device)[:, None, None]
    torch.testing.assert_close(out.double(), means.repeat_interleave(2, 1), atol=2e-2, rtol=0)
    gradients = torch.autograd.grad(out.sum(), leaves)
    assert all(gradient.isfinite().all() for gradient in gradients)
    torch.testing.assert_close(
        gradients[2].double(), 2 * torch.autograd.grad(means.sum(), v)[0].double(), atol=0, rtol=0.03
    )


@every_backend
def test_gradient_through_the_lse(target):
    spans = Spans.causal([100, 90], device=target[1])
    assert_exact(target, *random_inputs(target, 190, 190), spans, through_lse=True)


@every_backend
def test_sinks(target):
    spans = Spans.from_cu_seqlens(cumulative([100, 50], target[1]), cumulative([90, 60], target[1]))
    q, k, v = random_inputs(target, 150, 150, heads=16, kv_heads=8)
    assert_exact(target, q, k, v, spans, sinks=torch.randn(16).to(q), through_lse=True)


@pytest.mark.parametrize("target", PORTABLE)
@pytest.mark.parametrize("softcap", [2.0, 50.0])
def test_softcap(target, softcap):
    assert_exact(target, *random_inputs(target, 150, 150), Spans.causal([150], device=target[1]), softcap=softcap)


@pytest.mark.parametrize(
    "target",
    [
        *PORTABLE,
        target("torch", "cpu", torch.float16),
        target("torch", "cuda", torch.bfloat16, gpu),
        target("triton", "cpu", torch.float32, needs_interpreter),
        target("triton", "cuda", torch.float16, gpu),
    ],
)
@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (64, 64), (80, 80), (192, 128), (256, 256)])
def test_head_dims(target, dim, value_dim):
    kv_heads = 2 if target[1] == "cuda" else 1  # the interpreter takes long over wide heads
    q, k, v = random_inputs(target, 140, 140, 2 * kv_heads, kv_heads, dim, value_dim)
    assert_exact(target, q, k, v, Spans.causal([140], device=target[1]))


def test_autocast_does_not_reach_inside():
    q, k, v = random_inputs(("torch", "cpu", torch.float32), 40, 40)
    spans = Spans.causal([40])
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v, spans)
    torch.testing.assert_close(out, plain_attention(q, k, v, spans.lo, spans.hi)[0])
