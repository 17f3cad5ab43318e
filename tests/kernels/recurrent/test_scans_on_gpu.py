"""The scans' kernels against float64. At 128K tokens that is the twin, which is held to the recurrence itself."""

import sys

import pytest
import torch

from longctx_kernels.recurrent import Boundaries, gated_delta_rule, scans
from tests.kernels.recurrent import cases

pytestmark = pytest.mark.gpu

REAL = {"heads": 4, "groups": 2, "key_dim": 128, "value_dim": 128}


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(scans, "say_once", said.append)
    return said


def assert_near(errors, notices, tolerance):
    assert all("float64" in notice for notice in notices), notices  # so the kernels ran, but for the reference
    # A parameter of a head sums rounding errors over all tokens, and its gradient may be small by chance.
    bounds = {name: tolerance * (4 if name in ("d_A", "d_A_log", "d_dt_bias") else 1) for name in errors}
    assert all(errors[name] <= bounds[name] for name in errors), errors


@pytest.mark.parametrize("scan", cases.SCANS)
def test_short_and_ragged_sequences_with_states(scan, notices):
    lengths = [1, 2, 63, 64, 65, 1, 200]
    inputs = cases.inputs_of(scan, lengths, "cuda", torch.bfloat16, **REAL)
    assert_near(cases.errors(scan, lengths, inputs), notices, 1e-2)


@pytest.mark.parametrize("scan", ["gated_delta_rule", "kda_with_gate", "mamba2"])
def test_128k_tokens_with_heads_that_barely_decay(scan, notices):
    lengths = [2**17]
    inputs = cases.inputs_of(scan, lengths, "cuda", torch.bfloat16, **REAL, slowest=1e-7)
    assert_near(cases.errors(scan, lengths, inputs, reference=cases.run), notices, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scan", "key_dim", "value_dim", "dtype"),
    [
        ("gated_delta_rule", 96, 192, torch.bfloat16),  # OLMo Hybrid
        ("gated_delta_rule", 8, 8, torch.bfloat16),
        ("gated_delta_rule", 64, 64, torch.float16),
        ("kda", 32, 32, torch.bfloat16),
        ("mamba2", 256, 128, torch.bfloat16),  # Falcon-H1
        ("mamba2", 128, 80, torch.bfloat16),  # Nemotron Nano 2
        ("mamba2", 64, 64, torch.float16),  # Zamba2
        ("mamba2", 16, 8, torch.float32),
    ],
)
def test_other_head_sizes(scan, key_dim, value_dim, dtype, notices):
    lengths = [1, 65, 200]
    inputs = cases.inputs_of(scan, lengths, "cuda", dtype, key_dim=key_dim, value_dim=value_dim, states=False)
    assert_near(cases.errors(scan, lengths, inputs), notices, 3e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("scan", ["gated_delta_rule", "kda_with_gate", "mamba2"])
def test_new_lengths_compile_nothing_and_never_wait_for_the_gpu(scan, notices, monkeypatch):
    import triton

    def inputs(lengths):
        drawn = cases.inputs_of(scan, lengths, "cuda", torch.bfloat16, **REAL)
        return {name: x.detach().requires_grad_() for name, x in drawn.items()}

    def step(lengths, given):
        sum(out.sum() for out in cases.run(scan, lengths, **given)).backward()

    step([300], inputs([300]))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    for lengths in [1], [16], [70001], [33] * 2000:
        given = inputs(lengths)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(lengths, given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    assert not notices


@pytest.mark.slow
@pytest.mark.parametrize("scan", ["gated_delta_rule", "mamba2"])
def test_states_beyond_32_bit_offsets(scan):
    """The last document of a long row gets what it gets alone. This needs about 35 GiB."""
    lengths, shape = [2**18, 200], REAL | {"heads": 32, "groups": 16, "states": False}
    alone = cases.inputs_of(scan, lengths[1:], "cuda", torch.bfloat16, **shape)
    after = {name: x[torch.arange(-lengths[0], 200) % 200] if len(x) == 200 else x for name, x in alone.items()}
    results = []
    for own_lengths, inputs in (lengths[1:], alone), (lengths, after):
        by_token = [x.requires_grad_() for x in inputs.values() if len(x) >= 200]
        out, _ = cases.run(scan, own_lengths, **inputs)
        results.append([x[-200:].detach().clone() for x in (out, *torch.autograd.grad(out, by_token, out.detach()))])
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-3 * expected.norm()


def test_keeping_the_chunks_states_changes_no_gradient():
    inputs = cases.inputs_of("gated_delta_rule", [70, 200], "cuda", torch.bfloat16, **REAL)
    inputs, boundaries = (
        {name: x.requires_grad_() for name, x in inputs.items()},
        Boundaries.of_lengths([70, 200], "cuda"),
    )

    def gradients(keep):
        out, state = gated_delta_rule(
            **inputs, boundaries=boundaries, l2norm=True, return_state=True, keep_chunk_states=keep
        )
        return torch.autograd.grad(out.float().square().sum() + state.sum(), list(inputs.values()))

    for kept, recomputed in zip(gradients(True), gradients(False), strict=True):
        assert (kept - recomputed).norm() <= 1e-2 * recomputed.norm()


def test_float32_is_not_rounded_to_tf32(notices):
    inputs = cases.inputs_of("gated_delta_rule", [100], "cuda", torch.float32)
    assert max(cases.errors("gated_delta_rule", [100], inputs).values()) < 1e-5
    assert "TF32" in notices[0]


def test_without_fla_the_twin_runs_and_names_the_remedy(notices, monkeypatch):
    monkeypatch.setitem(sys.modules, scans._FLA_SCANS, None)
    monkeypatch.setattr(scans, "_why_no_fla", scans._why_no_fla.__wrapped__)
    inputs = cases.inputs_of("gated_delta_rule", [100], "cuda", torch.bfloat16, **REAL)
    assert max(cases.errors("gated_delta_rule", [100], inputs).values()) < 1e-2
    assert "pip install 'fla-core" in notices[0]


def test_fla_still_autotunes_for_its_other_callers():
    from fla.ops.utils import cumsum

    cases.run("gated_delta_rule", [9], **cases.inputs_of("gated_delta_rule", [9], "cuda", torch.bfloat16, **REAL))
    tuner = cumsum.chunk_local_cumsum_scalar_kernel.fn
    before = len(tuner.cache)
    cumsum.chunk_local_cumsum(torch.randn(1, 70, 3, device="cuda"), 64)
    assert len(tuner.cache) == before + 1
