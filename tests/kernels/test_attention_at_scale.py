"""What only a GPU can show: long sequences, huge offsets, and a host that never waits."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from longctx_kernels import Spans, attention
from tests.kernels.oracle import (
    GPU_TARGETS,
    WIDE_HOPPER,
    assert_exact,
    gpu,
    head_dim,
    needs_hopper,
    plain_attention,
    random_inputs,
)
from tests.probes import attention_forwards, no_host_sync

every_gpu_backend = pytest.mark.parametrize("target", [*GPU_TARGETS, *WIDE_HOPPER])


@pytest.fixture(autouse=True)
def _give_memory_back():
    """These tests take gigabytes, which other workers need too."""
    yield
    torch.cuda.empty_cache()


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@gpu
@needs_hopper
@pytest.mark.parametrize("dim", [128, 512])
def test_hopper_is_the_default(dim):
    with attention_forwards() as forwards:
        attention(*random_inputs(("hopper", "cuda", torch.bfloat16), 9, 9, dim=dim), Spans.causal([9], device="cuda"))
    assert forwards == ["hopper"]


@every_gpu_backend
@pytest.mark.parametrize("window", [None, 1000])
def test_many_tiles(target, window):
    lengths = [3001, 1025, 64, 900]
    assert_exact(target, *random_inputs(target, 4990, 4990), Spans.causal(lengths, window=window, device="cuda"))


@every_gpu_backend
@pytest.mark.xdist_group("most_of_the_memory")
def test_the_end_of_128k_tokens(target):
    tokens, last = 131072, 200
    q, k, v = (t.requires_grad_() for t in random_inputs(target, tokens, tokens))
    spans = Spans.causal([tokens], device="cuda")
    d_out = torch.randn_like(q[-last:])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attention(q, k, v, spans, backend=target[0])[-last:]
    got = [out, *torch.autograd.grad(out, (q, k, v), d_out)]
    assert torch.cuda.max_memory_allocated() - before < (7.1 if head_dim(target) > 256 else 7) * q.nbytes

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
    heads, dim, document = 16, head_dim(target), 300
    documents = 2**31 // (heads * dim * document) + 2
    x = torch.randn(documents * document, heads, dim, device="cuda", dtype=target[2])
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
def test_views_of_a_fused_projection_whose_offsets_pass_2_to_the_31(target):
    tokens, last = 100_000, 300
    fused = torch.empty(tokens, 176 * 128 // head_dim(target), head_dim(target), device="cuda", dtype=target[2])
    q, k, v, d_out = fused[:, :12].normal_().split([4, 2, 2, 4], 1)
    assert (tokens - last) * q.stride(0) > 2**31
    leaves = [t.detach().requires_grad_() for t in (q, k, v)]
    out = attention(*leaves, Spans.causal([last] * 332 + [100, last], device="cuda"), backend=target[0])
    got = [out, *torch.autograd.grad(out, leaves, d_out)]

    exact, spans = [t[-last:].double().requires_grad_() for t in (q, k, v)], Spans.causal([last], device="cuda")
    out = plain_attention(*exact, spans.lo, spans.hi)[0]
    for a, b in zip(got, [out, *torch.autograd.grad(out, exact, d_out[-last:].double())], strict=True):
        assert relative_error(a[-last:], b) < 5e-3


@every_gpu_backend
@pytest.mark.xdist_group("most_of_the_memory")
def test_more_than_65535_sequences(target):
    sequences, length = 70_000, 3
    leaves = [t.requires_grad_() for t in random_inputs(target, sequences * length, sequences * length)]
    cu = torch.arange(sequences + 1, device="cuda") * length
    out = attention(*leaves, Spans.from_cu_seqlens(cu, cu), backend=target[0])
    d_out = torch.randn_like(out)
    got = [out, *torch.autograd.grad(out, leaves, d_out)]

    exact = [t.detach().double().requires_grad_() for t in leaves]
    batched = (t.unflatten(0, (sequences, length)).transpose(1, 2) for t in exact)
    out = scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)
    for a, b in zip(got, [out, *torch.autograd.grad(out, exact, d_out.double())], strict=True):
        assert relative_error(a, b) < 6e-3


@every_gpu_backend
def test_on_a_side_stream_and_in_a_cuda_graph(target):
    inputs, cu = random_inputs(target, 3000, 3000), torch.tensor([0, 2000, 3000], device="cuda")

    def step():
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = attention(*leaves, Spans.from_cu_seqlens(cu, cu), backend=target[0])
        return [out.detach(), *torch.autograd.grad(out, leaves, inputs[0])]

    def new_inputs(boundary):
        for tensor in inputs:
            tensor.normal_()
        cu[1:2].fill_(boundary)

    def assert_same(got):
        torch.cuda.synchronize()
        assert all(relative_error(a, b.double()) < 1e-3 for a, b in zip(got, step(), strict=True))

    step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would get ahead, and read the old inputs
        new_inputs(700)
        got = step()
    assert_same(got)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    for boundary in (1, 2500):
        new_inputs(boundary)
        graph.replay()
        assert_same(got)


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
                out, *gradients = results()
                assert torch.equal(out, alone[0])
                # Their parts are added in any order.
                assert all(relative_error(a, b) < 2e-4 for a, b in zip(gradients, alone[1:], strict=True))
        finally:
            rival.kill()


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("dim", "by_argument"), [(64, True), (128, True), (128, False), (256, True), (512, True)])
def test_deterministic_gives_the_same_bits(target, dim, by_argument):
    leaves = [t.requires_grad_() for t in random_inputs(target, 30000, 30000, dim=dim)]
    spans = Spans.causal([23000, 7000], device="cuda")

    def results():
        out = attention(*leaves, spans, deterministic=by_argument, backend=target[0])
        return [out, *torch.autograd.grad(out, leaves, leaves[0])]

    torch.use_deterministic_algorithms(not by_argument)
    try:
        first = results()
        assert all(all(map(torch.equal, results(), first)) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
