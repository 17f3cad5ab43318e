"""The causal convolution against PyTorch's own on each sequence alone, in float64."""

import pytest
import torch

from longctx_kernels.recurrent import Boundaries, causal_conv1d
from longctx_kernels.recurrent.convolution import Part, convolved_parts
from tests.kernels.oracle import gpu, needs_interpreter, target
from tests.kernels.recurrent import oracle

LENGTHS = [1, 2, 67, 3]  # one token, fewer than the taps, and beyond a chunk


@pytest.fixture(
    params=[
        target("torch", "cpu", torch.float32),
        target("triton", "cpu", torch.float32, needs_interpreter),
        target("triton", "cuda", torch.float32, gpu),
        target("triton", "cuda", torch.bfloat16, gpu),
    ]
)
def randn(request, monkeypatch):
    backend, device, dtype = request.param
    monkeypatch.setattr("longctx_kernels.runtime.HAS_TRITON", backend == "triton")
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)


def assert_small(errors, dtype):
    assert max(errors.values()) <= (5e-3 if dtype == torch.bfloat16 else 2e-6), errors


@pytest.mark.parametrize(("taps", "dilation", "activation"), [(4, 1, "silu"), (3, 3, None), (1, 1, "swish")])
def test_each_sequence_is_convolved_alone(randn, taps, dilation, activation):
    inputs = {"x": randn(sum(LENGTHS), 30)[:, 3:23], "weight": randn(20, taps), "bias": randn(20)}
    boundaries = Boundaries.of_lengths(LENGTHS, inputs["x"].device)
    options = {"activation": activation, "dilation": dilation}
    errors = oracle.errors(
        lambda **given: [causal_conv1d(**given, boundaries=boundaries, **options)],
        lambda **given: [oracle.conv(**given, lengths=LENGTHS, **options)],
        inputs,
    )
    assert_small(errors, inputs["x"].dtype)


def test_parts_are_split_and_normalised_with_frozen_weights(randn):
    lengths, x, weight = [1, 9], randn(64, 10).T, randn(64, 4)
    boundaries, parts = Boundaries.of_lengths(lengths, x.device), [Part(24, 12), Part(32, 16), Part(8)]

    def definition(x):
        q, k, v = oracle.conv(x, weight.double(), None, lengths, "silu").split([24, 32, 8], 1)
        return *(oracle.l2norm(t.unflatten(1, (2, -1))).flatten(1) for t in (q, k)), v

    def run(x):
        return convolved_parts(x, weight, None, boundaries, parts, activation="silu")

    assert_small(oracle.errors(run, definition, {"x": x}), x.dtype)


def test_a_nan_stays_in_its_sequence(randn):
    x = randn(6, 8)
    x[2] = torch.nan
    out = causal_conv1d(x, randn(8, 4), None, Boundaries.of_lengths([3, 3], x.device))
    assert out.isnan().any(1).tolist() == [False, False, True, False, False, False]


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    tokens, tail = 2**18 + 200, 100
    x = torch.randn(tokens, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(8192, 4, device="cuda", dtype=torch.bfloat16)
    results = []
    for lengths, rows in ([tokens - tail, tail], x), ([tail], x[-tail:]):
        out = causal_conv1d(rows, weight, None, Boundaries.of_lengths(lengths, "cuda"), activation="silu")
        results.append(torch.cat([out[-tail:].detach(), torch.autograd.grad(out, rows, rows.detach())[0][-tail:]]))
    assert torch.equal(*results)


def test_wrong_arguments_are_refused():
    x, weight, boundaries = torch.randn(5, 8), torch.randn(8, 4), Boundaries.of_lengths([2, 3], "cpu")
    with pytest.raises(ValueError, match="describe 5 tokens"):
        causal_conv1d(x[:4], weight, None, boundaries)
    with pytest.raises(ValueError, match="cannot convolve"):
        causal_conv1d(x, weight[:7], None, boundaries)
    with pytest.raises(NotImplementedError, match="gelu"):
        causal_conv1d(x, weight, None, boundaries, activation="gelu")
    with pytest.raises(ValueError, match="at least one token"):
        Boundaries.of_lengths([2, 0], "cpu")
