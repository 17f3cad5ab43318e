"""A warpgroup's steps in the key kernel, each of which takes its 64 keys past one block of queries.

Scores are computed transposed, so P and dS stay in registers for dV and dK.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper import dq_relay
from longctx_kernels.attention.hopper.quantize import scales_of_head, scales_seen
from longctx_kernels.attention.hopper.query_sums import load_columns
from longctx_kernels.attention.hopper.scores import computed_by_now, hide, squash, squash_scaled
from longctx_kernels.attention.hopper.tiles import (
    WARPGROUP_ROWS,
    accumulator_layout,
    finish_products,
    opaque_zero,
    operand,
    start_products,
)
from longctx_kernels.attention.hopper.walk import block_and_head


@gluon.jit
def walk_queries(
    dk: gl.tensor, dv: gl.tensor, given: gl.tuple, GROUP: gl.constexpr, WARPGROUP: gl.constexpr, DV: gl.constexpr
) -> tuple:
    channels, walk = given[2], given[3]
    start, stop = walk.whole_from, walk.whole_to
    if channels.relay is not None:  # step 0, which has no turn, and steps left over take the masked loop
        start = gl.minimum((gl.maximum(start, 1) + 1) & -2, walk.steps)
        stop = start + (gl.maximum(stop - start, 0) & -2)
    dk, dv = _steps(0, start, dk, dv, given, GROUP, WARPGROUP, DV, True)
    dk, dv = _steps(start, stop, dk, dv, given, GROUP, WARPGROUP, DV, False)
    return _steps(stop, walk.steps, dk, dv, given, GROUP, WARPGROUP, DV, True)


@gluon.jit
def _steps(
    start: gl.tensor, stop: gl.tensor, dk: gl.tensor, dv: gl.tensor, given: gl.tuple, GROUP: gl.constexpr,
    WARPGROUP: gl.constexpr, DV: gl.constexpr, MASKED: gl.constexpr,
) -> tuple:  # fmt: skip
    channels, state = given[2], (dk, dv, _fetch_scales(start, given, GROUP, MASKED))
    if MASKED or channels.relay is None:
        for i in range(start, stop):
            state = _step(i, state, given, GROUP, WARPGROUP, DV, MASKED, None)
    else:  # in pairs the turns at dQ are known; ptxas cannot branch on them while a product runs
        for i in range(start, stop, 2):
            state = _step(i + opaque_zero(i), state, given, GROUP, WARPGROUP, DV, MASKED, WARPGROUP == 0)
            state = _step(i + 1 + opaque_zero(i), state, given, GROUP, WARPGROUP, DV, MASKED, WARPGROUP == 1)
    return state[0], state[1]


@gluon.jit
def _step(
    i: gl.tensor, state: gl.tuple, given: gl.tuple, GROUP: gl.constexpr, WARPGROUP: gl.constexpr, DV: gl.constexpr,
    MASKED: gl.constexpr, TURN: gl.constexpr,
) -> tuple:  # fmt: skip
    """The exponentials overlap the product for dP, and dS the one for dV. Its store overlaps dK's.

    TURN says whether this warpgroup computes the previous step's dQ. With None, the relay decides.
    """
    q_lo, q_hi, channels, walk, inner_scale, scale, rounding = given
    dk, dv, fetched = state
    FETCHED: gl.constexpr = len(fetched) > 0
    DK: gl.constexpr = channels.v is not None
    QUERIES: gl.constexpr = channels.q.tiles.shape[1]
    OWN: gl.constexpr = WARPGROUP * WARPGROUP_ROWS
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(QUERIES))
    only = opaque_zero(i)
    # Tiles are addressed before the waits, so that nothing stands between a wait and its product.
    k, q, do = channels.k.tiles.index(only), channels.q.tile(i), channels.do.tile(i)
    original_k = k if channels.k_originals is None else channels.k_originals.index(only)
    original_q = q if channels.q_originals is None else channels.q_originals.index(channels.q.slot(i))
    original_do = do if channels.do_originals is None else channels.do_originals.index(channels.do.slot(i))
    channels.q.wait(i)
    if QUERIES == 64:  # once a product runs, a load waits long; twice as many would spill
        lse = load_columns(channels.lse.index(channels.q.slot(i)))
    if FETCHED:
        q_scales, do_scales = fetched
    elif rounding is not None:  # queries that see the same keys are of one document, and so have one scale
        q_scales = channels.q_scales.index(channels.q.slot(i)).load(ROWS)
    scores = start_products(k.slice(OWN, WARPGROUP_ROWS), q)
    channels.do.wait(i)
    if DK:
        if rounding is None:
            minus_delta = load_columns(channels.minus_delta.index(channels.do.slot(i)))
        v = channels.v.tiles.index(only).slice(OWN, WARPGROUP_ROWS)
        if rounding is None:
            dp = warpgroup_mma(v, do.permute((1, 0)), minus_delta.broadcast_to(WARPGROUP_ROWS, QUERIES), is_async=True)
        else:
            dp = start_products(v, do)
    if rounding is None:
        squashed, outer_scales = squash(finish_products(scores, 1 if DK else 0), inner_scale), scale
    else:
        fetched = _fetch_scales(i + 1, given, GROUP, MASKED)  # a step early, to hide their latency
        squashed, outer_scales = squash_scaled(
            finish_products(scores, 1 if DK else 0), rounding[0] * q_scales, inner_scale, scale
        )
    if QUERIES != 64:
        lse = load_columns(channels.lse.index(channels.q.slot(i)))
    p = gl.exp2(squashed * outer_scales - lse)
    if MASKED:
        p = hide(p, q_lo, q_hi, (walk.last_block - i // GROUP) * QUERIES, 0.0)
    if DV:
        p_operand = operand(p, original_do.dtype, dv.shape[1])
        dv = warpgroup_mma(p_operand, original_do, dv, is_async=True)

    if DK:
        if inner_scale is not None:
            p *= 1.0 - squashed * squashed
        if not DV:
            p = computed_by_now(p)
            channels.k.wait(0)
        dp = finish_products(dp, 1 if DV else 0)
        if rounding is not None:
            if not FETCHED:
                do_scales = channels.do_scales.index(channels.do.slot(i)).load(ROWS)
            dp_scales = rounding[1] * do_scales
            dp = dp * dp_scales[:, None] + load_columns(channels.minus_delta.index(channels.do.slot(i)))
        ds = (p * dp).to(original_q.dtype)
        if not DV:
            channels.do.release(i)
        ds_operand = operand(ds, ds.dtype, dk.shape[1])
        dk = warpgroup_mma(ds_operand, original_q, dk, is_async=True)

    if channels.relay is not None:
        dq_relay.store_ds(channels.relay, i, ds, WARPGROUP)
    if DV:
        dv, p_operand = warpgroup_mma_wait(1 if DK else 0, deps=[dv, p_operand])
        channels.do.release(i)
    if TURN:
        dq = dq_relay.start_dq(channels.relay, i - 1, original_k)
    elif TURN is not None:
        fence_async_shared()
        channels.relay.ds.publish(i)
    if DK:
        dk, ds_operand = warpgroup_mma_wait(1 if TURN else 0, deps=[dk, ds_operand])
    channels.q.release(i)
    if TURN:
        dq_relay.finish_dq(channels.relay, i - 1, dq)
        channels.relay.ds.publish(i)
    elif TURN is None and channels.relay is not None:
        dq_relay.end_step(channels.relay, i, original_k, WARPGROUP)
    return dk, dv, fetched


@gluon.jit
def _fetch_scales(i: gl.tensor, given: gl.tuple, GROUP: gl.constexpr, MASKED: gl.constexpr) -> tuple:
    """For each key, the scales of the Q and of the dO that it meets in step i, unless the loader brings them."""
    q_lo, q_hi, channels, walk, _, _, rounding = given
    if rounding is None or (channels.q_scales is not None and not MASKED):
        scales = ()
    else:
        _, _, q_scales_ptr, do_scales_ptr, tokens = rounding
        block, head = block_and_head(walk, i, GROUP)
        first = block * channels.q.tiles.shape[1]
        scales = (  # type: ignore[assignment]
            scales_seen(scales_of_head(q_scales_ptr, head, tokens), first, q_lo, q_hi, MASKED),
            scales_seen(scales_of_head(do_scales_ptr, head, tokens), first, q_lo, q_hi, MASKED),
        )
    return scales
