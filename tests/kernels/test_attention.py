import random
import warnings

import pytest
import torch

from longctx_kernels import Spans, attention
from tests.kernels.oracle import (
    GPU_TARGETS,
    HOPPER,
    PORTABLE,
    TARGETS,
    WIDE_HOPPER,
    assert_exact,
    gpu,
    needs_interpreter,
    plain_attention,
    random_inputs,
    target,
)

every_backend = pytest.mark.parametrize("target", [*TARGETS, *WIDE_HOPPER])


def cumulative(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0)


def random_spans(draw, tokens, keys, device):
    a, b = ((torch.rand(tokens) ** draw.choice([0.2, 1, 5]) * (keys + 1)).int().sort().values for _ in range(2))
    return Spans(torch.minimum(a, b).to(device), torch.maximum(a, b).to(device), keys)


@every_backend
@pytest.mark.parametrize("length", [1, 2, 127, 128, 129, 192, 1025])
def test_any_length(target, length):
    heads = (4, 2) if length < 1000 or target[1] == "cuda" else (1, 1)  # the interpreter is slow
    assert_exact(target, *random_inputs(target, length, length, *heads), Spans.causal([length], device=target[1]))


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
    spans = random_spans(draw, tokens, keys, target[1])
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


@every_backend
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


def everything_at_once(target, dim, value_dim, group=2, **options):
    """Documents over many tiles, more keys than queries, rows that see nothing, sinks, and a gradient of the LSE."""
    cu_q, cu_k = cumulative([700, 0, 90, 333], "cuda"), cumulative([900, 5, 60, 333], "cuda")
    q, k, v = random_inputs(target, 1123, 1298, 4 * group, 4, dim, value_dim)
    sinks = torch.randn(4 * group).to(q)
    assert_exact(target, q, k, v, Spans.from_cu_seqlens(cu_q, cu_k), sinks=sinks, through_lse=True, **options)


@pytest.mark.parametrize("target", HOPPER[:1])
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (8, 8),
        (64, 64),
        (80, 80),
        (96, 96),
        (64, 128),
        (192, 128),
        (192, 192),
        (64, 256),
        (256, 64),
        (256, 256),
        (264, 264),
        (320, 320),
        (384, 384),
        (512, 512),
        (512, 40),
        (40, 512),
    ],
)
def test_hoppers_head_dims(target, dim, value_dim):
    everything_at_once(target, dim, value_dim)


@pytest.mark.parametrize("target", HOPPER[:1])
@pytest.mark.parametrize("dim", [64, 128])
def test_hoppers_unmasked_steps_start_and_end_at_either_turn(target, dim):
    """With one head a group, a step is a block of queries. The backward takes the unmasked ones in pairs."""
    for length in range(128, 1025, 32):
        for spans in (Spans.causal([length], 450, device="cuda"), Spans.full([length], device="cuda")):
            assert_exact(target, *random_inputs(target, length, length, 2, 2, dim), spans)


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (256, 256), (512, 448)])
def test_hoppers_softcap_with_an_odd_group(target, dim, value_dim):
    everything_at_once(target, dim, value_dim, group=3, softcap=5.0)


@pytest.mark.parametrize("target", HOPPER[:1])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (128, 64)])
def test_hoppers_deterministic_kernels(target, dim, value_dim):
    everything_at_once(target, dim, value_dim, deterministic=True)


@pytest.mark.parametrize("target", HOPPER[1:])
@pytest.mark.parametrize("dim", [256, 512])
def test_hoppers_wide_heads_in_float16(target, dim):
    everything_at_once(target, dim, dim)


@pytest.fixture
def empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*[Dd]eterministic")
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("target", WIDE_HOPPER[1:])
@pytest.mark.parametrize("rows", [128, 384, 1024, 8192])
def test_hoppers_wide_backward_reads_only_what_it_wrote(target, rows, monkeypatch, empty_tensors_hold_nan):
    """Panels take part of a head, part of a group, or several groups. The scratch buffer starts as NaN."""
    from longctx_kernels.attention.hopper.wide import panels

    monkeypatch.setattr(panels, "MOST_ROWS", rows)
    draw = random.Random(rows)
    for _ in range(8):
        tokens, keys = draw.randint(1, draw.choice([250, 1500])), draw.randint(1, 1500)
        qkv = random_inputs(target, tokens, keys, 12, 4)
        assert_exact(target, *qkv, random_spans(draw, tokens, keys, "cuda"), through_lse=True)
    spans = Spans.causal([128, 1, 700, 255, 300], window=200, device="cuda")
    assert_exact(target, *random_inputs(target, 1384, 1384, 12, 4), spans)


def test_hoppers_panels_cover_whole_groups_in_linear_memory():
    panels = pytest.importorskip("longctx_kernels.attention.hopper.wide.panels")
    draw = random.Random(0)
    for _ in range(500):
        tokens, keys = (round(2 ** draw.uniform(0, 21)) for _ in range(2))
        kv_heads, group = draw.randint(1, 8), draw.randint(1, 9)
        q, k = (
            torch.empty(*shape, 512, dtype=torch.bfloat16, device="meta")
            for shape in ((tokens, kv_heads * group), (keys, kv_heads))
        )
        queries, heads, key_blocks = panels.panel_shape(q, k)
        assert queries % 128 == 0
        assert 128 <= queries * heads <= panels.MOST_ROWS
        assert kv_heads * group % heads == 0
        assert group % heads == 0 or heads % group == 0
        assert keys <= 64 * key_blocks < keys + 256
        row_bytes = 2 * 64 * key_blocks * 2
        assert queries * heads * row_bytes <= max(2 * q.nbytes, 2**28, 128 * row_bytes)


@pytest.mark.parametrize("target", WIDE_HOPPER[1:])
def test_hopper_refuses_fp8_above_head_dim_256(target):
    with pytest.raises(NotImplementedError, match="up to 256, not 512"):
        attention(*random_inputs(target, 9, 9), Spans.causal([9], device="cuda"), fp8=True)


@pytest.mark.parametrize("target", [PORTABLE[0], *GPU_TARGETS, HOPPER[1], WIDE_HOPPER[1]])
@pytest.mark.parametrize("lead", [12, 40, 46, 90, 300])
def test_early_keys_that_outscore_all_later_ones(target, lead):
    """Hopper's forward goes on with the maximum of the last keys, and repeats a job in which that overflows."""
    tokens = 6000 if target[1] == "cuda" else 600
    q, k, v = random_inputs(target, tokens, tokens, heads=8, kv_heads=4)
    q[..., 0], k[..., 0] = 0, 0
    q[torch.rand(tokens, 8) < 0.01, 0] = 4  # in about half of the jobs
    k[[5, 300], :, 0] = lead * q.shape[2] ** 0.5 / 4
    spans = Spans.causal([tokens], window=tokens * 3 // 4, device=target[1])
    out, lse = attention(q, k, v, spans, return_lse=True, backend=target[0])
    exact_out, exact_lse = plain_attention(q.double(), k.double(), v.double(), spans.lo, spans.hi)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-6 * max(1, q.shape[2] / 128))
    assert ((out - exact_out).norm(dim=2) < max(torch.finfo(q.dtype).eps, 1e-4) * exact_out.norm(dim=2)).all()


@every_backend
def test_a_nan_query_spoils_only_its_own_row(target):
    q, k, v = random_inputs(target, 300, 300)
    spans = Spans.causal([300], device=target[1])
    want = attention(q, k, v, spans, backend=target[0])
    q[290, 1], want[290, 1] = torch.nan, torch.nan
    torch.testing.assert_close(attention(q, k, v, spans, backend=target[0]), want, equal_nan=True, atol=4e-3, rtol=0.02)


def test_autocast_does_not_reach_inside():
    q, k, v = random_inputs(("torch", "cpu", torch.float32), 40, 40)
    spans = Spans.causal([40])
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v, spans)
    torch.testing.assert_close(out, plain_attention(q, k, v, spans.lo, spans.hi)[0])
