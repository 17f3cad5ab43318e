"""The scalar and elementwise pieces that the `triton` and `hopper` kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The running maximum starts here, not at -inf, so a row that has seen no key never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def blocks_seen(lo_ptr: tl.tensor, hi_ptr: tl.tensor, first: tl.tensor, last: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Return the blocks that rows first..last see: some of `start:stop`, and all of `whole_start:whole_stop`.

    Spans never decrease, so the first and last rows settle both ranges.
    """
    start = tl.load(lo_ptr + first) // BLOCK
    stop = (tl.load(hi_ptr + last) + BLOCK - 1) // BLOCK
    whole_start = tl.minimum((tl.load(lo_ptr + last) + BLOCK - 1) // BLOCK, stop)
    whole_stop = tl.maximum(tl.load(hi_ptr + first) // BLOCK, whole_start)
    return start, whole_start, whole_stop, stop


@triton.jit
def query_tile(ROWS: tl.constexpr, GROUP: tl.constexpr) -> tuple:
    """Return this program's first row, head and KV head, on a grid of (tiles * GROUP, KV heads).

    Under a causal mask the last tiles are the longest, so they start first. Neighbouring programs share a KV
    head, which keeps its blocks in L2.
    """
    kv_head = tl.program_id(1)
    first_row = (tl.num_programs(0) // GROUP - 1 - tl.program_id(0) // GROUP) * ROWS
    return first_row, kv_head * GROUP + tl.program_id(0) % GROUP, kv_head


@triton.jit
def backward_lse(lse: tl.tensor) -> tl.tensor:
    """Return the LSE in base 2. A row that saw no key gets +inf, which makes its weights 0."""
    return tl.where(lse == -float("inf"), float("inf"), lse * LOG2_E)
