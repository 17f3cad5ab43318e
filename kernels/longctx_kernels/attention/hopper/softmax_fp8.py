"""A warpgroup's part of a forward job, in 8 bits.

The FP8 tensor cores add with about 14 bits, so a long sum stops growing. Each block of keys therefore gets a sum of
its own, which joins the running one in float32. That also lets a row's weights fill FP8's range anew in every block.
The maximum that the running sums refer to stays fixed as in `softmax.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention.hopper.jobs import Job
from longctx_kernels.attention.hopper.quantize import BLOCK, scales_seen
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, squash_scaled
from longctx_kernels.attention.hopper.softmax import LARGEST_TOTAL
from longctx_kernels.attention.hopper.tiles import (
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    finish_products,
    start_products,
    threads_sums,
    times_rows,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST

LOG2_448 = gl.constexpr(8.807354922057604)  # of FP8's largest number


class Block(NamedTuple):
    """A block of scores. Its weights are 2^(scores * factors - offsets), of which each row's largest is 448."""

    scores: gl.tensor
    factors: gl.tensor
    offsets: gl.tensor
    v_scales: gl.tensor


@gluon.jit
def do_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, lo: gl.tensor, hi: gl.tensor, channels: gl.tuple,
    scales: gl.tuple, rounding: gl.tuple,
) -> tuple:  # fmt: skip
    """`rounding` holds the queries' scales, and pointers to those of this head's keys and values."""
    q = channels.q.tile(q_item)
    given = (job, blocks, q, lo, hi, channels, scales, rounding)
    both_scales, v_scales = _scales_of_step(0, given, True)
    channels.q.wait(q_item)
    channels.k.wait(blocks)
    products = finish_products(start_products(q, channels.k.tile(blocks)), 0)
    channels.k.release(blocks)
    block = _masked_block(products, both_scales, v_scales, 0, given)

    # The sums are in units of 2^top, and do not yet include `block`.
    state = (accumulator(channels.v.tiles.shape[1]), gl.zeros_like(threads_sums(block.scores)), block.offsets, block)
    state = _steps(1, job.whole_from, state, given, True)
    out, totals, top, block = _steps(job.whole_from, job.whole_to, state, given, False)
    totals = gl.where(totals < LARGEST_TOTAL, totals, float("nan"))
    totals = times_rows(totals, gl.where(gl.exp2(block.offsets - top) < LARGEST_TOTAL, 1.0, float("nan")))
    out, totals, top, block = _steps(job.whole_to, job.steps, (out, totals, top, block), given, True)
    channels.q.release(q_item)

    last = blocks + job.steps - 1
    fours, shares, totals = _weigh(block, top, totals)
    channels.v.wait(last)
    pending_sum = _start_sum(fours, channels.v.tile(last))
    total = gl.convert_layout(gl.sum(totals, 1), top.type.layout)
    out += times_rows(finish_products(pending_sum, 0), shares)
    channels.v.release(last)
    return times_rows(out, gl.where(total == 0, 0.0, 1.0 / total)), (top + gl.log2(total)) * LN_2


@gluon.jit
def _steps(start: gl.tensor, stop: gl.tensor, state: gl.tuple, given: gl.tuple, MASKED: gl.constexpr) -> tuple:
    """Block i's products overlap the exponentials of block i - 1, whose values then overlap the maxima of block i.

    Registers hold the running sum and two more tiles. The conversion from integers moves scores from one to the other.
    """
    _, blocks, q, _, _, channels, scales, _ = given
    out, totals, top, block = state
    for i in range(blocks + start, blocks + stop):
        both_scales, v_scales = _scales_of_step(i - blocks, given, MASKED)
        channels.k.wait(i)
        pending_products = start_products(q, channels.k.tile(i))
        fours, shares, totals = _weigh(block, top, totals)
        shares, totals = computed_by_now(shares), computed_by_now(totals)
        channels.v.wait(i - 1)
        pending_sum = _start_sum(fours, channels.v.tile(i - 1))
        products = finish_products(pending_products, 1)
        if not MASKED:
            largest, factors = squash_scaled(gl.max(products, 1)[:, None], both_scales, scales[0], scales[1])
            offsets = computed_by_now(gl.sum(largest * factors, 1) - LOG2_448)
            channels.v.wait(i - 1)  # passes at once
        channels.k.release(i)
        out = computed_by_now(out + times_rows(finish_products(pending_sum, 0), shares))
        channels.v.wait(i - 1)  # so that the scores can take the registers of the sum
        channels.v.release(i - 1)
        if MASKED:
            block = _masked_block(products, both_scales, v_scales, i - blocks, given)
            new_top = gl.maximum(top, block.offsets)
            decay, top = gl.exp2(top - new_top), new_top
            out, totals = times_rows(out, decay), times_rows(totals, decay)
        else:
            block = Block(squash_scaled(products, both_scales, scales[0], scales[1])[0], factors, offsets, v_scales)
    return out, totals, top, block


@gluon.jit
def _scales_of_step(step: gl.tensor, given: gl.tuple, MASKED: gl.constexpr) -> tuple:
    """For each row, that of its products and that of its values."""
    job, _, _, lo, hi, _, _, rounding = given
    q_scales, k_scales_ptr, v_scales_ptr = rounding
    key = job.last_key - step * BLOCK
    v_scales = scales_seen(v_scales_ptr, key, lo, hi, MASKED)
    return q_scales * scales_seen(k_scales_ptr, key, lo, hi, MASKED), gl.broadcast(v_scales, q_scales)[0]


@gluon.jit
def _masked_block(
    products: gl.tensor, both_scales: gl.tensor, v_scales: gl.tensor, step: gl.tensor, given: gl.tuple
) -> Block:
    job, _, _, lo, hi, _, scales, _ = given
    scores, factors = squash_scaled(products, both_scales, scales[0], scales[1])
    scores = hide(scores * factors, lo, hi, job.last_key - step * BLOCK, -float("inf"))
    return Block(scores, gl.zeros_like(factors) + 1, gl.maximum(gl.max(scores, 1), LOWEST) - LOG2_448, v_scales)


@gluon.jit
def _weigh(block: Block, top: gl.tensor, totals: gl.tensor) -> tuple:
    """The block's weights in FP8, what their sum of values counts for in each row, and the totals with them."""
    weights, shares = gl.exp2(block.scores * block.factors - block.offsets[:, None]), gl.exp2(block.offsets - top)
    return _to_fours(weights), shares * block.v_scales, totals + times_rows(threads_sums(weights), shares)


@gluon.jit
def _to_fours(weights: gl.tensor) -> gl.tensor:
    """Of every 16 columns, the four that a thread holds. V's keys are in that order."""
    even, odd = gl.split(weights.reshape([WARPGROUP_ROWS, BLOCK // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return gl.inline_asm_elementwise(
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
        " mov.b32 $0, {low, high}; }",
        "=r,f,f,f,f", [first, second, third, fourth], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _start_sum(fours: gl.tensor, v: gl.shared_memory_descriptor) -> gl.tensor:
    even = gl.join(fours.to(gl.int8), (fours >> 16).to(gl.int8))
    odd = gl.join((fours >> 8).to(gl.int8), (fours >> 24).to(gl.int8))
    weights = gl.join(even, odd).reshape([WARPGROUP_ROWS, BLOCK]).to(gl.float8e4nv, bitcast=True)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(v.shape[0], 8), 4)
    return start_products(gl.convert_layout(weights, LAYOUT, assert_trivial=True), v)
