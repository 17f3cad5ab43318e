"""The scans on a CPU, against their recurrences a token at a time in float64."""

import functools
import random

import pytest
import torch

from longctx_kernels.recurrent import Boundaries, gated_delta_rule, scans, trial, twin
from tests.kernels.oracle import needs_interpreter
from tests.kernels.recurrent import cases


@pytest.mark.parametrize("scan", cases.SCANS)
@pytest.mark.parametrize("seed", range(4))
def test_the_twin_is_the_recurrence_on_each_sequence(scan, seed, monkeypatch):
    draw = random.Random(seed)
    lengths = draw.choices([[1, 2, 3, 63, 64, 65, 130], [1, 1, 2, 5]][seed % 2], k=draw.randint(2, 5))
    monkeypatch.setattr(twin, "RUN_ELEMENTS", [2**24, 2**24, 2**15, 1][seed])  # several runs of chunks
    errors = cases.errors(scan, lengths, cases.inputs_of(scan, lengths, "cpu", torch.float64, states=seed > 0))
    assert max(errors.values()) < 1e-12, errors


@pytest.mark.parametrize("scan", ["gated_delta_rule", "kda", "mamba2"])
def test_the_twin_saves_little_more_than_its_inputs(scan, monkeypatch):
    monkeypatch.setattr(twin, "RUN_ELEMENTS", 2**16)
    inputs = {
        name: x.clone().requires_grad_() for name, x in cases.inputs_of(scan, [2048], "cpu", torch.float32).items()
    }
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.update({x.untyped_storage().data_ptr(): x.untyped_storage()}), lambda _: None
    ):
        cases.run(scan, [2048], **inputs)
    assert sum(storage.nbytes() for storage in saved.values()) < 3 * sum(x.nbytes for x in inputs.values())


@needs_interpreter
@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([1, 130, 3], {"heads": 2, "groups": 1, "key_dim": 20, "value_dim": 6}),
        ([66], {"heads": 2, "groups": 2, "key_dim": 80, "value_dim": 128, "states": False}),
    ],
)
def test_mamba2s_kernels_in_the_interpreter(lengths, shape, monkeypatch):
    from longctx_kernels.recurrent.triton import mamba2

    monkeypatch.setattr(scans, "_mamba2_twin", mamba2.scan)
    errors = cases.errors("mamba2", lengths, cases.inputs_of("mamba2", lengths, "cpu", torch.float32, **shape))
    assert max(errors.values()) < 2e-5, errors


def test_a_trial_finds_a_wrong_gradient_even_inside_a_checkpoint():
    right = functools.partial(gated_delta_rule, return_state=True)

    def wrong(k, **others):
        return right(k=1.2 * k - 0.2 * k.detach(), **others)

    like = cases.inputs_of("gated_delta_rule", [5], "cpu", torch.float32)
    like["k"].requires_grad_()
    verdicts, random_state = [], torch.get_rng_state()

    def layer(x):
        if not verdicts:  # as on a GPU, the recompute runs no trial
            verdicts.extend(trial.why_untrusted(kernels, right, like, gradients=True) for kernels in (right, wrong))
        return x.sin()

    torch.utils.checkpoint.checkpoint(layer, like["k"], use_reentrant=False).sum().backward()
    assert verdicts[0] is None
    assert "gradient of k is off by 20%" in verdicts[1]
    assert torch.equal(like["k"].grad, like["k"].cos())
    assert torch.equal(random_state, torch.get_rng_state())


@needs_interpreter
def test_the_installed_fla_takes_our_calls_and_launches_each_kernel_once(monkeypatch):
    """Its kernels need a GPU, so here their launches are only recorded."""
    pytest.importorskip("fla")
    assert scans._why_no_fla() is None
    from triton.runtime.interpreter import GridExecutor

    from longctx_kernels.recurrent.triton import fla_scans, fla_settings

    launched = []
    monkeypatch.setattr(GridExecutor, "__call__", lambda self, *_, **__: launched.append(self.fn.__name__))
    with_fla = {
        "gated_delta_rule": functools.partial(fla_scans.gated_delta_rule, keep_chunk_states=False),
        "kda": fla_scans.kda,
        "kda_with_gate": fla_scans.kda,
    }
    for scan, function in with_fla.items():
        monkeypatch.setattr(scans, "_delta_rule_twin", function)
        inputs = {name: x.requires_grad_() for name, x in cases.inputs_of(scan, [3, 1], "cpu", torch.float32).items()}
        sum(out.sum() for out in cases.run(scan, [3, 1], **inputs)).backward()
        assert all(x.grad is not None for x in inputs.values())
    assert launched.count("chunk_gated_delta_rule_bwd_kernel_wy_dqkg") == 1  # autotuning would try dozens
    assert fla_settings.FASTEST.keys() <= set(launched)


@pytest.mark.parametrize("name", ["q", "g", "beta", "initial_state"])
def test_a_wrong_shape_is_refused(name):
    inputs = cases.inputs_of("gated_delta_rule", [2, 3], "cpu", torch.float32)
    with pytest.raises(ValueError, match=f"{name} must be"):
        gated_delta_rule(**inputs | {name: inputs[name][1:]}, boundaries=Boundaries.of_lengths([2, 3], "cpu"))
