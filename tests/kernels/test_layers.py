"""The fused layers against their definitions in float64."""

import pytest
import torch
from torch.nn import functional

from longctx_kernels.layers.cross_entropy import LogitMap, head_cross_entropy, linear_cross_entropy
from longctx_kernels.layers.grouped_norm import NormForm, gated_norm, l2_normalised
from longctx_kernels.layers.pointwise import gated, rms_norm, rope
from tests.kernels.oracle import gpu, needs_interpreter, target

pytestmark = pytest.mark.parametrize(
    "target",
    [
        target("torch", "cpu", torch.float32),
        target("triton", "cpu", torch.float32, needs_interpreter),
        target("triton", "cuda", torch.float32, gpu),
        target("triton", "cuda", torch.bfloat16, gpu),
    ],
)


@pytest.fixture
def randn(target, monkeypatch):
    if target[0] == "torch":
        monkeypatch.setattr("longctx_kernels.runtime.HAS_TRITON", False)
    return lambda *shape: torch.randn(shape, device=target[1], dtype=target[2])


def assert_matches(function, definition, *inputs):
    originals = [t.clone() for t in inputs]
    leaves, exact = ([t.detach().to(d or t.dtype).requires_grad_() for t in inputs] for d in (None, torch.float64))
    got, want = function(*leaves), definition(*exact)
    d_out = torch.randn_like(got)
    pairs = zip(
        [got, *torch.autograd.grad(got, leaves, d_out)],
        [want, *torch.autograd.grad(want, exact, d_out.double())],
        strict=True,
    )
    for a, b in pairs:
        assert (a - b).norm() <= (1e-2 if inputs[0].dtype == torch.bfloat16 else 3e-6) * b.norm()
    with torch.no_grad():
        torch.testing.assert_close(function(*inputs), got)
    assert all(map(torch.equal, inputs, originals))


@pytest.mark.parametrize(("shape", "offset"), [((2, 19, 4100), 0.0), ((2, 3, 300, 24), 1.0)])
def test_rms_norm(randn, shape, offset):
    x = randn(*shape)
    x = x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x
    assert_matches(
        lambda x, weight: rms_norm(x, weight, 1e-2, offset),
        lambda x, weight: functional.rms_norm(x, shape[-1:], weight + offset, 1e-2),
        x,
        randn(shape[-1]),
    )


def test_rms_norm_without_a_weight(randn):
    assert_matches(
        lambda x: rms_norm(x, None, 1e-2, 0.0), lambda x: functional.rms_norm(x, [24], None, 1e-2), randn(2, 99, 3, 24)
    )


@pytest.mark.parametrize("scaled", [False, True])
def test_rms_norm_with_a_residual(randn, scaled):
    scalar = randn(1) if scaled else None
    assert_matches(
        lambda x, weight, residual: rms_norm(x, weight, 1e-2, 1.0, residual, scalar),
        lambda x, weight, residual: (residual + functional.rms_norm(x, [1100], weight + 1, 1e-2)) * (scalar or 1),
        randn(2, 19, 1100),
        randn(1100),
        randn(19, 2, 1100).transpose(0, 1),
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 24), (2, 24), (2, 12)])
def test_rope(randn, rows, width):
    cos, sin = randn(rows, 5, width), randn(rows, 5, width)

    def definition(x):
        first, second, rest = x.split([width // 2, width // 2, 24 - width], -1)
        turned = torch.cat([first, second], -1) * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1)

    assert_matches(lambda x: rope(x, cos, sin), definition, randn(2, 5, 7, 24)[:, :, :3].transpose(1, 2))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated(randn, activation):
    act = functional.silu if activation == "silu" else lambda x: functional.gelu(x, approximate="tanh")
    assert_matches(
        lambda both: gated(*both.chunk(2, -1), activation),
        lambda both: act(both[..., :1030]) * both[..., 1030:],
        randn(2, 3, 2060) * 5,
    )


def test_squared_relu(randn):
    assert_matches(lambda x: gated(x, None, "relu2"), lambda x: x.relu() ** 2, randn(3, 1030))


def test_a_sigmoid_gate_that_lies_between_the_queries(randn):
    assert_matches(
        lambda both, x: gated(both[..., 24:], x, "sigmoid"),
        lambda both, x: both[..., 24:].sigmoid() * x,
        randn(2, 19, 3, 48),
        randn(2, 19, 3, 24),
    )


def test_rms_norm_of_queries_that_lie_between_their_gates(randn):
    assert_matches(
        lambda both, weight: rms_norm(both[..., :24], weight, 1e-2, 1.0),
        lambda both, weight: functional.rms_norm(both[..., :24], [24], weight + 1, 1e-2),
        randn(2, 19, 3, 48),
        randn(24),
    )


@pytest.mark.parametrize(
    ("rows", "form"),
    [
        (35, NormForm(1e-2, gate_first=True)),
        (3, NormForm(1e-2, groups=2, activation="sigmoid")),
        (5, NormForm(1e-2, groups=3, offset=1.0, gate_first=True)),
    ],
)
def test_gated_norm(randn, rows, form):
    def definition(both, weight):
        x, gate = both.chunk(2, -1)
        opening = functional.silu(gate) if form.activation == "silu" else gate.sigmoid()
        groups = (x * opening if form.gate_first else x).unflatten(-1, (form.groups, -1))
        out = functional.rms_norm(groups, groups.shape[-1:], eps=1e-2).flatten(-2) * (weight + form.offset)
        return out if form.gate_first else out * opening

    def ours(both, weight):
        return gated_norm(*both.chunk(2, -1), weight, form)

    assert_matches(ours, definition, randn(1, rows, 2400), randn(1200))


def test_l2_norm_of_each_head(randn):
    assert_matches(
        lambda x: l2_normalised(x[:, 1:]),
        lambda x: x[:, 1:] / (x[:, 1:].square().sum(-1, keepdim=True) + 1e-6).sqrt(),
        randn(9, 4, 24) * 1e-3,
    )


@pytest.mark.parametrize("logit_map", [LogitMap(), LogitMap(0.5), LogitMap(1 / 3, 3.0)])
@pytest.mark.parametrize("any_head", [False, True])
def test_cross_entropy(randn, logit_map, any_head):
    vocab = 8200
    hidden = randn(19, 16)
    targets = torch.randint(vocab, (19,), device=hidden.device)
    targets[:3], targets[-1] = -100, vocab - 1

    def ours(hidden, weight, bias):
        if any_head:
            return head_cross_entropy(hidden, lambda x: functional.linear(x, weight, bias), vocab, targets, logit_map)
        return linear_cross_entropy(hidden, weight, bias, targets, logit_map)

    def definition(hidden, weight, bias):
        logits = (hidden @ weight.T + bias) * logit_map.scale
        logits = logit_map.softcap * logits.tanh() if logit_map.softcap else logits
        return functional.cross_entropy(logits, targets, reduction="sum")

    assert_matches(ours, definition, hidden, randn(vocab, 16) / 4, randn(vocab))
