"""A warpgroup's steps in the key kernel, each of which multiplies its 64 keys with one block of queries.

Scores are computed transposed, so P and dS stay in registers for dV and dK.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper.backward import dq_reduce
from longctx_kernels.attention.hopper.backward.row_stats import load_columns
from longctx_kernels.attention.hopper.backward.schedule import block_and_head
from longctx_kernels.attention.hopper.quantize import scales_of_head, scales_seen
from longctx_kernels.attention.hopper.scores import (
    apply_mask,
    apply_selection,
    apply_softcap,
    apply_softcap_scaled,
    optimization_barrier,
)
from longctx_kernels.attention.hopper.tiles import (
    WARPGROUP_ROWS,
    accumulator_layout,
    opaque_zero,
    operand,
    start_matmul,
    wait_matmul,
)
from longctx_kernels.attention.sparse.bits import words_of_keys


@gluon.jit
def run_steps(
    dk: gl.tensor, dv: gl.tensor, context: gl.tuple, GROUP: gl.constexpr, WARPGROUP: gl.constexpr, DV: gl.constexpr
) -> tuple:
    """Return dK and dV after all steps: masked ones, unmasked ones, and masked ones again."""
    pipelines, schedule = context[2], context[3]
    start, stop = schedule.unmasked_start, schedule.unmasked_stop
    if pipelines.reduction is not None:  # step 0, which has no turn, and steps left over take the masked loop
        start = gl.minimum((gl.maximum(start, 1) + 1) & -2, schedule.steps)
        stop = start + (gl.maximum(stop - start, 0) & -2)
    dk, dv = _steps(0, start, dk, dv, context, GROUP, WARPGROUP, DV, True)
    dk, dv = _steps(start, stop, dk, dv, context, GROUP, WARPGROUP, DV, False)
    return _steps(stop, schedule.steps, dk, dv, context, GROUP, WARPGROUP, DV, True)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, dk: gl.tensor, dv: gl.tensor, context: gl.tuple, GROUP: gl.constexpr,
    WARPGROUP: gl.constexpr, DV: gl.constexpr, MASKED: gl.constexpr,
) -> tuple:  # fmt: skip
    pipelines, state = context[2], (dk, dv, _fetch_scales(start, context, GROUP, MASKED))
    if MASKED or pipelines.reduction is None:
        for i in range(start, stop):
            state = _step(i, state, context, GROUP, WARPGROUP, DV, MASKED, None)
    else:  # in pairs the turns at dQ are known; ptxas cannot branch on them while a product runs
        for i in range(start, stop, 2):
            state = _step(i + opaque_zero(i), state, context, GROUP, WARPGROUP, DV, MASKED, WARPGROUP == 0)
            state = _step(i + 1 + opaque_zero(i), state, context, GROUP, WARPGROUP, DV, MASKED, WARPGROUP == 1)
    return state[0], state[1]


@gluon.jit
def _step(
    i: gl.tensor, state: gl.tuple, context: gl.tuple, GROUP: gl.constexpr, WARPGROUP: gl.constexpr, DV: gl.constexpr,
    MASKED: gl.constexpr, TURN: gl.constexpr,
) -> tuple:  # fmt: skip
    """Run step i, and return dK, dV and the next step's FP8 scales.

    The exponentials overlap the product for dP, computing dS overlaps dV's, and storing dS overlaps dK's. TURN says
    whether this warpgroup computes the previous step's dQ. With None, that is decided at run time.
    """
    q_lo, q_hi, pipelines, schedule, inner_scale, scale, quant_scales, selection = context
    bits, own_keys = selection
    dk, dv, fetched = state
    FETCHED: gl.constexpr = len(fetched) > 0
    DK: gl.constexpr = pipelines.v is not None
    QUERIES: gl.constexpr = pipelines.q.tiles.shape[1]
    OWN: gl.constexpr = WARPGROUP * WARPGROUP_ROWS
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(QUERIES))
    only = opaque_zero(i)
    if bits is not None:
        words = words_of_keys(bits, own_keys, block_and_head(schedule, i, GROUP)[0] * QUERIES, QUERIES)
    # Tiles are addressed before the waits, so that nothing stands between a wait and its product.
    k, q, do = pipelines.k.tiles.index(only), pipelines.q.tile(i), pipelines.do.tile(i)
    original_k = k if pipelines.k_originals is None else pipelines.k_originals.index(only)
    original_q = q if pipelines.q_originals is None else pipelines.q_originals.index(pipelines.q.slot(i))
    original_do = do if pipelines.do_originals is None else pipelines.do_originals.index(pipelines.do.slot(i))
    pipelines.q.wait(i)
    if QUERIES == 64:  # once a product runs, a load waits long; twice as many would spill
        lse = load_columns(pipelines.lse.index(pipelines.q.slot(i)))
    if FETCHED:
        q_scales, do_scales = fetched
    elif quant_scales is not None:  # queries that see the same keys are of one document, and so have one scale
        q_scales = pipelines.q_scales.index(pipelines.q.slot(i)).load(ROWS)
    scores = start_matmul(k.slice(OWN, WARPGROUP_ROWS), q)
    pipelines.do.wait(i)
    if DK:
        if quant_scales is None:
            minus_delta = load_columns(pipelines.minus_delta.index(pipelines.do.slot(i)))
        v = pipelines.v.tiles.index(only).slice(OWN, WARPGROUP_ROWS)
        if quant_scales is None:
            dp = warpgroup_mma(v, do.permute((1, 0)), minus_delta.broadcast_to(WARPGROUP_ROWS, QUERIES), is_async=True)
        else:
            dp = start_matmul(v, do)
    if quant_scales is None:
        capped, outer_scales = apply_softcap(wait_matmul(scores, 1 if DK else 0), inner_scale), scale
    else:
        fetched = _fetch_scales(i + 1, context, GROUP, MASKED)  # a step early, to hide their latency
        capped, outer_scales = apply_softcap_scaled(
            wait_matmul(scores, 1 if DK else 0), quant_scales[0] * q_scales, inner_scale, scale
        )
    if QUERIES != 64:
        lse = load_columns(pipelines.lse.index(pipelines.q.slot(i)))
    p = gl.exp2(capped * outer_scales - lse)
    if MASKED:
        p = apply_mask(p, q_lo, q_hi, (schedule.last_block - i // GROUP) * QUERIES, 0.0)
    if bits is not None:
        p = apply_selection(p, words, 0.0)
    if DV:
        p_operand = operand(p, original_do.dtype, dv.shape[1])
        dv = warpgroup_mma(p_operand, original_do, dv, is_async=True)

    if DK:
        if inner_scale is not None:
            p *= 1.0 - capped * capped
        if not DV:
            p = optimization_barrier(p)
            pipelines.k.wait(0)
        dp = wait_matmul(dp, 1 if DV else 0)
        if quant_scales is not None:
            if not FETCHED:
                do_scales = pipelines.do_scales.index(pipelines.do.slot(i)).load(ROWS)
            dp_scales = quant_scales[1] * do_scales
            dp = dp * dp_scales[:, None] + load_columns(pipelines.minus_delta.index(pipelines.do.slot(i)))
        ds = (p * dp).to(original_q.dtype)
        if not DV:
            pipelines.do.release(i)
        ds_operand = operand(ds, ds.dtype, dk.shape[1])
        dk = warpgroup_mma(ds_operand, original_q, dk, is_async=True)

    if pipelines.reduction is not None:
        dq_reduce.store_ds(pipelines.reduction, i, ds, WARPGROUP)
    if DV:
        dv, p_operand = warpgroup_mma_wait(1 if DK else 0, deps=[dv, p_operand])
        pipelines.do.release(i)
    if TURN:
        dq = dq_reduce.start_dq(pipelines.reduction, i - 1, original_k)
    elif TURN is not None:
        fence_async_shared()
        pipelines.reduction.ds.commit(i)
    if DK:
        dk, ds_operand = warpgroup_mma_wait(1 if TURN else 0, deps=[dk, ds_operand])
    pipelines.q.release(i)
    if TURN:
        dq_reduce.finish_dq(pipelines.reduction, i - 1, dq)
        pipelines.reduction.ds.commit(i)
    elif TURN is None and pipelines.reduction is not None:
        dq_reduce.end_step(pipelines.reduction, i, original_k, WARPGROUP)
    return dk, dv, fetched


@gluon.jit
def _fetch_scales(i: gl.tensor, context: gl.tuple, GROUP: gl.constexpr, MASKED: gl.constexpr) -> tuple:
    """Return for each key the scales of the Q and dO that it meets in step i, or () if the loader brings them."""
    q_lo, q_hi, pipelines, schedule, _, _, quant_scales, _ = context
    if quant_scales is None or (pipelines.q_scales is not None and not MASKED):
        scales = ()
    else:
        _, _, q_scales_ptr, do_scales_ptr, tokens = quant_scales
        block, head = block_and_head(schedule, i, GROUP)
        first = block * pipelines.q.tiles.shape[1]
        scales = (  # type: ignore[assignment]
            scales_seen(scales_of_head(q_scales_ptr, head, tokens), first, q_lo, q_hi, MASKED),
            scales_seen(scales_of_head(do_scales_ptr, head, tokens), first, q_lo, q_hi, MASKED),
        )
    return scales
