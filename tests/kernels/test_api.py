"""The call itself: its checks, its choice of backend, and its life as a custom op."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from longctx_kernels import Spans, attention, runtime
from longctx_kernels.attention import dispatch
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options, Problem
from tests.kernels.oracle import GPU_TARGETS, random_inputs, target
from tests.probes import attention_forwards, largest_tensor

CPU = ("torch", "cpu", torch.float32)
X = torch.zeros(4, 2, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": X[None]}, r"\[tokens, heads, dim\]"),
        ({"v": X[:3]}, "same number of keys"),
        ({"q": X[..., :4]}, "same head dim"),
        ({"q": torch.zeros(4, 3, 8)}, "must divide"),
        ({"q": X.half()}, "one dtype"),
        ({"spans": Spans.causal([5])}, "5 queries"),
        ({"spans": Spans.from_cu_seqlens(torch.tensor([0, 5]), torch.tensor([0, 4]))}, "past the end"),
        ({"spans": None}, "must be a Spans"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"sinks": torch.zeros(3)}, r"sinks must be \[2\]"),
        ({"backend": "flash"}, "hopper, cudnn, triton, torch"),
        ({"backend": "cudnn"}, "cudnn backend cannot"),
        ({"backend": "hopper"}, "hopper backend cannot"),
        ({"fp8": True, "backend": "triton"}, "triton backend cannot"),
    ],
)
def test_bad_calls_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        attention(**{"q": X, "k": X, "v": X, "spans": Spans.causal([4])} | arguments)


@pytest.mark.parametrize(
    ("dim", "dtype", "deterministic", "chosen", "reason"),
    [
        (128, torch.bfloat16, False, "hopper", None),
        (20, torch.bfloat16, False, "triton", "multiples of 8, not 20"),
        (128, torch.float32, False, "triton", "not float32"),
        (192, torch.bfloat16, True, "hopper", None),
        (1024, torch.bfloat16, False, "torch", "not 1024"),
    ],
)
def test_a_slower_backend_says_why_once(monkeypatch, caplog, dim, dtype, deterministic, chosen, reason):
    monkeypatch.setattr(runtime, "is_hopper", lambda device: True)
    monkeypatch.setattr(runtime, "why_no_triton", lambda device, dtype: None)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    runtime.say_once.cache_clear()
    x = torch.empty(4, 2, dim, dtype=dtype, device="meta")
    for _ in range(2):
        assert dispatch.choose_backend(Problem(x, x, x, x, x, scale=1.0, deterministic=deterministic)) == chosen
    assert [reason in message for message in caplog.messages] == ([True] if reason else [])


def test_the_op_passes_pytorchs_own_checks():
    leaves = [t.requires_grad_() for t in random_inputs(CPU, 20, 20)]
    call = AttentionCall.checked(*leaves, Spans.causal([12, 8]), Options())
    results = torch.library.opcheck(torch.ops.longctx.attention_forward, call.tensors(), call.keywords())
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("target", [target(*CPU), *GPU_TARGETS])
@pytest.mark.parametrize("spans_inside", [False, True])
def test_compiles_as_one_graph_for_every_length(target, spans_inside):
    backend, device, _ = target

    def layer(q, k, v, mask):
        return attention(q * 2, k, v, Spans.from_cu_seqlens(mask, mask) if spans_inside else mask, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for tokens in (50, 77, 300):
        leaves = [t.requires_grad_() for t in random_inputs(target, tokens, tokens)]
        cu = torch.tensor([0, 20, tokens], device=device)
        mask = cu if spans_inside else Spans.causal([20, tokens - 20], device=device)
        with torch.compiler.set_stance("default" if tokens == 50 else "fail_on_recompile"):
            got = compiled(*leaves, mask)
        want = layer(*leaves, mask)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), leaves) for out in (got, want)))


def test_selective_checkpointing_can_keep_it():
    leaves = [t.requires_grad_() for t in random_inputs(CPU, 30, 30)]
    spans = Spans.causal([30])
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.longctx.attention_forward.default])

    def layer(q, k, v):
        return attention(q.sin(), k, v, spans).sin().sum()

    with attention_forwards() as forwards:
        kept = torch.autograd.grad(checkpoint(layer, *leaves, use_reentrant=False, context_fn=keep), leaves)
    assert len(forwards) == 1
    torch.testing.assert_close(kept, torch.autograd.grad(layer(*leaves), leaves))


def test_a_replayed_call_has_the_same_gradients():
    leaves = [t.requires_grad_() for t in random_inputs(CPU, 30, 30)]
    call = AttentionCall.checked(*leaves, Spans.causal([30]), Options())
    out, lse = call.run()
    replayed = call.replay(out, lse)[0]
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), leaves) for t in (replayed, out)))


def test_the_torch_backend_never_holds_all_scores():
    tokens = 4096
    q, k, v = random_inputs(CPU, tokens, tokens, heads=1, kv_heads=1)
    spans, backend = Spans.causal([tokens]), dispatch.load_backend("torch")
    problem = Problem(q, k, v, spans.lo, spans.hi, scale=1.0)
    with largest_tensor() as largest:
        backend.backward(problem, *backend.forward(problem), q, None)
    assert largest.elements <= q.numel()
