"""The two ways to run a checked `flash_attn_with_kvcache`: through custom ops, or as prepared launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx_kernels.decoding import ops
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary
from longctx_kernels.decoding.dispatch import prepare_append, prepare_decode
from longctx_kernels.flash_attn.arguments import their_lse
from longctx_kernels.runtime import wants_gradient

Result = Tensor | tuple[Tensor, Tensor]


class Appended(NamedTuple):
    """What a call writes to the cache before it attends."""

    cache: Cache  # with its lengths before that
    k: Tensor
    v: Tensor
    rotary: Rotary | None


def run_through_ops(call: Decoding, appended: Appended | None, returns_lse: bool) -> Result:
    """Run the call so that torch.compile and autograd see it."""
    q = call.q
    if appended is not None:
        cache, k, v, rotary = appended
        with torch.no_grad():  # the cache must not join a graph
            rotated = ops.append(q, *cache, k, v, *(rotary or (None, None, False, False)))
        q = q if rotary is None else rotated
        if wants_gradient(call.q, k, v):  # so that a backward raises, and does not just leave them out
            q = q.detach().requires_grad_()
    out, lse = ops.decode(
        q, *call.cache, call.before, call.after, call.scale, call.softcap, call.starts, call.slopes, call.splits
    )
    return (out, their_lse(lse, q.shape[:2])) if returns_lse else out


class Step(NamedTuple):
    """The launches of one kind of call, which take the caller's arguments as they are."""

    append: Callable[..., Tensor | None] | None
    decode: Callable[..., tuple[Tensor, Tensor | None]]
    has_lengths: bool
    returns_lse: bool

    def __call__(self, *given: Any) -> Result:
        q, k_cache, v_cache, table, lengths, starts, slopes, k, v, cos, sin = given
        cache = k_cache, v_cache, table, lengths if self.has_lengths else None
        if self.append is not None:
            rotated = self.append(*cache, k, v, q, cos, sin)
            q = q if rotated is None else rotated
            torch.autograd.graph.increment_version((k_cache, v_cache))
        out, lse = self.decode(q, *cache, starts, None, slopes)
        return (out, their_lse(lse, q.shape[:2])) if self.returns_lse and lse is not None else out


def prepare_step(call: Decoding, appended: Appended | None, given: tuple[Any, ...], returns_lse: bool) -> Step | None:
    """Return the step for calls like this one, or None if it needs autograd, a copy of an argument, or PyTorch.

    `given` holds the caller's arguments, in the order in which a `Step` takes them.
    """
    rotary = None if appended is None else appended.rotary
    new = (None, None) if appended is None else (appended.k, appended.v)
    used = call.q, *call.cache.tensors(), call.starts, call.slopes, *new, *(rotary or (None, None))[:2]
    pairs = [(ours, theirs) for ours, theirs in zip(used, given, strict=True) if ours is not None]
    if wants_gradient(*(theirs for _, theirs in pairs)) or any(a.data_ptr() != b.data_ptr() for a, b in pairs):
        return None
    rotated = call if rotary is None else call._replace(q=call.q.new_empty(call.q.shape))
    if (decode := prepare_decode(rotated, returns_lse)) is None:
        return None
    append = None if appended is None else prepare_append(appended.cache, appended.k, appended.v, call.q, rotary)
    return Step(append, decode, call.cache.lengths is not None, returns_lse)
