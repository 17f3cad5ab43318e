"""A warpgroup's part of a forward job, in 8 bits.

The FP8 tensor cores add with about 14 bits, so a long sum stops growing. Each block of keys therefore gets a sum of
its own, which joins the running one in float32. That also lets a row's weights fill FP8's range anew in every block.
The maximum that the running sums refer to stays fixed as in `softmax.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from longctx_kernels.attention.hopper.forward.softmax import MAX_ROW_SUM
from longctx_kernels.attention.hopper.jobs import Job
from longctx_kernels.attention.hopper.quantize import BLOCK, scales_seen
from longctx_kernels.attention.hopper.scores import apply_mask, apply_softcap_scaled, optimization_barrier
from longctx_kernels.attention.hopper.tiles import (
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    load_rows,
    scale_rows,
    start_matmul,
    thread_row_sums,
    tile_layout,
    wait_matmul,
)
from longctx_kernels.attention.tiling import LN_2, LOWEST

LOG2_448 = gl.constexpr(8.807354922057604)  # of FP8's largest number
MAGIC = gl.constexpr(1.5 * 2**23)  # a float32 whose bits, plus an integer below 2^22, are those of their sum
LARGEST_FACTOR = gl.constexpr(2.0**-4)  # of scores that start at MAGIC, whose offset is then rounded by as much


@gluon.jit
def make_magic_tile() -> gl.shared_memory_descriptor:
    """Return a tile whose product with itself is MAGIC throughout. Integer sums that start there are floats' bits."""
    zeros = gl.zeros([BLOCK, 16], gl.int32, gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))
    columns = zeros + gl.arange(0, 16, gl.SliceLayout(0, zeros.type.layout))[None, :]
    tile = gl.where(columns < 12, 1024.0, 0.0).to(gl.bfloat16)
    return gl.allocate_shared_memory(gl.bfloat16, [BLOCK, 16], tile_layout(16, 16), tile)


@gluon.jit
def run_job(
    job: Job, q_item: gl.tensor, blocks: gl.tensor, spans: gl.tuple, pipelines: gl.tuple, scales: gl.tuple,
    quant_scales: gl.tuple,
) -> tuple:  # fmt: skip
    """Return a warpgroup's `out` and `lse`. `quant_scales` points to the scales of this head's Q, K and V."""
    context = (job, blocks, pipelines.q.tile(q_item), spans, pipelines, scales, quant_scales)
    # The sums are in units of 2^row_max.
    out, row_sums = accumulator(pipelines.v.tiles.shape[1]), thread_row_sums(accumulator(BLOCK))
    row_max = gl.full([WARPGROUP_ROWS], LOWEST, gl.float32, gl.SliceLayout(1, accumulator_layout(BLOCK)))
    pipelines.q.wait(q_item)
    # Masked, unmasked, and masked steps. A second masked loop would overflow the instruction cache.
    done = 0
    while done < job.steps:
        unmasked_start = gl.where(done == 0, job.unmasked_start, job.steps)
        out, row_sums, row_max = _steps(done, unmasked_start, (out, row_sums, row_max), context, True)
        done = gl.maximum(job.unmasked_stop, unmasked_start)
        out, row_sums, row_max = _steps(unmasked_start, done, (out, row_sums, row_max), context, False)
        row_sums = gl.where(row_sums < MAX_ROW_SUM, row_sums, float("nan"))
    pipelines.q.release(q_item)
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout)
    return scale_rows(out, gl.where(row_sum == 0, 0.0, 1.0 / row_sum)), (row_max + gl.log2(row_sum)) * LN_2


@gluon.jit
def _steps(start: gl.tensor, stop: gl.tensor, state: gl.tuple, context: gl.tuple, MASKED: gl.constexpr) -> tuple:
    """Run the steps `start:stop`. Nothing overlaps within a warpgroup, which leaves registers for three of them."""
    job, blocks, q, spans, pipelines, scales, quant_scales = context
    lo_ptr, hi_ptr, first_row, tokens = spans
    q_scales_ptr, k_scales_ptr, v_scales_ptr = quant_scales
    inner_scale, scale = scales
    out, row_sums, row_max = state
    if MASKED:  # loaded anew, since the unmasked loop has no register to spare
        lo, hi = load_rows(lo_ptr, first_row, tokens, BLOCK), load_rows(hi_ptr, first_row, tokens, BLOCK)
        q_scales = load_rows(q_scales_ptr, first_row, tokens, BLOCK)
    else:  # rows that see the same keys are of one document, and so have one scale
        lo, hi, q_scales = 0, 0, gl.broadcast(gl.load(q_scales_ptr + first_row, first_row < tokens, 0.0), row_max)[0]
    for i in range(blocks + start, blocks + stop):
        key = job.last_key - (i - blocks) * BLOCK
        both_scales = q_scales * scales_seen(k_scales_ptr, key, lo, hi, MASKED)
        v_scales = scales_seen(v_scales_ptr, key, lo, hi, MASKED)
        k, v = pipelines.k.tile(i), pipelines.v.tile(i)
        # A row's largest weight is 448, which stands for 448 * 2^offset.
        if MASKED or inner_scale is not None:
            pipelines.k.wait(i)
            scores, factors = apply_softcap_scaled(wait_matmul(start_matmul(q, k), 0), both_scales, inner_scale, scale)
            scores *= factors
            if MASKED:
                scores = apply_mask(scores, lo, hi, key, -float("inf"))
            offsets = gl.maximum(gl.max(scores, 1), LOWEST) - LOG2_448
            weights = gl.exp2(scores - offsets[:, None])
        else:
            weights, offsets = _weights_by_magic(q, k, i, pipelines, both_scales * scale)
        if MASKED:
            new_max = gl.maximum(row_max, offsets)
            decay, row_max = gl.exp2(row_max - new_max), new_max
            out, row_sums = scale_rows(out, decay), scale_rows(row_sums, decay)
        shares = gl.exp2(offsets - row_max)
        row_sums = optimization_barrier(row_sums + scale_rows(thread_row_sums(weights), shares))
        block_sum = wait_matmul(_start_sum(_to_fours(weights), v), 0)
        pipelines.k.release(i)
        out += scale_rows(block_sum, shares * v_scales)
    return out, row_sums, row_max


@gluon.jit
def _weights_by_magic(
    q: gl.shared_memory_descriptor,
    k: gl.shared_memory_descriptor,
    i: gl.tensor,
    pipelines: gl.tuple,
    factors: gl.tensor,
) -> tuple:
    """Return a block's weights and their offsets, with no conversion of the integer scores to floats.

    Where the scores are too coarse for that, the offsets are NaN, and the job is repeated.
    """
    magic = wait_matmul(start_matmul(pipelines.magic.slice(0, WARPGROUP_ROWS), pipelines.magic), 0)
    magic = gl.convert_layout(magic.to(gl.int32, bitcast=True), accumulator_layout(BLOCK, 8), assert_trivial=True)
    pipelines.k.wait(i)
    bits = wait_matmul(warpgroup_mma(q, k.permute((1, 0)), magic, is_async=True), 0)
    offsets = gl.max(bits, 1).to(gl.float32, bitcast=True) * factors - LOG2_448
    weights = gl.exp2(gl.fma(bits.to(gl.float32, bitcast=True), factors[:, None], -offsets[:, None]))
    return weights, gl.fma(factors, gl.where(factors < LARGEST_FACTOR, -MAGIC, float("nan")), offsets)


@gluon.jit
def _to_fours(weights: gl.tensor) -> gl.tensor:
    """Return the weights in FP8, four to an int32: those of every 16 columns that a thread holds, as V orders them."""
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
    """Start weights @ V, from the weights of `_to_fours`."""
    even = gl.join(fours.to(gl.int8), (fours >> 16).to(gl.int8))
    odd = gl.join((fours >> 8).to(gl.int8), (fours >> 24).to(gl.int8))
    weights = gl.join(even, odd).reshape([WARPGROUP_ROWS, BLOCK]).to(gl.float8e4nv, bitcast=True)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(v.shape[0], 8), 4)
    return start_matmul(gl.convert_layout(weights, LAYOUT, assert_trivial=True), v)
