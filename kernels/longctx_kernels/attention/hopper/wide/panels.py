"""How the wide backward cuts the queries into panels, and where a panel's P and dS lie in the scratch buffer."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.runtime import cdiv

BLOCK = gl.constexpr(64)  # the scratch buffer holds contiguous blocks of [64 queries, 64 keys]
TILE_ROWS = gl.constexpr(128)  # every product is computed in tiles of [128, 256], a BLOCK of its inner dim a step
TILE_COLUMNS = gl.constexpr(256)
STAGES = gl.constexpr(4)

MOST_ROWS = 8192  # gives dQ 128 tiles, about one for each multiprocessor
MOST_ROW_TILES = gl.constexpr(MOST_ROWS // TILE_ROWS.value)
SMALL_SCRATCH_BYTES = 2**28


class Panel(NamedTuple):
    """The queries `first_query:first_query + queries` of the heads `first_head:first_head + heads`.

    In the scratch buffer P comes first and then dS, each as [heads, queries / 64, key_blocks] blocks.
    """

    first_query: gl.tensor
    queries: gl.tensor  # a multiple of TILE_ROWS; the last panel may reach past the last token
    first_head: gl.tensor
    heads: gl.tensor  # a divisor of a group, or whole groups
    key_blocks: gl.tensor


def padded(count: int) -> int:
    """Return a number of keys or dims, rounded up to whole tiles."""
    return cdiv(count, TILE_COLUMNS.value) * TILE_COLUMNS.value


def panel_shape(q: Tensor, k: Tensor) -> tuple[int, int, int]:
    """Return a panel's queries, heads and key blocks, such that the scratch buffer is at most twice as large as q.

    A buffer of up to SMALL_SCRATCH_BYTES is always allowed, and so is one tile of rows.
    """
    (tokens, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    padded_keys = padded(keys)
    rows = min(MOST_ROWS, max(2 * q.nbytes, SMALL_SCRATCH_BYTES) // (2 * padded_keys * q.element_size()))
    tiles, most_tiles = cdiv(tokens, TILE_ROWS.value), max(1, rows // TILE_ROWS.value)
    panel_tiles = cdiv(tiles, cdiv(tiles, most_tiles))  # panels of equal size
    group = heads // kv_heads
    panel_heads = next(
        count
        for count in range(min(heads, most_tiles // panel_tiles), 0, -1)
        if heads % count == 0 and (group % count == 0 or count % group == 0)
    )
    return panel_tiles * TILE_ROWS.value, panel_heads, padded_keys // BLOCK.value


@gluon.jit
def block_of_p(panel: Panel, head: gl.tensor, query: gl.tensor, key: gl.tensor) -> gl.tensor:
    """Return the number of the scratch block that holds this entry of P."""
    row = (head - panel.first_head) * panel.queries + query - panel.first_query
    return row // BLOCK * panel.key_blocks + key // BLOCK


@gluon.jit
def blocks_of_p(panel: Panel) -> gl.tensor:
    """Return how many scratch blocks P takes. Each block of dS lies that far behind the same block of P."""
    return panel.heads * (panel.queries // BLOCK) * panel.key_blocks


@gluon.jit
def keys_seen(lo_ptr: gl.tensor, hi_ptr: gl.tensor, first_row: gl.tensor, tokens: gl.tensor) -> tuple:
    """Return the range of keys that a tile of queries sees, which is empty if the tile lies past the last token."""
    last_row = gl.minimum(first_row + TILE_ROWS, tokens) - 1
    return gl.load(lo_ptr + first_row, first_row < tokens, 0), gl.load(hi_ptr + last_row, first_row < tokens, 0)
