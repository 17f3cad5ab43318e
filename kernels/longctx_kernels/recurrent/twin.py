"""The scans in plain PyTorch. One chunked recurrence serves all three.

For each head, a state S [K, V] takes one step for each token:

    S = exp(g) * S                 g is one number, or one for each row of S
    S = S + outer(k, u)            u is v, or under the delta rule beta * (v - k @ S)
    out = q @ S

Within a chunk that is a few products. A run of chunks is checkpointed, so memory beyond the inputs is bounded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx_kernels.layers.grouped_norm import L2NORM_EPS
from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.runtime import next_power_of_2

CHUNK, CHUNK_WITH_DECAY_BY_CHANNEL = 64, 16  # the latter holds a decay for each pair of tokens and each channel
RUN_ELEMENTS = 2**24  # in the largest tensor of one run of chunks


class _Chunk(NamedTuple):
    tokens: int
    opens: bool  # its sequence
    closes: bool


def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, boundaries: Boundaries, *, scale: float,
    l2norm: bool = False, initial_state: Tensor | None = None, return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run the recurrence on q, k [T, Hk, K], v [T, H, V], g [T, H, 1 or K] and beta [T, H].

    Without `beta` there is no delta rule. States are [sequences, H, K, V], in float32 or wider.
    """
    (heads, value_dim), key_dim, decays = v.shape[1:], k.shape[2], g.shape[2]
    typical_length = next_power_of_2(boundaries.tokens // len(boundaries.lengths))
    size = min(CHUNK if decays == 1 else CHUNK_WITH_DECAY_BY_CHANNEL, typical_length)
    chunks = [
        _Chunk(min(size, length - start), start == 0, start + size >= length)
        for length in boundaries.lengths
        for start in range(0, length, size)
    ]
    per_run = max(RUN_ELEMENTS // (heads * max(size * size * decays, key_dim * value_dim)), 1)
    runs = [chunks[first : first + per_run] for first in range(0, len(chunks), per_run)]

    def parts(x: Tensor | None, sizes: list[int]) -> list[Tensor | None]:
        return [None] * len(runs) if x is None else list(x.split(sizes))

    tokens = [sum(chunk.tokens for chunk in run) for run in runs]
    inputs = [parts(x, tokens) for x in (q, k, v, g, beta, boundaries.positions)]
    inputs.append(parts(initial_state, [sum(chunk.opens for chunk in run) for run in runs]))
    state, outs, final_states = None, [], []
    for run, *arguments in zip(runs, *inputs, strict=True):
        step: Callable[..., Any] = functools.partial(_run_of_chunks, run, size, scale, l2norm, return_state)
        if len(runs) > 1 and torch.is_grad_enabled():
            step = functools.partial(checkpoint, step, use_reentrant=False, preserve_rng_state=False)
        with torch.autocast(v.device.type, enabled=False):
            out, state, closed = step(*arguments, state)
        outs.append(out)
        final_states += closed
    return torch.cat(outs), torch.stack(final_states) if return_state else None


def _run_of_chunks(
    chunks: list[_Chunk], size: int, scale: float, l2norm: bool, return_state: bool,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, positions: Tensor,
    initial_states: Tensor | None, state: Tensor | None,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:  # fmt: skip
    """Return the chunks' outputs, the state after the last, and the final state of each sequence that ends in them."""
    out_dtype, dtype, heads = v.dtype, torch.promote_types(v.dtype, torch.float32), v.shape[1]
    place = positions % size
    slots = ((place == 0).cumsum(0) - 1) * size + place

    def in_chunks(x: Tensor) -> Tensor:
        """Return [chunks, heads, size, dim]. A short chunk is filled up with zeros, which leave the state alone."""
        filled = x.new_zeros(len(chunks) * size, *x.shape[1:], dtype=dtype).index_copy(0, slots, x.to(dtype))
        filled = filled.unflatten(0, (-1, size)).transpose(1, 2)
        return filled if x.shape[1] == heads else filled.repeat_interleave(heads // x.shape[1], 1)

    q, k, v, g = map(in_chunks, (q, k, v, g))
    if l2norm:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2NORM_EPS) for x in (q, k))
    q = q * scale
    between, from_start = _decay_between_tokens(g), g.cumsum(2).exp()

    def against_earlier_keys(x: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return (x @ k.mT * between.squeeze(-1)).tril()
        return (x[..., None, :] * k[..., None, :, :] * between).sum(-1).tril()

    # The delta rule's updates are `v - w @ state`, for the state at the chunk's start and these v and w.
    erased: list[Tensor | None] = [None] * len(chunks)
    if beta is not None:
        beta = in_chunks(beta[..., None])
        sides = beta * torch.cat([v, k * from_start], -1)
        solved = torch.linalg.solve_triangular(against_earlier_keys(beta * k), sides, upper=False, unitriangular=True)
        v, w = solved.split([v.shape[-1], k.shape[-1]], -1)
        erased = list(w.unbind())

    zero = v.new_zeros(heads, k.shape[-1], v.shape[-1])
    opening = iter(() if initial_states is None else initial_states.to(dtype).unbind())
    written, kept = (k * between[:, :, -1]).mT.unbind(), from_start[:, :, -1, :, None].unbind()
    entering, updates, closed = [], [], []
    for chunk, values, erase, keys, keep in zip(chunks, v.unbind(), erased, written, kept, strict=True):
        state = next(opening, zero) if chunk.opens or state is None else state
        entering.append(state)
        updates.append(values if erase is None else torch.baddbmm(values, erase, state, alpha=-1))
        state = torch.baddbmm(state * keep, keys, updates[-1])
        if chunk.closes and return_state:
            closed.append(state)
    out = (q * from_start) @ torch.stack(entering) + against_earlier_keys(q) @ torch.stack(updates)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, slots).to(out_dtype), state, closed


def _decay_between_tokens(g: Tensor) -> Tensor:
    """Return, at [..., i, j, :], the decay from token j to a later token i, and 1 elsewhere.

    Each exponent is summed by itself. A difference of running sums would lose small decays beside large ones.
    """
    size = g.shape[-2]
    later = torch.ones(size, size, dtype=torch.bool, device=g.device).tril(-1)
    return g[..., None, :].where(later[..., None], 0).cumsum(-3).exp()
