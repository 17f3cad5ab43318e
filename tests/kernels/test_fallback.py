"""When a backend's kernels cannot be imported or compiled, the next backend takes over."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from longctx_kernels import Spans, attention, runtime
from longctx_kernels.attention import dispatch
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.parts import BackwardParts
from tests.kernels.oracle import assert_exact, gpu, needs_hopper, plain_attention, random_inputs
from tests.without_gluon import without_gluon

DEFAULT = (None, "cpu", torch.float32)


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    for name, empty in {"_failed": set(), "_first_errors": {}, "_tried_in_parts": set()}.items():
        monkeypatch.setattr(dispatch, name, empty)
    runtime.say_once.cache_clear()
    dispatch.load_backend.cache_clear()
    yield
    dispatch.load_backend.cache_clear()


@pytest.fixture
def broken(monkeypatch):
    """Makes `hopper` a CPU's fastest backend, which raises at one stage. Returns a list that counts those errors."""

    def break_at(stage, error):
        raised = []

        def fail(*_):
            raised.append(stage)
            raise error

        class InParts:
            def __init__(self, *_): ...

            takes, add, query_gradient = staticmethod(lambda problem: True), lambda *_: None, fail

        kernels = dispatch.BACKENDS["torch"].load()
        changed = {"backward_in_parts": InParts} if stage == "parts" else {stage: fail}
        load = fail if stage == "import" else lambda: kernels._replace(**changed)
        backend = SimpleNamespace(is_default_on=lambda device: True, why_not=lambda problem: None, load=load)
        monkeypatch.setitem(dispatch.BACKENDS, "hopper", backend)
        return raised

    return break_at


@pytest.mark.parametrize("stage", ["import", "forward", "backward"])
def test_training_goes_on_and_it_is_said_once(broken, caplog, stage):
    raised = broken(stage, AttributeError("at 3:4:\n    tma.load()\nmodule 'tma' has no attribute 'load'"))
    for dim in (16, 16, 32):
        assert_exact(DEFAULT, *random_inputs(DEFAULT, 20, 20, dim=dim), Spans.causal([12, 8]))
    assert len(raised) == 2  # once for each head dim
    (message,) = caplog.messages
    assert "torch backend instead of hopper" in message
    assert "no attribute 'load'" in message


def test_a_ring_learns_of_it_before_its_first_step(broken, caplog):
    broken("parts", RuntimeError("PassManager::run failed"))
    qkv, spans = [t.requires_grad_() for t in random_inputs(DEFAULT, 20, 20)], Spans.causal([20])
    call = AttentionCall.checked(*qkv, spans, Options())
    with torch.no_grad():
        parts = BackwardParts(call, *call.run(), qkv[0], None)
        dk, dv = parts.add(call)
    want = torch.autograd.grad(plain_attention(*qkv, spans.lo, spans.hi)[0], qkv, qkv[0])
    torch.testing.assert_close((parts.query_gradient(), dk, dv), want)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("stage", ["import", "forward", "backward"])
def test_a_backend_that_is_insisted_on_raises(broken, stage):
    broken(stage, ImportError("no Gluon"))
    qkv = [t.requires_grad_() for t in random_inputs(DEFAULT, 9, 9)]
    with pytest.raises(ImportError, match="no Gluon"):
        attention(*qkv, Spans.causal([9]), backend="hopper").sum().backward()


def test_running_out_of_memory_is_no_reason_to_change_backends(broken, caplog):
    broken("forward", torch.OutOfMemoryError("CUDA out of memory"))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            attention(*random_inputs(DEFAULT, 9, 9), Spans.causal([9]))
    assert not caplog.messages


def test_backends_state_their_limits_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
from longctx_kernels import Spans, attention
x = torch.ones(3, 1, 8)
assert torch.equal(attention(x, x, x, Spans.causal([3])), x)
for backend in ("hopper", "cudnn", "triton"):
    try:
        attention(x, x, x, Spans.causal([3]), backend=backend)
    except NotImplementedError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.count("Triton is not installed") == 3


@gpu
@needs_hopper
def test_an_h100_without_gluon(caplog):
    target = (None, "cuda", torch.bfloat16)
    with without_gluon():
        for lengths in ([1024], [300, 724]):
            assert_exact(target, *random_inputs(target, 1024, 1024), Spans.causal(lengths, device="cuda"))
    (message,) = caplog.messages
    assert "cudnn backend instead of hopper" in message
