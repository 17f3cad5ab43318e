"""The one mask: query i sees the keys lo[i] <= j < hi[i], and neither bound ever decreases."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx_kernels.runtime import require

Device = torch.device | str | int | None

MAX_TOKENS = 2**31 - 1024  # positions are int32, and a kernel's last tile reaches past the end


class Spans:
    """Which keys each query sees: query `i` sees the keys `lo[i] <= j < hi[i]` out of `keys`.

    Neither `lo` nor `hi` may decrease. Bad values raise ValueError on a CPU. On a GPU they trip a
    device-side assertion, so that building spans never waits for the device.
    """

    def __init__(self, lo: Tensor, hi: Tensor, keys: int) -> None:
        _check_index_pair("lo and hi", lo, hi)
        if not 0 <= keys <= MAX_TOKENS or len(lo) > MAX_TOKENS:
            raise ValueError(f"spans hold from 0 to {MAX_TOKENS} queries and keys, not {len(lo)} and {keys}")
        inside = ((lo >= 0) & (lo <= hi) & (hi <= keys)).all()
        require(inside & _never_decreases(lo) & _never_decreases(hi), _BAD_SPANS)
        # Copies, so that what was checked cannot change under the kernels.
        self._lo, self._hi = (t.to(torch.int32, copy=True).contiguous() for t in (lo, hi))
        self._keys = keys
        if not torch.compiler.is_compiling():
            _caches[self._lo.untyped_storage()] = {}

    @property
    def lo(self) -> Tensor:
        return self._resolved()._lo

    @property
    def hi(self) -> Tensor:
        return self._resolved()._hi

    @property
    def keys(self) -> int:
        return self._resolved()._keys

    @staticmethod
    def causal(lengths: Sequence[int], window: int | None = None, device: Device = None) -> Spans:
        """Packed documents in which a token sees itself and those before it, `window` tokens at most."""
        return _from_lengths(lengths, True, window, device)

    @staticmethod
    def full(lengths: Sequence[int], device: Device = None) -> Spans:
        """Packed documents in which a token sees its whole document."""
        return _from_lengths(lengths, False, None, device)

    @staticmethod
    def from_cu_seqlens(cu_q: Tensor, cu_k: Tensor, causal: bool = True, window: int | None = None) -> Spans:
        """Packed sequences, from the cumulative lengths of their queries and of their keys.

        A sequence's last query lines up with its last key. Without `causal`, `window` reaches both ways.
        Queries past the last sequence see nothing. `attention` supplies the number of queries and keys, so
        it never waits for the device; reading `lo`, `hi` or `keys` yourself does.
        """
        return SequenceSpans(cu_q, cu_k, *_reach(causal, window))

    def _resolved(self) -> Spans:
        return self

    def _sized(self, tokens: int, keys: int) -> Spans:
        """Return these spans for tensors of `tokens` queries and `keys` keys."""
        if self._lo.numel() != tokens or self._keys != keys:
            raise ValueError(
                f"the spans are for {len(self._lo)} queries and {self._keys} keys, but q has {tokens} and k has {keys}"
            )
        return self


class Places(NamedTuple):
    """For each query: its sequence, that sequence's keys `first:end`, and the key that it lines up with."""

    sequence: Tensor
    first: Tensor
    end: Tensor
    diagonal: Tensor


class HostLengths(NamedTuple):
    """What the host knows of some spans: their sequences' lengths, and how far from its diagonal a query sees."""

    queries: Sequence[int]
    keys: Sequence[int]
    before: int
    after: int


class SequenceSpans(Spans):
    """Each query sees from `before` keys before its diagonal to `after` after it, within its sequence.

    Their sizes are known only to the device, until `attention` sees the tensors.
    """

    def __init__(self, cu_q: Tensor, cu_k: Tensor, before: int, after: int) -> None:
        _check_index_pair("cu_q and cu_k", cu_q, cu_k)
        if len(cu_q) == 0:
            raise ValueError("cu_q and cu_k are empty; cumulative lengths start with 0")
        from_zero = (cu_q[0] == 0) & (cu_k[0] == 0)
        require(from_zero & _never_decreases(cu_q) & _never_decreases(cu_k), _BAD_CU_SEQLENS)
        self._cu_q, self._cu_k = (t.to(torch.int64, copy=True).contiguous() for t in (cu_q, cu_k))
        self._before, self._after = before, after
        self._last_sized: Spans | None = None

    def places(self, tokens: int) -> Places:
        query = torch.arange(tokens, device=self._cu_q.device)
        sequence = torch.searchsorted(self._cu_q, query, right=True) - 1
        following = (sequence + 1).clamp(max=len(self._cu_q) - 1)
        first, end = self._cu_k[sequence], self._cu_k[following]
        return Places(sequence, first, end, query - self._cu_q[following] + end)

    def _resolved(self) -> Spans:
        return self._sized(int(self._cu_q[-1]), int(self._cu_k[-1]))

    def _sized(self, tokens: int, keys: int) -> Spans:
        if torch.compiler.is_compiling():
            return self._build(tokens, keys)
        last = self._last_sized
        if last is None or (len(last._lo), last._keys) != (tokens, keys):
            with torch.inference_mode(False):  # a later call may need to save the bounds for its backward
                last = self._last_sized = self._build(tokens, keys)
        return last

    def _build(self, tokens: int, keys: int) -> Spans:
        require((self._cu_q[-1] <= tokens) & (self._cu_k[-1] <= keys), "cu_seqlens reach past the end of q or k")
        _, first, end, diagonal = self.places(tokens)
        lo, hi = (diagonal - self._before).clamp(first, end), (diagonal + (self._after + 1)).clamp(first, end)
        return Spans(lo, hi, keys)


def checked_spans(spans: Spans, q: Tensor, k: Tensor) -> Spans:
    """Return a caller's spans for these queries and keys, or raise ValueError if they do not fit them."""
    if not isinstance(spans, Spans):
        raise ValueError(f"spans must be a Spans, such as Spans.causal([tokens]), not a {type(spans).__name__}")
    spans = spans._sized(q.shape[0], k.shape[0])
    if spans.lo.device != q.device:
        raise ValueError(f"the spans are on {spans.lo.device}, but q is on {q.device}")
    return spans


def can_cache(lo: Tensor) -> bool:
    """Return whether `cache_of` takes this bound. One that is being traced has no address."""
    return not torch.compiler.is_compiling() and type(lo) is Tensor


def cache_of(lo: Tensor, hi: Tensor) -> dict[Any, Any]:
    """Return a dict for what follows from the contents of these bounds. It lives as long as they do.

    It holds a `HostLengths`, under that class, if the host knows them.
    Bounds that no `Spans` made get a new dict each time, since a compiled graph reuses its buffers.
    """
    versions = [None if bound.is_inference() else bound._version for bound in (lo, hi)]
    key = lo.data_ptr(), hi.data_ptr(), lo.numel(), *versions
    return _caches.get(lo.untyped_storage(), {}).setdefault(key, {})


# By storage, because autograd and checkpointing hand the backward other tensors over the same memory.
_caches: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, dict[Any, Any]]] = weakref.WeakKeyDictionary()


def queries_of_keys(lo: Tensor, hi: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Return the transposed spans: key j is seen by the queries q_lo[j] <= i < q_hi[j], and a surplus key by none."""
    key = torch.arange(keys, dtype=torch.int32, device=lo.device)
    q_lo = torch.searchsorted(hi, key, right=True, out_int32=True)
    q_hi = torch.searchsorted(lo, key, right=True, out_int32=True)
    return q_lo, q_hi


_BAD_SPANS = "spans need 0 <= lo <= hi <= keys, and lo and hi must never decrease"
_BAD_CU_SEQLENS = "cu_seqlens must start at 0 and never decrease"


def _from_lengths(lengths: Sequence[int], causal: bool, window: int | None, device: Device) -> Spans:
    lengths = [operator.index(length) for length in lengths]
    if any(length < 0 for length in lengths):
        raise ValueError(f"a document's length cannot be negative, and one is {min(lengths)}")
    ends = [0, *itertools.accumulate(lengths)]
    cu = torch.tensor(ends).to(device=device, non_blocking=True)
    reach = _reach(causal, window)
    spans = SequenceSpans(cu, cu, *reach)._build(ends[-1], ends[-1])
    if can_cache(spans.lo):
        cache_of(spans.lo, spans.hi)[HostLengths] = HostLengths(lengths, lengths, *reach)
    return spans


def _reach(causal: bool, window: int | None) -> tuple[int, int]:
    if window is not None and operator.index(window) < 1:
        raise ValueError(f"window counts the query itself, so it is at least 1, not {window}")
    before = MAX_TOKENS if window is None else min(window - 1, MAX_TOKENS)
    return before, 0 if causal else before


def _check_index_pair(names: str, a: Tensor, b: Tensor) -> None:
    if not all(isinstance(t, Tensor) and t.dtype in (torch.int32, torch.int64) for t in (a, b)):
        raise ValueError(f"{names} must be int32 or int64 tensors")
    if a.ndim != 1 or a.shape != b.shape or a.device != b.device:
        raise ValueError(
            f"{names} must be vectors of one length on one device, "
            f"not {tuple(a.shape)} on {a.device} and {tuple(b.shape)} on {b.device}"
        )


def _never_decreases(values: Tensor) -> Tensor:
    return (values[1:] >= values[:-1]).all()
