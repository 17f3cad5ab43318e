"""Random inputs for each scan, and the scan beside its definition."""

import functools

import torch
from torch.nn import functional

from longctx_kernels.recurrent import Boundaries, gated_delta_rule, kda, mamba2_scan
from tests.kernels.recurrent import oracle

SCANS = ["gated_delta_rule", "kda", "kda_with_gate", "mamba2"]


def inputs_of(scan, lengths, device, dtype, heads=4, groups=2, key_dim=8, value_dim=6, states=True, slowest=1e-3):
    """Return the inputs, as views of one wider tensor. Heads decay at rates from `slowest` up to 3 for each token."""
    tokens, wide = sum(lengths), torch.promote_types(dtype, torch.float32)
    randn = functools.partial(torch.randn, device=device, dtype=wide)
    widths = [groups * key_dim, groups * key_dim, heads * value_dim]
    q, k, v = randn(tokens, sum(widths)).to(dtype).split(widths, 1)
    q, k, v = q.unflatten(1, (groups, -1)), k.unflatten(1, (groups, -1)), v.unflatten(1, (heads, -1))
    rates = slowest * (3 / slowest) ** torch.linspace(0, 1, heads, device=device, dtype=wide)
    state = randn(len(lengths), heads, key_dim, value_dim)
    if scan == "mamba2":
        inputs = {"x": v, "dt": randn(tokens, heads).to(dtype), "A": -rates, "B": k, "C": q, "D": randn(heads)}
        inputs, state = inputs | {"dt_bias": randn(heads)}, state.mT
    else:
        inputs = {"q": q, "k": k, "v": v, "beta": randn(tokens, heads).sigmoid().to(dtype)}
        g = randn(tokens, heads, key_dim)
        if scan == "kda_with_gate":
            inputs |= {"g": g.to(dtype), "A_log": rates.log(), "dt_bias": randn(heads, key_dim)}
        else:
            inputs["g"] = (-functional.softplus(g) * rates[:, None])[..., slice(None) if scan == "kda" else 0]
    return inputs | ({"initial_state": state} if states else {})


def run(scan, lengths, A_log=None, **inputs):
    device = next(iter(inputs.values())).device
    common = {"boundaries": Boundaries.of_lengths(lengths, device), "return_state": "initial_state" in inputs}
    if scan == "mamba2":
        return mamba2_scan(**inputs, **common, dt_softplus=True, dt_limit=(0.1, 2.0))
    if A_log is not None:
        common["forget_gate"] = A_log, inputs.pop("dt_bias")
    return (gated_delta_rule if scan == "gated_delta_rule" else kda)(**inputs, **common, l2norm=True)


def definition(scan, lengths, A_log=None, **inputs):
    if scan == "mamba2":
        return oracle.mamba2(**inputs, lengths=lengths, dt_limit=(0.1, 2.0))
    if A_log is not None:
        inputs["g"] = -A_log.exp()[:, None] * functional.softplus(inputs["g"] + inputs.pop("dt_bias"))
    return oracle.delta_rule(**inputs, lengths=lengths, normalise=True)


def errors(scan, lengths, inputs, reference=definition):
    return oracle.errors(functools.partial(run, scan, lengths), functools.partial(reference, scan, lengths), inputs)
