"""Attention by its definition, and the rule that every backend is held to."""

import pytest
import torch

from longctx_kernels import attention
from longctx_kernels.runtime import HAS_TRITON, INTERPRETED

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
gpu = pytest.mark.gpu
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or H200")
needs_interpreter = pytest.mark.skipif(not (HAS_TRITON and INTERPRETED), reason="needs Triton's interpreter")


def target(backend, device, dtype, *marks):
    return pytest.param((backend, device, dtype), id=f"{backend}-{device}-{str(dtype)[6:]}", marks=marks)


def wide_target(dim):
    """The hopper backend has other kernels above head dims 128 and 256. `random_inputs` then defaults to `dim`."""
    return pytest.param(("hopper", "cuda", torch.bfloat16, dim), id=f"hopper-dim-{dim}", marks=[gpu, needs_hopper])


HOPPER = [target("hopper", "cuda", dtype, gpu, needs_hopper) for dtype in (torch.bfloat16, torch.float16)]
PORTABLE = [
    *(target("torch", "cpu", dtype) for dtype in (torch.float32, torch.bfloat16)),
    target("triton", "cpu", torch.float16, needs_interpreter),
    *(target("triton", "cuda", dtype, gpu) for dtype in (torch.bfloat16, torch.float32)),
]
WIDE_HOPPER = [wide_target(256), wide_target(512)]
TARGETS = [*PORTABLE, *HOPPER]
GPU_TARGETS = [target("triton", "cuda", torch.bfloat16, gpu), HOPPER[0]]


def plain_attention(q, k, v, lo, hi, scale=None, softcap=None, sinks=None, indices=None, block_size=1):
    group = q.shape[1] // k.shape[1]
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(group, 1)) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    key = torch.arange(len(k), device=q.device)
    seen = (key >= lo[:, None]) & (key < hi[:, None])
    if indices is not None:
        seen &= (indices[:, :, None] == key // block_size).any(1)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1).to(q.dtype)], 2)
    blind = (scores == -torch.inf).all(2, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(2).masked_fill(blind, 0)[:, :, : len(k)]
    out = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(group, 1))
    return out, scores.logsumexp(2).masked_fill(blind[:, :, 0], -torch.inf)


def head_dim(target):
    return target[3] if len(target) > 3 else 128 if target[1] == "cuda" else 32


def random_inputs(target, tokens, keys, heads=4, kv_heads=2, dim=None, value_dim=None):
    device, dtype, dim = target[1], target[2], dim or head_dim(target)
    shapes = (tokens, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def assert_exact(target, q, k, v, spans, *, sinks=None, through_lse=False, deterministic=False, **options):
    """Against float64, each result errs at most twice as much as plain PyTorch in the same dtype."""
    d_out = torch.randn(len(q), q.shape[1], v.shape[2], device=q.device, dtype=q.dtype)
    d_lse = torch.randn(q.shape[1], len(q), device=q.device, dtype=q.dtype)

    def results(function, dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in (q, k, v, sinks) if t is not None]
        out, lse = function(*leaves[:3], sinks=leaves[3] if sinks is not None else None)
        outputs = {out: d_out.to(dtype)} | ({lse: d_lse.to(lse.dtype)} if through_lse else {})
        return [out, lse, *torch.autograd.grad(list(outputs), leaves, list(outputs.values()))]

    def plain(*qkv, sinks):
        return plain_attention(*qkv, spans.lo, spans.hi, sinks=sinks, **options)

    def ours(*qkv, sinks):
        settings = {"deterministic": deterministic, "backend": target[0]}
        return attention(*qkv, spans, sinks=sinks, return_lse=True, **settings, **options)

    if q.is_cuda:  # whatever a kernel forgets to write then shows as NaN
        poison = [torch.full((size,), torch.nan, device="cuda") for size in (2**23, *[2**17] * 16)]
        del poison
    everything = results(plain, torch.float64), results(plain, q.dtype), results(ours, q.dtype)
    for name, exact, baseline, got in zip(["out", "lse", "dq", "dk", "dv", "dsinks"], *everything, strict=False):
        assert got.shape == exact.shape, name
        finite = exact.isfinite()
        assert torch.equal(got[~finite].double(), exact[~finite]), name
        error, allowed = ((t[finite].double() - exact[finite]).norm().item() for t in (got, baseline))
        # dq and dk come from a difference against the rounded `out`. With a key or two a row, plain PyTorch's
        # cancels almost exactly, and FlashAttention's only to one rounding.
        float32_error = 1e-6 * max(1, v.shape[2] / 256) * exact.numel() ** 0.5  # of a sum over the dims
        one_rounding = torch.finfo(q.dtype).eps * exact[finite].norm().item() + float32_error
        floor = one_rounding if (spans.hi - spans.lo).max() <= 2 else 0
        floor += 4 * one_rounding if name == "dsinks" else 0  # too few numbers for errors to average out
        assert error <= 2 * allowed + floor, f"{name}: error {error:.3g}, plain PyTorch's {allowed:.3g}"
