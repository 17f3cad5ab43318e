"""Divides a mask into dense blocks for cuDNN and a rest for Triton's kernels. It works on the host.

cuDNN builds an execution plan for each new shape, which takes longer than most calls do. So only a mask that is
one shape throughout, as one document is, gets a block of its own size. All others are covered with square tiles of
one size, which need one execution plan however the documents' lengths change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from longctx_kernels.attention.spans import HostLengths

SHORTEST = 1024  # a document, below which cuDNN gains nothing
ROUND = 256  # lengths that are multiples of this recur
LONG = 8192  # from here on, even a length that does not recur repays its execution plan over a model's layers
MAX_ELEMENTS = 2**31 - 1  # of a block's q; PyTorch tells cuDNN's plans apart by 32-bit strides


class Block(NamedTuple):
    """Consecutive sequences, in each of which `queries` see all of `keys`, or with `causal` a triangle."""

    first_query: int
    first_key: int
    queries: int
    keys: int
    causal: bool = False
    sequences: int = 1

    @property
    def rows(self) -> slice:
        return slice(self.first_query, self.first_query + self.sequences * self.queries)

    @property
    def columns(self) -> slice:
        return slice(self.first_key, self.first_key + self.sequences * self.keys)


class Plan(NamedTuple):
    """Each query's blocks cover the start of its span. Blocks that share queries share them all, and are adjacent."""

    blocks: list[Block]
    rest_lo: Tensor | None  # where each span goes on after its blocks; None if one block is the whole call


def make_plan(lo: Tensor, hi: Tensor, keys: int, width: int, insisted: bool) -> Plan:
    """Return the plan for spans on the CPU. `width` is the number of values in a query's heads."""
    if len(lo) * width <= MAX_ELEMENTS:
        for find in (_equal_documents, _ring_step):
            if (plan := find(lo, hi, keys)) is not None and (insisted or _repays_planning(plan.blocks[0])):
                return plan
    return _tiles(lo, hi, tile_size(width))


def plan_from_lengths(lengths: HostLengths, lo: Tensor, width: int, insisted: bool) -> Plan | None:
    """Return the plan if the sequences' lengths settle it, which saves reading the spans. `lo` is not read."""
    queries, keys = max(lengths.queries), max(lengths.keys)
    alike = min(lengths.queries) == queries > 1 and min(lengths.keys) == keys > 1 and lengths.before >= keys - 1
    causal = lengths.after == 0 and queries == keys
    if alike and (causal or lengths.after >= queries - 1) and len(lo) * width <= MAX_ELEMENTS:
        block = Block(0, 0, queries, keys, causal, len(lengths.queries))
        if insisted or _repays_planning(block):
            return Plan([block], None)
    return Plan([], lo) if min(queries, keys, lengths.before + lengths.after + 1) < tile_size(width) else None


def tile_size(width: int) -> int:
    """Return the smallest tile whose work hides its launch and its merge."""
    return 4096 if width >= 4096 else 8192 if width >= 1024 else 16384


def _repays_planning(block: Block) -> bool:
    shorter = min(block.queries, block.keys)
    return shorter >= LONG or (shorter >= SHORTEST and block.queries % ROUND == block.keys % ROUND == 0)


def _equal_documents(lo: Tensor, hi: Tensor, keys: int) -> Plan | None:
    """Match one document, or a batch of equally long ones, that is causal or full."""
    queries = int(torch.searchsorted(lo, 0, right=True))
    if queries < 2 or len(lo) % queries or keys % (count := len(lo) // queries) or keys < 2 * count:
        return None
    block = Block(0, 0, queries, keys // count, sequences=count)
    # Bounds never decrease, so where a sequence's first and last agree, all do.
    starts = torch.arange(0, keys, block.keys, dtype=lo.dtype)
    if not torch.equal(lo[::queries], starts) or not torch.equal(lo[queries - 1 :: queries], starts):
        return None
    if torch.equal(hi[::queries], starts + block.keys) and torch.equal(hi[queries - 1 :: queries], hi[::queries]):
        return Plan([block], None)
    causal = keys == len(lo) and torch.equal(hi, torch.arange(1, keys + 1, dtype=hi.dtype))
    return Plan([block._replace(causal=True)], None) if causal else None


def _ring_step(lo: Tensor, hi: Tensor, keys: int) -> Plan | None:
    """Match one document's staircase of keys, which holds a triangle that starts a few queries late."""
    if lo[-1] > 0:
        return None
    tokens, query = len(lo), torch.arange(len(lo))
    late = int((query + 1 - hi).max().clamp(min=0))
    late += -late % ROUND
    size = tokens - late
    # What the triangle leaves must be little, or tiles do better.
    if size < 2 or 8 * size * (size + 1) // 2 < 7 * int(hi.sum()):
        return None
    return Plan([Block(late, 0, size, size, causal=True)], (query + 1 - late).clamp(min=0).int())


def _tiles(lo: Tensor, hi: Tensor, tile: int) -> Plan:
    """Cover each long document with square tiles, from its last query backwards and from its first key on."""
    if (hi - lo).max() < tile:
        return Plan([], lo)
    first_keys, counts = lo.unique_consecutive(return_counts=True)
    # The rest's spans must not decrease, so no tile may pass the next document's first key.
    limits = torch.cat([first_keys[1:], hi[-1:]])
    documents = torch.stack([first_keys, limits, counts, counts.cumsum(0)], 1)[counts >= tile]
    blocks, rest_lo = [], lo.clone()
    for first_key, limit, count, end in documents.tolist():
        for first_query in range(end - count // tile * tile, end, tile):
            starts = range(first_key, min(int(hi[first_query]), limit) - tile + 1, tile)
            blocks += [Block(first_query, start, tile, tile) for start in starts]
            rest_lo[first_query : first_query + tile] += len(starts) * tile
    return Plan(blocks, rest_lo)
