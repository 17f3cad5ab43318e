"""Attention over selected keys, on both of a GPU's paths: masking tiles and gathering."""

import pytest
import torch

from longctx_kernels import Spans, attention
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options
from tests.kernels.oracle import (
    GPU_TARGETS,
    HOPPER,
    PORTABLE,
    assert_exact,
    gpu,
    needs_interpreter,
    random_inputs,
    target,
    wide_target,
)

TARGETS = [PORTABLE[0], *PORTABLE[2:], HOPPER[0], wide_target(256)]
every_backend = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def gathering(monkeypatch):
    """Spans of more than 128 blocks gather, in several chunks."""
    settings = pytest.importorskip("longctx_kernels.attention.sparse.settings")
    monkeypatch.setattr(settings, "BREAK_EVEN", 0)
    monkeypatch.setattr(settings, "CHUNK", 100 if torch.cuda.is_available() else 8)


def random_indices(spans, count, block_size):
    """Blocks around each span, with repeats and some that are out of range."""
    first, end = spans.lo[:, None] // block_size - 2, spans.hi[:, None] // block_size + 2
    return first + (torch.rand(len(first), count, device=first.device) * (end - first)).long()


@every_backend
@pytest.mark.parametrize("block_size", [1, 4, pytest.param(6, marks=pytest.mark.slow), 32])
def test_packed_documents_mask_tiles(target, block_size):
    spans = Spans.causal([3, 150, 1, 46], device=target[1])
    indices = random_indices(spans, 24 // min(block_size, 8), block_size)
    assert_exact(target, *random_inputs(target, 200, 200, 2, 1), spans, indices=indices, block_size=block_size)


@every_backend
@pytest.mark.parametrize(
    ("block_size", "heads", "kv_heads"),
    [(4, 2, 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 2, 2), (2, 18, 1)])],
)
def test_wide_spans_gather_beside_narrow_ones(target, block_size, heads, kv_heads, gathering):
    """The spans overlap, the keys wrap around the ring of bits, and the last block is incomplete."""
    reach = 128 * block_size
    lo = torch.tensor([0] * 12 + [5] * 4 + [reach // 2] * 4 + [reach + 40] * 6 + [2 * reach - 3] * 4)
    hi = torch.cat([reach - 9 + 3 * torch.arange(20), 2 * reach + 13 * torch.arange(10)])
    if target[1] == "cuda":
        lo, hi = lo.repeat_interleave(11), hi.repeat_interleave(11)
    spans = Spans(lo.to(target[1]), hi.to(target[1]), int(hi[-1]))
    indices = random_indices(spans, 37, block_size)
    if target[:2] == ("triton", "cpu"):  # the interpreter takes long over each block that any query selects
        indices -= indices % 16
    indices[:, 0], indices[7] = (spans.hi - 1) // block_size, -1
    q, k, v = random_inputs(target, len(lo), spans.keys, heads, kv_heads)
    assert_exact(target, q, k, v, spans, indices=indices, block_size=block_size, through_lse=True)


@every_backend
def test_softcap_sinks_and_values_of_another_dim(target, gathering):
    spans = Spans.from_cu_seqlens(*torch.tensor([[0, 9], [0, 131]], device=target[1]))
    dims = (192, 128) if target[1] == "cuda" else (24, 16)
    q, k, v = random_inputs(target, 9, 131, 2, 2, *dims)
    assert_exact(
        target, q, k, v, spans, indices=random_indices(spans, 40, 1) // 16 * 16, softcap=2.0, sinks=q[0, :, 0].clone()
    )


@pytest.mark.parametrize(
    "target", [target("triton", "cpu", torch.float32, needs_interpreter), target("triton", "cuda", torch.float32, gpu)]
)
def test_dropout_has_one_mask_on_every_path(target, gathering):
    spans = Spans.from_cu_seqlens(*torch.tensor([[0, 6], [0, 131]], device=target[1]))
    indices = torch.rand(6, 9, device=target[1]).argsort(1)[:, :6].int() * 16
    qkv = [x.requires_grad_() for x in random_inputs(target, 6, 131, 2, 1, 16)]

    def results(backend):
        torch.manual_seed(1)
        call = AttentionCall.checked(*qkv, spans, Options(dropout=0.3, backend=backend)).selecting(indices, 1)
        out, _ = call.run()
        return out, *torch.autograd.grad(out, qkv, qkv[0].detach())

    torch.testing.assert_close(results("triton"), results("torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_long_document_is_exact_and_repeatable(target):
    """With the default division between the paths, against the `torch` backend in float32."""
    spans = Spans.causal([700, 9001, 300], device="cuda")
    indices = random_indices(spans, 33, 4)
    *qkv, d_out = (torch.randn(spans.keys, heads, 256, device="cuda").bfloat16() for heads in (16, 2, 2, 16))

    def results(dtype, **options):
        leaves = [x.to(dtype).requires_grad_() for x in qkv]
        out = attention(*leaves, spans, indices=indices, block_size=4, **options)
        return out, *torch.autograd.grad(out, leaves, d_out.to(dtype))

    first, second = (results(torch.bfloat16, deterministic=True, backend=target[0]) for _ in range(2))
    for got, again, want in zip(first, second, results(torch.float32, backend="torch"), strict=True):
        assert torch.equal(got, again)
        assert (got - want).norm() < 6e-3 * want.norm()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": torch.zeros(5, 2)}, ValueError, "int32 or int64"),
        ({"indices": torch.zeros(4, 2).long()}, ValueError, r"must be \[5, count\]"),
        ({"indices": torch.zeros(5, 2).long(), "block_size": 0}, ValueError, "block_size"),
        ({"indices": torch.zeros(5, 2).long(), "fp8": True}, NotImplementedError, "FP8"),
    ],
)
def test_bad_selections_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        attention(*torch.randn(3, 5, 1, 8), Spans.causal([5]), **options)


def test_no_indices_at_all_give_zeros():
    assert not attention(*torch.randn(3, 5, 1, 8), Spans.causal([5]), indices=torch.zeros(5, 0).long()).any()
