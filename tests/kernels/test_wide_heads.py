"""Head dims from 257 to 512 on the portable Triton kernels: in training, in decoding and under flash_attn's names."""

from dataclasses import replace

import pytest
import torch

from longctx_kernels import Spans, flash_attn_func, flash_attn_with_kvcache, runtime
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.merge import merge_into, merge_into_twin
from tests.kernels.oracle import assert_exact, gpu, needs_interpreter, plain_attention, random_inputs, target
from tests.kernels.test_compile import compiled

everywhere = pytest.mark.parametrize(
    "target",
    [
        target("triton", "cpu", torch.float16, needs_interpreter),
        target("triton", "cuda", torch.bfloat16, gpu),
        target("triton", "cuda", torch.float32, gpu, pytest.mark.slow),
    ],
)


@everywhere
@pytest.mark.parametrize(
    ("dims", "window", "options"),
    [((512, 512), None, {}), ((320, 264), 30, {"softcap": 5.0, "through_lse": True})],
)
def test_forward_and_backward(target, dims, window, options):
    lengths = [50, 1, 20] if target[1] == "cpu" else [500, 1, 200]
    qkv = random_inputs(target, sum(lengths), sum(lengths), 2, 1, *dims)
    assert_exact(target, *qkv, Spans.causal(lengths, window, target[1]), **options)


def poisoned(tensor, *args, new_empty=torch.Tensor.new_empty, **kwargs):
    empty = new_empty(tensor, *args, **kwargs)
    return empty.fill_(torch.nan) if empty.is_floating_point() else empty


@everywhere
def test_a_backward_in_many_panels_reads_only_what_it_wrote(target, monkeypatch):
    from longctx_kernels.attention.triton import settings, wide_backward

    tile = 128 if target[1] == "cuda" else 16
    if target[1] == "cpu":
        monkeypatch.setitem(settings.WIDE_BACKWARD, 2, settings.Tiles(tile, tile, 4, 1))
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    monkeypatch.setattr(wide_backward, "PANEL_ROWS", 4 * tile)
    # The first queries see nothing, and no query sees the last keys.
    cu_q, cu_k = (torch.tensor(cu, device=target[1]) * tile // 16 for cu in ([0, 30, 53], [0, 9, 40]))
    spans = Spans.from_cu_seqlens(cu_q, cu_k)
    spans = Spans(spans.lo, spans.hi, 4 * tile)
    dims = (512, 512) if target[1] == "cuda" else (264, 16)
    assert_exact(target, *random_inputs(target, len(spans.lo), spans.keys, 4, 2, *dims), spans)


@everywhere
def test_dropout_and_alibi_match_the_torch_backend(target):
    qkv, spans = random_inputs(target, 40, 40, 2, 1, 512), Spans.causal([40], device=target[1])
    slopes, results = torch.rand(2, 40, device=target[1]) / 9, []
    for backend, dtype in (("triton", target[2]), ("torch", torch.float64)):
        torch.manual_seed(0)
        leaves = [t.detach().to(dtype).requires_grad_() for t in qkv]
        call = AttentionCall.checked(*leaves, spans, Options(dropout=0.3, backend=backend))
        out, _ = replace(call, slopes=slopes, diagonal=spans.hi - 1).run()
        results.append([out, *torch.autograd.grad(out, leaves, qkv[0].to(dtype))])
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() <= max(2 * torch.finfo(target[2]).eps, 1e-5) * want.norm()


@everywhere
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding(target, caplog, queries):
    runtime.say_once.cache_clear()
    keys = 70 if target[1] == "cpu" else 3000
    q, k, v = random_inputs(target, queries, keys, 8, 1, 512)
    hi = torch.arange(keys - queries, keys, device=q.device) + 1
    want = plain_attention(q.double(), k.double(), v.double(), 0 * hi, hi)[0]
    k_cache, v_cache = (t.where(torch.arange(keys, device=q.device)[:, None, None] < keys - queries, 0) for t in (k, v))
    new = k[None, -queries:], v[None, -queries:]
    options = {"cache_seqlens": keys - queries, "causal": True, "num_splits": 2}
    appended = flash_attn_with_kvcache(q[None], k_cache[None], v_cache[None], *new, **options)
    for got in (appended, flash_attn_func(q[None], k[None], v[None], causal=True)):
        assert (got[0] - want).norm() <= max(torch.finfo(q.dtype).eps, 1e-5) * want.norm()
    assert not caplog.messages


@everywhere
def test_the_rings_merge(target):
    _, device, dtype = target
    total, part = torch.randn(2, 37, 3, 512, device=device)
    lses, want = torch.randn(2, 3, 37, device=device), total.clone()
    got_lse = merge_into(total, lses[0], part.to(dtype), lses[1])
    torch.testing.assert_close((got_lse, total), (merge_into_twin(want, lses[0], part.to(dtype), lses[1]), want))


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("triton", ["_forward", "_delta", "_write_weights", "_query_gradient", "_add_key_gradient"]),
        pytest.param("decoding", ["_decode", "_merge", "_append", "_decode"], marks=pytest.mark.slow),
    ],
)
def test_compiles_once_for_all_lengths_and_fits_a_consumer_card(backend, names):
    kernels = compiled("--backend", backend, "--arch", "86", "--dim", "512")
    assert [kernel["kernel"] for kernel in kernels] == names
    assert all(kernel["shared_bytes"] <= 99 * 1024 for kernel in kernels)
