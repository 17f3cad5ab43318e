"""A selection as a mask of bits, which the dense kernels apply to each tile of scores.

Each query has a ring of bits, in which key j lies at `j % ring`. The ring covers the query's span, and the spans hide
every other key, so the mask grows with the number of queries alone.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.sparse.settings import ring_blocks
from longctx_kernels.runtime import cdiv

_PADDING = 256  # of the queries, so that a kernel's last tile loads its words without a mask


class Bits(NamedTuple):
    """One argument of a kernel."""

    ptr: Any  # int32 words
    stride: Any  # from a row's word to its next
    ring: Any  # in keys; a power of two
    shift: Any  # log2 of the keys that share a bit


def bits_of_queries(problem: Problem) -> Bits | None:
    """Return the mask as [ring / 32, queries] words, each for 32 keys, or None without a selection."""
    return None if problem.indices is None else _mask(problem, transposed=False)


def bits_of_keys(problem: Problem) -> Bits | None:
    """Return the mask as [queries / 32, blocks in the ring] words, each for 32 queries, or None without a selection."""
    return None if problem.indices is None else _mask(problem, transposed=True)


def _mask(problem: Problem, transposed: bool) -> Bits:
    assert problem.indices is not None
    (tokens, count), blocks, size = problem.indices.shape, ring_blocks(problem), problem.block_size
    padded = (cdiv(tokens, _PADDING) + 1) * _PADDING
    shape = (padded // 32, blocks) if transposed else (blocks * size // 32, padded)
    words = torch.zeros(shape, dtype=torch.int32, device=problem.indices.device)
    bits = Bits(words, shape[1], blocks * size, size.bit_length() - 1 if transposed else 0)
    _set_bits[(cdiv(tokens, 32),)](bits, problem.indices, problem.lo, problem.hi, tokens, count, size, transposed)
    return bits


@triton.jit(do_not_specialize=["tokens", "count"])
def _set_bits(
    bits: Bits, indices_ptr: tl.tensor, lo_ptr: tl.tensor, hi_ptr: tl.tensor, tokens: tl.int32, count: tl.int32,
    SIZE: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    queries = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    lo, hi = tl.load(lo_ptr + queries, queries < tokens, 0), tl.load(hi_ptr + queries, queries < tokens, 0)
    for first in range(0, count, 32):
        columns = first + tl.arange(0, 32)[None, :]
        key = tl.load(indices_ptr + queries.to(tl.int64) * count + columns, (lo < hi) & (columns < count), -1) * SIZE
        inside, place = (key + SIZE > lo) & (key < hi), key & (bits.ring - 1)
        if TRANSPOSED:
            offsets, ones = (queries // 32).to(tl.int64) * bits.stride + (place >> bits.shift), 1 << (queries % 32)
        else:
            offsets, ones = (place // 32).to(tl.int64) * bits.stride + queries, ((1 << SIZE) - 1) << (place % 32)
        tl.atomic_or(bits.ptr + offsets, tl.broadcast_to(ones, 32, 32), inside, sem="relaxed")


@triton.jit
def words_of_queries(bits: Bits, queries: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr) -> tuple:
    """Load the words of a tile whose rows are `queries`. Its columns start at a multiple of their number."""
    return _load_words(bits, queries, first_key & (bits.ring - 1), KEYS)


@triton.jit
def words_of_keys(bits: Bits, keys: tl.tensor, first_query: tl.tensor, QUERIES: tl.constexpr) -> tuple:
    """Load the words of a transposed tile, whose rows are `keys`."""
    return _load_words(bits, (keys & (bits.ring - 1)) >> bits.shift, first_query, QUERIES)


@triton.jit
def _load_words(bits: Bits, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    words = ()
    for n in tl.static_range((COLUMNS + 31) // 32):
        word = tl.load(bits.ptr + tl.cast((first >> 5) + n, tl.int64) * bits.stride + rows)
        words += (word >> (first & 31) if COLUMNS < 32 else word,)  # type: ignore[assignment]
    return words


@triton.jit
def hide_unselected(scores: tl.tensor, words: tl.tuple, columns: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    """Return `scores` with FILL wherever a bit is clear. `columns` is a row vector that counts from 0.

    Only bits 1 and 2 of a column differ between the threads of a tensor-core product. With those shifted out of the
    word first, each score tests a constant bit.
    """
    word = words[0][:, None]
    for n in tl.static_range(1, len(words)):
        word = tl.where(columns >> 5 == n, words[n][:, None], word)
    return tl.where((word >> (columns & 6)) & (1 << (columns & 25)) != 0, scores, FILL)
