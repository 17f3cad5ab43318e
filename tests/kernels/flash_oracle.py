"""FlashAttention-2's documented meaning, for one sequence, in float64."""

import torch


def reference(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, factors=1
):
    """`out`, the LSE as [heads, queries], and the weights before `factors`."""
    q, k, v = (t.double().transpose(0, 1).repeat_interleave(q.shape[1] // t.shape[1], 0) for t in (q, k, v))
    scores = q @ k.mT * (softmax_scale or q.shape[2] ** -0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    (queries, keys), (left, right) = scores.shape[1:], window_size
    ahead = (torch.arange(keys) - torch.arange(queries)[:, None] - keys + queries).to(q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None].double() * ahead.abs()
    hidden = (causal & (ahead > 0)) | ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
    blind = hidden.all(1)
    scores = scores.masked_fill(hidden & ~blind[:, None], -torch.inf)
    weights = scores.softmax(2).masked_fill(hidden, 0)
    return ((weights * factors) @ v).transpose(0, 1), scores.logsumexp(2).masked_fill(blind, torch.inf), weights


def of_sequence(options, number):
    slopes = options.get("alibi_slopes")
    return options | {"alibi_slopes": slopes[number]} if slopes is not None and slopes.ndim == 2 else options


def assert_near(got, want, dtype):
    """Within a few roundings, as a whole and in each element."""
    assert got.shape == want.shape
    finite = want.isfinite()
    assert torch.equal(got[~finite].double(), want[~finite])
    error, size = (got.double() - want)[finite].detach(), want[finite].detach()
    rounding = max(torch.finfo(dtype).eps, 2e-6)
    assert error.norm() <= 1.5 * rounding * size.norm() + 1e-6 * len(size) ** 0.5
    assert len(size) == 0 or error.abs().max() <= 4 * rounding * size.abs().max() + 1e-5
