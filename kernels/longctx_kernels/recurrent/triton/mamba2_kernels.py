"""The kernels of Mamba2's scan. `mamba2.py` launches them, and explains `decay`.

There are H heads of dim P in G groups, and a head's state is [P, N]. No product's result is ever transposed: a
kernel that needs the transpose computes that instead, since Triton before 3.7.1 miscompiles the other way on Hopper.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _tile(
    stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    part: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple:
    """Return the offsets and the mask of one head's or group's values, for the chunk that starts at token `first`."""
    tokens, dims = first + tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    return tokens.to(tl.int64) * stride + part * DIM + dims, (tokens < end) & (dims < DIM)


@triton.jit
def _load(
    pointer: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, part: tl.tensor, DIM: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, inside = _tile(stride, first, end, part, DIM, BLOCK, CHUNK)
    return tl.load(pointer + offsets, inside, 0.0)


@triton.jit
def _load_state(
    pointer: tl.tensor, slot: tl.tensor, P: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    rows, columns = tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    return tl.load(pointer + slot * (P * N) + rows * N + columns, (rows < P) & (columns < N), 0.0)


@triton.jit
def _place(cu_seqlens_ptr: tl.tensor, chunks_ptr: tl.tensor, PROGRAMS: tl.constexpr, CHUNK: tl.constexpr) -> tuple:
    """Return this program's chunk, its number among the chunk's, the chunk's first token and its sequence's end."""
    chunk = tl.program_id(0) // PROGRAMS
    sequence = tl.load(chunks_ptr + 2 * chunk)
    first = tl.load(cu_seqlens_ptr + sequence) + tl.load(chunks_ptr + 2 * chunk + 1) * CHUNK
    return chunk.to(tl.int64), tl.program_id(0) % PROGRAMS, first, tl.load(cu_seqlens_ptr + sequence + 1)


@triton.jit
def _reach(decay: tl.tensor, CHUNK: tl.constexpr, ROWS_ARE_LATER: tl.constexpr) -> tl.tensor:
    """Return the share of an earlier token's input that is left at a later token, for each pair in a chunk."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if ROWS_ARE_LATER:
        exponent = tl.where(rows >= columns, decay[:, None] - decay[None, :], -float("inf"))
    else:
        exponent = tl.where(rows <= columns, decay[None, :] - decay[:, None], -float("inf"))
    return tl.exp(exponent)


@triton.jit
def mamba2_chunk_scan_states(
    values_ptr: tl.tensor, values_stride: tl.int64, keys_ptr: tl.tensor, keys_stride: tl.int64, dt_ptr: tl.tensor,
    decay_ptr: tl.tensor, first_ptr: tl.tensor, states_ptr: tl.tensor, last_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor,
    chunk_offsets_ptr: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's state through one sequence; with no `dt_ptr`, its gradient, from the end."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    owner = tl.program_id(0) // BLOCKS
    sequence, head = owner // H, owner % H
    begin, end = tl.load(cu_seqlens_ptr + sequence), tl.load(cu_seqlens_ptr + sequence + 1)
    first_chunk, chunks = tl.load(chunk_offsets_ptr + sequence), tl.cdiv(end - begin, CHUNK)
    rows, columns = tl.arange(0, BLOCK_P)[:, None], tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, inside, places = rows * N + columns, (rows < P) & (columns < N), tl.arange(0, CHUNK)
    keys_ptrs = keys_ptr + head // (H // G) * N + columns

    state = tl.zeros([BLOCK_P, BLOCK_N], tl.float32)
    if first_ptr is not None:
        state = tl.load(first_ptr + owner.to(tl.int64) * (P * N) + offsets, inside, 0.0)
    for step in range(chunks):
        chunk = (chunks - 1 - step) if dt_ptr is None else step
        slot, first = (first_chunk + chunk).to(tl.int64) * H + head, begin + chunk * CHUNK
        tl.store(states_ptr + slot * (P * N) + offsets, state.to(states_ptr.dtype.element_ty), inside)
        decay, total = tl.load(decay_ptr + slot * CHUNK + places), tl.load(decay_ptr + slot * CHUNK + CHUNK - 1)
        weights = tl.exp(decay) if dt_ptr is None else tl.exp(total - decay) * tl.load(dt_ptr + slot * CHUNK + places)
        values = _load(values_ptr, values_stride, first, end, head, P, BLOCK_P, CHUNK)
        tokens = first + places[:, None]
        keys = tl.load(keys_ptrs + tokens.to(tl.int64) * keys_stride, (tokens < end) & (columns < N), 0.0)
        state = _dot(tl.trans(values) * weights[None, :], keys, state * tl.exp(total))
    if last_ptr is not None:
        tl.store(last_ptr + owner.to(tl.int64) * (P * N) + offsets, state, inside)


@triton.jit
def mamba2_chunk_scan_output(
    x_ptr: tl.tensor, x_stride: tl.int64, b_ptr: tl.tensor, b_stride: tl.int64, c_ptr: tl.tensor, c_stride: tl.int64,
    dt_ptr: tl.tensor, decay_ptr: tl.tensor, skip_ptr: tl.tensor, states_ptr: tl.tensor, out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, chunks_ptr: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's output for `HEADS` heads of one group."""
    chunk, number, first, end = _place(cu_seqlens_ptr, chunks_ptr, H // HEADS, CHUNK)
    group, places = number * HEADS // (H // G), tl.arange(0, CHUNK)
    c = _load(c_ptr, c_stride, first, end, group, N, BLOCK_N, CHUNK)
    scores = _dot(c, tl.trans(_load(b_ptr, b_stride, first, end, group, N, BLOCK_N, CHUNK)))
    for step in range(HEADS):
        head = number * HEADS + step
        slot = chunk * H + head
        dt, decay = tl.load(dt_ptr + slot * CHUNK + places), tl.load(decay_ptr + slot * CHUNK + places)
        out = _dot(c, tl.trans(_load_state(states_ptr, slot, P, N, BLOCK_P, BLOCK_N))) * tl.exp(decay)[:, None]
        skip = tl.where(places[:, None] == places[None, :], tl.load(skip_ptr + head), 0.0)
        weights = scores * _reach(decay, CHUNK, True) * dt[None, :] + skip
        out = _dot(weights, _load(x_ptr, x_stride, first, end, head, P, BLOCK_P, CHUNK), out)
        offsets, inside = _tile(H * P, first, end, head, P, BLOCK_P, CHUNK)
        tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), inside)


@triton.jit
def mamba2_chunk_scan_x_gradient(
    x_ptr: tl.tensor, x_stride: tl.int64, b_ptr: tl.tensor, b_stride: tl.int64, c_ptr: tl.tensor, c_stride: tl.int64,
    dt_ptr: tl.tensor, decay_ptr: tl.tensor, skip_ptr: tl.tensor, states_ptr: tl.tensor, d_out_ptr: tl.tensor,
    d_states_ptr: tl.tensor, dx_ptr: tl.tensor, d_dt_ptr: tl.tensor, d_decay_ptr: tl.tensor, d_skip_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, chunks_ptr: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's gradients of x, dt, decay and D for `HEADS` heads of one group. Rows are the earlier tokens.

    Each term of decay's gradient is added at a later token and subtracted at an earlier one. Both use the same float32
    value, so that they cancel where the head forgets quickly.
    """
    chunk, number, first, end = _place(cu_seqlens_ptr, chunks_ptr, H // HEADS, CHUNK)
    group, places = number * HEADS // (H // G), tl.arange(0, CHUNK)
    diagonal = places[:, None] == places[None, :]
    b = _load(b_ptr, b_stride, first, end, group, N, BLOCK_N, CHUNK)
    c = _load(c_ptr, c_stride, first, end, group, N, BLOCK_N, CHUNK)
    scores = _dot(b, tl.trans(c))
    for step in range(HEADS):
        head = number * HEADS + step
        slot = chunk * H + head
        dt, decay = tl.load(dt_ptr + slot * CHUNK + places), tl.load(decay_ptr + slot * CHUNK + places)
        total = tl.load(decay_ptr + slot * CHUNK + CHUNK - 1)
        x = _load(x_ptr, x_stride, first, end, head, P, BLOCK_P, CHUNK)
        d_out = _load(d_out_ptr, H * P, first, end, head, P, BLOCK_P, CHUNK)
        state = _load_state(states_ptr, slot, P, N, BLOCK_P, BLOCK_N)
        d_state = _load_state(d_states_ptr, slot, P, N, BLOCK_P, BLOCK_N)

        d_decay = tl.sum(_dot(c, tl.trans(state)) * d_out, 1) * tl.exp(decay)
        d_total = tl.sum(state.to(tl.float32) * d_state) * tl.exp(total)
        weights, pairs = scores * _reach(decay, CHUNK, False), _dot(x, tl.trans(d_out))
        if d_skip_ptr is not None:
            tl.store(d_skip_ptr + slot, tl.sum(tl.where(diagonal, pairs, 0.0)))
        pairs *= weights
        d_dt_within = tl.sum(pairs, 1)
        d_decay += tl.sum(pairs * dt[:, None], 0)
        dx = _dot(b, tl.trans(d_state)) * tl.exp(total - decay)[:, None]
        d_dt_beyond = tl.sum(dx * x, 1)
        d_total += tl.sum(d_dt_beyond * dt)
        d_decay += tl.where(places == CHUNK - 1, d_total, 0.0) - (d_dt_within + d_dt_beyond) * dt
        tl.store(d_dt_ptr + slot * CHUNK + places, d_dt_within + d_dt_beyond)
        tl.store(d_decay_ptr + slot * CHUNK + places, d_decay)

        dx = _dot(weights * dt[:, None] + tl.where(diagonal, tl.load(skip_ptr + head), 0.0), d_out, dx * dt[:, None])
        offsets, inside = _tile(H * P, first, end, head, P, BLOCK_P, CHUNK)
        tl.store(dx_ptr + offsets, dx.to(dx_ptr.dtype.element_ty), inside)


@triton.jit
def mamba2_chunk_scan_bc_gradient(
    own_ptr: tl.tensor, own_stride: tl.int64, other_ptr: tl.tensor, other_stride: tl.int64, partner_ptr: tl.tensor,
    partner_stride: tl.int64, dt_ptr: tl.tensor, decay_ptr: tl.tensor, states_ptr: tl.tensor, result_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, chunks_ptr: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr, OF_C: tl.constexpr,
) -> None:  # fmt: skip
    """Write one chunk's gradient of one group's C or B, summed over the group's heads.

    For C, `own` is the output's gradient, `other` is x and `partner` is B. For B they are x, the output's gradient and
    C, and `states` are the states' gradients.
    """
    chunk, group, first, end = _place(cu_seqlens_ptr, chunks_ptr, G, CHUNK)
    places = tl.arange(0, CHUNK)
    result, d_scores = tl.zeros([CHUNK, BLOCK_N], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for step in range(H // G):
        head = group * (H // G) + step
        slot = chunk * H + head
        dt, decay = tl.load(dt_ptr + slot * CHUNK + places), tl.load(decay_ptr + slot * CHUNK + places)
        own = _load(own_ptr, own_stride, first, end, head, P, BLOCK_P, CHUNK)
        other = _load(other_ptr, other_stride, first, end, head, P, BLOCK_P, CHUNK)
        pairs = _dot(own, tl.trans(other)) * _reach(decay, CHUNK, OF_C)
        if OF_C:
            d_scores += pairs * dt[None, :]
            weights = tl.exp(decay)
        else:
            d_scores += pairs * dt[:, None]
            weights = tl.exp(tl.load(decay_ptr + slot * CHUNK + CHUNK - 1) - decay) * dt
        result = _dot(own * weights[:, None], _load_state(states_ptr, slot, P, N, BLOCK_P, BLOCK_N), result)
    result = _dot(d_scores, _load(partner_ptr, partner_stride, first, end, group, N, BLOCK_N, CHUNK), result)
    offsets, inside = _tile(G * N, first, end, group, N, BLOCK_N, CHUNK)
    tl.store(result_ptr + offsets, result.to(result_ptr.dtype.element_ty), inside)
