"""What only a GPU can show: long sequences, huge offsets, and a host that never waits."""

import subprocess
import sys

import pytest
import torch

from longctx_kernels import Spans, attention
from tests.kernels.oracle import GPU_TARGETS, assert_exact, gpu, needs_hopper, plain_attention, random_inputs
from tests.probes import attention_forwards, no_host_sync

every_gpu_backend = pytest.mark.parametrize("target", GPU_TARGETS)


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@gpu
@needs_hopper
def test_hopper_is_the_default():
    with attention_forwards() as forwards:
        attention(*random_inputs(("hopper", "cuda", torch.bfloat16), 9, 9), Spans.causal([9], device="cuda"))
    assert forwards == ["hopper"]


@every_gpu_backend
@pytest.mark.parametrize("window", [None, 1000])
def test_many_tiles(target, window):
    lengths = [3001, 1025, 64, 900]
    assert_exact(target, *random_inputs(target, 4990, 4990), Spans.causal(lengths, window=window, device="cuda"))


@every_gpu_backend
def test_the_end_of_128k_tokens(target):
    tokens, last = 131072, 200
    q, k, v = (t.requires_grad_() for t in random_inputs(target, tokens, tokens))
    spans = Spans.causal([tokens], device="cuda")
    d_out = torch.randn_like(q[-last:])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attention(q, k, v, spans, backend=target[0])[-last:]
    got = [out, *torch.autograd.grad(out, (q, k, v), d_out)]
    assert torch.cuda.max_memory_allocated() - before < 7 * q.nbytes

    exact = [t.detach().double().requires_grad_() for t in (q, k, v)]
    out = plain_attention(exact[0][-last:], *exact[1:], spans.lo[-last:], spans.hi[-last:])[0]
    for a, b in zip(got, [out, *torch.autograd.grad(out, exact, d_out.double())], strict=True):
        assert relative_error(a, b) < 5e-3


@every_gpu_backend
@pytest.mark.xdist_group("most_of_the_memory")
def test_offsets_past_2_to_the_31(target):
    """Every tensor, and the float32 sum of dQ, has more than 2^31 elements."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    heads, document = 16, 300
    documents = 2**31 // (heads * 128 * document) + 2
    x = torch.randn(documents * document, heads, 128, device="cuda", dtype=target[2])
    leaves = [x.detach().requires_grad_() for _ in range(3)]
    out = attention(*leaves, Spans.causal([document] * documents, device="cuda"), scale=0.01, backend=target[0])
    got = [t[-document:].detach().clone() for t in (out, *torch.autograd.grad(out, leaves, x))]

    exact = [x[-document:].double().requires_grad_() for _ in range(3)]
    spans = Spans.causal([document], device="cuda")
    out = plain_attention(*exact, spans.lo, spans.hi, scale=0.01)[0]
    del x, leaves
    torch.cuda.empty_cache()
    for a, b in zip(got, [out, *torch.autograd.grad(out, exact, exact[0].detach())], strict=True):
        assert relative_error(a, b) < 1e-2


@every_gpu_backend
def test_new_lengths_neither_compile_nor_wait(target, monkeypatch):
    import triton

    def step(tokens):
        leaves = [t.requires_grad_() for t in random_inputs(target, tokens, tokens)]
        cu = torch.arange(2, device="cuda") * tokens
        for spans in (Spans.causal([tokens], device="cuda"), Spans.from_cu_seqlens(cu, cu)):
            attention(*leaves, spans, backend=target[0]).square().sum().backward()

    step(100)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    with no_host_sync():
        for tokens in (1, 16, 128, *range(17, 5000, 106)):
            step(tokens)
    assert compiled == []


@every_gpu_backend
def test_while_another_process_takes_turns_on_the_gpu(target):
    leaves = [t.requires_grad_() for t in random_inputs(target, 8192, 8192, heads=32, kv_heads=8)]
    spans = Spans.causal([8192], device="cuda")

    def results():
        out = attention(*leaves, spans, backend=target[0])
        return [out, *torch.autograd.grad(out, leaves, leaves[0])]

    alone = results()
    busy = (
        "import torch; x = torch.ones(4096, 4096).cuda(); print((x @ x)[0, 0], flush=True)\nwhile (x @ x).any(): pass"
    )
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for _ in range(50):
                out, dq, dk, dv = results()
                assert all(map(torch.equal, (out, dk, dv), (alone[0], *alone[2:])))
                assert relative_error(dq, alone[1]) < 1e-3  # its parts are added in any order
        finally:
            rival.kill()


@gpu
def test_deterministic_gives_the_same_bits():
    leaves = [t.requires_grad_() for t in random_inputs((None, "cuda", torch.bfloat16), 8192, 8192)]
    spans = Spans.causal([8192], device="cuda")
    runs = [torch.autograd.grad(attention(*leaves, spans, deterministic=True), leaves, leaves[0]) for _ in range(2)]
    assert all(map(torch.equal, *runs))
