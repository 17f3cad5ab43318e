"""A warpgroup's part of a forward job, in 8 bits.

The FP8 tensor cores add with about 14 bits, so a long sum stops growing. Each block of keys therefore gets a sum of
its own, which joins the running one in float32. That also lets a row's weights fill FP8's range anew in every block.
The maximum that the running sums refer to stays fixed as in `softmax.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from longctx_kernels.attention.hopper.jobs import Job
from longctx_kernels.attention.hopper.quantize import BLOCK, scales_seen
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, squash_scaled
from longctx_kernels.attention.hopper.softmax import LARGEST_TOTAL
from longctx_kernels.attention.hopper.tiles import (
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    finish_products,
    load_rows,
    start_products,
    threads_sums,
    tile_layout,
    times_rows,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST

LOG2_448 = gl.constexpr(8.807354922057604)  # of FP8's largest number
BALLAST = gl.constexpr(1.5 * 2**23)  # a float32 whose bits, plus an integer below 2^22, are those of their sum
LARGEST_FACTOR = gl.constexpr(2.0**-4)  # of products with ballast, whose offset is then rounded by as much


@gluon.jit
def make_ballast() -> gl.shared_memory_descriptor:
    """A tile whose product with itself is BALLAST throughout. Sums that start there need no conversion to floats."""
    zeros = gl.zeros([BLOCK, 16], gl.int32, gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))
    columns = zeros + gl.arange(0, 16, gl.SliceLayout(0, zeros.type.layout))[None, :]
    tile = gl.where(columns < 12, 1024.0, 0.0).to(gl.bfloat16)
    return gl.allocate_shared_memory(gl.bfloat16, [BLOCK, 16], tile_layout(16, 16), tile)


@gluon.jit
def do_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, spans: gl.tuple, channels: gl.tuple, scales: gl.tuple,
    rounding: gl.tuple,
) -> tuple:  # fmt: skip
    """`rounding` points to the scales of this head's queries, keys and values."""
    given = (job, blocks, channels.q.tile(q_item), spans, channels, scales, rounding)
    # The sums are in units of 2^top.
    out, totals = accumulator(channels.v.tiles.shape[1]), threads_sums(accumulator(BLOCK))
    top = gl.full([WARPGROUP_ROWS], LOWEST, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK)))
    channels.q.wait(q_item)
    # Masked, whole, and masked steps. A second copy of the masked loop would overflow the instruction cache.
    done = 0
    while done < job.steps:
        whole_from = gl.where(done == 0, job.whole_from, job.steps)
        out, totals, top = _steps(done, whole_from, (out, totals, top), given, True)
        done = gl.maximum(job.whole_to, whole_from)
        out, totals, top = _steps(whole_from, done, (out, totals, top), given, False)
        totals = gl.where(totals < LARGEST_TOTAL, totals, float("nan"))
    channels.q.release(q_item)
    total = gl.convert_layout(gl.sum(totals, 1), top.type.layout)
    return times_rows(out, gl.where(total == 0, 0.0, 1.0 / total)), (top + gl.log2(total)) * LN_2


@gluon.jit
def _steps(start: gl.tensor, stop: gl.tensor, state: gl.tuple, given: gl.tuple, MASKED: gl.constexpr) -> tuple:
    """Nothing overlaps within a warpgroup. It then holds only two tiles, and the registers suffice for three."""
    job, blocks, q, spans, channels, scales, rounding = given
    lo_ptr, hi_ptr, first_row, tokens = spans
    q_scales_ptr, k_scales_ptr, v_scales_ptr = rounding
    inner_scale, scale = scales
    out, totals, top = state
    if MASKED:  # loaded anew, since the unmasked loop has no register to spare
        lo, hi = load_rows(lo_ptr, first_row, tokens, BLOCK), load_rows(hi_ptr, first_row, tokens, BLOCK)
        q_scales = load_rows(q_scales_ptr, first_row, tokens, BLOCK)
    else:  # rows that see the same keys are of one document, and so have one scale
        lo, hi, q_scales = 0, 0, gl.broadcast(gl.load(q_scales_ptr + first_row, first_row < tokens, 0.0), top)[0]
    for i in range(blocks + start, blocks + stop):
        key = job.last_key - (i - blocks) * BLOCK
        both_scales = q_scales * scales_seen(k_scales_ptr, key, lo, hi, MASKED)
        v_scales = scales_seen(v_scales_ptr, key, lo, hi, MASKED)
        k, v = channels.k.tile(i), channels.v.tile(i)
        # A row's largest weight is 448, which stands for 448 * 2^offset.
        if MASKED or inner_scale is not None:
            channels.k.wait(i)
            scores, factors = squash_scaled(finish_products(start_products(q, k), 0), both_scales, inner_scale, scale)
            scores *= factors
            if MASKED:
                scores = hide(scores, lo, hi, key, -float("inf"))
            offsets = gl.maximum(gl.max(scores, 1), LOWEST) - LOG2_448
            weights = gl.exp2(scores - offsets[:, None])
        else:
            weights, offsets = _weigh_with_ballast(q, k, i, channels, both_scales * scale)
        if MASKED:
            new_top = gl.maximum(top, offsets)
            decay, top = gl.exp2(top - new_top), new_top
            out, totals = times_rows(out, decay), times_rows(totals, decay)
        shares = gl.exp2(offsets - top)
        totals = computed_by_now(totals + times_rows(threads_sums(weights), shares))
        block_sum = finish_products(_start_sum(_to_fours(weights), v), 0)
        channels.k.release(i)
        out += times_rows(block_sum, shares * v_scales)
    return out, totals, top


@gluon.jit
def _weigh_with_ballast(
    q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, i: gl.tensor, channels: gl.tuple, factors: gl.tensor
) -> tuple:
    """The weights and their offsets. Where the scores are too coarse for it, those are NaN, and the job is repeated."""
    ballast = finish_products(start_products(channels.ballast.slice(0, WARPGROUP_ROWS), channels.ballast), 0)
    ballast = gl.convert_layout(ballast.to(gl.int32, bitcast=True), accumulator_layout(BLOCK, 8), assert_trivial=True)
    channels.k.wait(i)
    bits = finish_products(warpgroup_mma(q, k.permute((1, 0)), ballast, is_async=True), 0)
    offsets = gl.max(bits, 1).to(gl.float32, bitcast=True) * factors - LOG2_448
    weights = gl.exp2(gl.fma(bits.to(gl.float32, bitcast=True), factors[:, None], -offsets[:, None]))
    return weights, gl.fma(factors, gl.where(factors < LARGEST_FACTOR, -BALLAST, float("nan")), offsets)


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
