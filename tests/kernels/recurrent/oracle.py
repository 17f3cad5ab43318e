"""The convolution and the scans as their definitions state them: a sequence at a time, a token at a time."""

import torch
from torch.nn import functional


def conv(x, weight, bias, lengths, activation=None, dilation=1):
    reach = (weight.shape[1] - 1) * dilation
    outs = [
        functional.conv1d(
            functional.pad(one.T, (reach, 0)), weight[:, None], bias, dilation=dilation, groups=len(weight)
        ).T
        for one in x.split(lengths)
    ]
    return functional.silu(torch.cat(outs)) if activation else torch.cat(outs)


def l2norm(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def delta_rule(q, k, v, g, beta, lengths, normalise=False, initial_state=None):
    """The gated delta rule if g is [T, H], and KDA if it is [T, H, K]."""
    q, k = (l2norm(q), l2norm(k)) if normalise else (q, k)
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1) for x in (q * k.shape[2] ** -0.5, k))
    decay = (g if g.ndim == 3 else g[..., None]).exp()[..., None]
    tokens = zip(q[:, :, None], k[:, :, None], v[:, :, None], decay, beta[..., None, None], strict=True)
    outs, finals = [], []
    for number, length in enumerate(lengths):
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if initial_state is None else initial_state[number]
        for _ in range(length):
            query, key, value, kept, rate = next(tokens)
            state = state * kept
            state = state + key.mT @ (rate * (value - key @ state))
            outs.append((query @ state)[:, 0])
        finals.append(state)
    return torch.stack(outs), torch.stack(finals)


def mamba2(x, dt, A, B, C, lengths, D=None, dt_bias=None, dt_limit=(0, float("inf")), initial_state=None):
    dt = functional.softplus(dt if dt_bias is None else dt + dt_bias).clamp(*dt_limit)[..., None, None]
    B, C = (t.repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (B, C))
    tokens = zip(x[..., None] * dt, (dt * A[:, None, None]).exp(), B[:, :, None], C[..., None], strict=True)
    outs, finals = [], []
    for number, length in enumerate(lengths):
        state = x.new_zeros(*x.shape[1:], B.shape[2]) if initial_state is None else initial_state[number]
        for _ in range(length):
            value, kept, write, read = next(tokens)
            state = state * kept + value * write
            outs.append((state @ read)[..., 0])
        finals.append(state)
    return torch.stack(outs) + (0 if D is None else x * D[:, None]), torch.stack(finals)


def errors(run, reference, inputs):
    """Return the relative error of each output of `run(**inputs)` and of each gradient, against float64's."""
    own = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    outs, expected = run(**own), reference(**exact)
    pairs = [(got, want) for got, want in zip(outs, expected, strict=True) if got is not None]
    generator = torch.Generator(pairs[0][0].device).manual_seed(1)
    seeds = [torch.randn(got.shape, generator=generator, device=got.device).to(got.dtype) for got, _ in pairs]
    gradients = torch.autograd.grad([got for got, _ in pairs], list(own.values()), seeds)
    wanted = torch.autograd.grad(
        [want for _, want in pairs], list(exact.values()), [seed.double() for seed in seeds], materialize_grads=True
    )
    named = {f"out{number}": pair for number, pair in enumerate(pairs)}
    named |= {f"d_{name}": pair for name, *pair in zip(inputs, gradients, wanted, strict=True)}
    return {
        name: float((got - want).detach().norm() / want.detach().norm().clamp(min=1e-6))
        for name, (got, want) in named.items()
    }
