"""A checked call on a KV cache. Index tensors are contiguous int32, and every head's dims are dense."""

from typing import Any, NamedTuple

from torch import Tensor

MAX_SLOTS = 2**29  # of one sequence, so that a slot plus a window's reach stays an int32


class Cache(NamedTuple):
    """Sequence b has filled its first `lengths[b] + more` slots. What lies beyond them is never read."""

    k: Tensor  # [rows or pages, slots, kv_heads, dim]
    v: Tensor
    rows: Tensor | None  # [batch]: each sequence's row; by default its own number
    pages: Tensor | None  # [batch, pages of a sequence]
    lengths: Tensor | None  # [batch]; zeros by default
    more: int

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.pages is None else self.pages.shape[1])

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return the tensors, in the order in which the kernels take them."""
        return self.k, self.v, self.rows if self.pages is None else self.pages, self.lengths


class Decoding(NamedTuple):
    """The last query lines up with the last filled slot. Each sees from `before` slots before its own to `after`."""

    q: Tensor  # [batch, queries, heads, dim]
    cache: Cache
    before: int
    after: int
    scale: float
    softcap: float | None = None
    starts: Tensor | None = None  # [batch, queries]: no slot before it is seen
    real: Tensor | None = None  # [batch, capacity], boolean: no other slot is seen, but all must be finite
    slopes: Tensor | None = None  # ALiBi: [batch, heads], in float32
    splits: int = 0  # of the keys; 0 chooses

    def tensors(self) -> tuple[Any, ...]:
        """Return the tensors, in the order in which the kernel takes them."""
        return self.q, *self.cache.tensors(), self.starts, self.real, self.slopes


class Rotary(NamedTuple):
    """RoPE: rotates the first 2 * cos.shape[1] dims of new keys, and of the queries, by the angles of their slots."""

    cos: Tensor  # [slots, pairs], contiguous
    sin: Tensor
    interleaved: bool  # whether a pair is two neighbours, and not one dim from each half
    queries_advance: bool  # otherwise all queries take the first new slot's angles
