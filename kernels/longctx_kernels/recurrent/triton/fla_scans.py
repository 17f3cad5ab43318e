"""The gated delta rule and KDA on fla-core's kernels.

These call the steps beneath fla's public functions. That keeps the backward within `settled()`, hands fla the batch's
chunks so that it never waits for the device, and fixes KDA's kernels, which fla would choose by the batch's size.
"""

from typing import Any

import torch
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
from fla.ops.common.gate import chunk_gate_cumsum_bwd, chunk_gate_cumsum_fwd
from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
from fla.ops.kda.chunk_bwd_h import chunk_kda_bwd_dhu_dv
from fla.ops.kda.chunk_bwd_intra import chunk_kda_bwd_intra
from fla.ops.kda.chunk_bwd_wy import chunk_kda_bwd_wy_dqkg
from fla.ops.kda.chunk_fwd_h import chunk_kda_fwd_h_o
from fla.ops.kda.chunk_fwd_intra import chunk_kda_fwd_intra
from fla.ops.kda.chunk_fwd_wy import chunk_kda_fwd_wy
from fla.ops.utils.constant import RCP_LN2
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.layers.grouped_norm import l2_normalised
from longctx_kernels.recurrent.boundaries import Boundaries
from longctx_kernels.recurrent.triton.fla_settings import settled
from longctx_kernels.runtime import launching_on

CHUNK = 64


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, boundaries: Boundaries,
    l2norm: bool, return_state: bool, keep_chunk_states: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    inputs = _prepared(q, k, v, g.float(), beta, initial_state, l2norm)
    out, state = _GatedDeltaRule.apply(*inputs, boundaries, return_state, keep_chunk_states)
    return out.squeeze(0), state


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, A_log: Tensor | None,
    dt_bias: Tensor | None, boundaries: Boundaries, l2norm: bool, return_state: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if (repeats := v.shape[1] // k.shape[1]) > 1:
        q, k = q.repeat_interleave(repeats, 1), k.repeat_interleave(repeats, 1)
    gate = (None if t is None else t.float().flatten().contiguous() for t in (A_log, dt_bias))
    out, state = _KDA.apply(*_prepared(q, k, v, g, beta, initial_state, l2norm), *gate, boundaries, return_state)
    return out.squeeze(0), state


def _prepared(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, l2norm: bool
) -> tuple[Tensor | None, ...]:
    """Return the inputs as fla's kernels read them: contiguous, in one row of a batch, with q, k and v in one dtype."""
    q, k = ((l2_normalised(x) if l2norm else x).to(v.dtype) for x in (q, k))
    rows = (x.contiguous().unsqueeze(0) for x in (q, k, v, g, beta.float()))
    return *rows, None if initial_state is None else initial_state.float().contiguous()


def _chunking(boundaries: Boundaries) -> dict[str, Tensor]:
    """Return the arguments that tell fla where the chunks lie. Its default size is `CHUNK`."""
    return {"cu_seqlens": boundaries.cu_seqlens, "chunk_indices": boundaries.chunks(CHUNK).indices}


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
        boundaries: Boundaries, return_state: bool, keep_chunk_states: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.common = {"scale": k.shape[-1] ** -0.5, **_chunking(boundaries)}
        with settled(), launching_on(v.device):
            g, out, solved, state, _, _, h, w, v_new = chunk_gated_delta_rule_fwd(
                q, k, v, g, beta, initial_state=initial_state, output_final_state=return_state,
                disable_recompute=keep_chunk_states, **ctx.common,
            )  # fmt: skip
        ctx.save_for_backward(q, k, v, g, beta, solved, initial_state, h, w, v_new)
        return out, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_state: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, initial_state, h, w, v_new = ctx.saved_tensors
        with settled(), launching_on(d_out.device):
            dq, dk, dv, d_beta, dg, d_initial, _, _ = chunk_gated_delta_rule_bwd(
                *inputs, initial_state=initial_state, do=d_out.contiguous(),
                dht=None if d_state is None else d_state.contiguous(), h=h, w=w, v_new=v_new, **ctx.common,
            )  # fmt: skip
        return dq, dk, dv, dg, d_beta, d_initial, None, None, None


class _KDA(torch.autograd.Function):
    """With `A_log`, g is the forget gate's input, and fla applies the gate as it sums the decays."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
        A_log: Tensor | None, dt_bias: Tensor | None, boundaries: Boundaries, return_state: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        chunking, scale = _chunking(boundaries), k.shape[-1] ** -0.5
        with settled(), launching_on(v.device):
            decay = chunk_gate_cumsum_fwd(g, A_log, dt_bias, scale=RCP_LN2, use_gate=A_log is not None, **chunking)
            w, u, qg, kg, Aqk, Akk = chunk_kda_fwd_intra(
                q, k, v, decay, beta, scale, disable_recompute=True, **chunking
            )
            out, state = chunk_kda_fwd_h_o(
                qg, kg, w, u, Aqk, decay, scale=scale, initial_state=initial_state, output_final_state=return_state,
                cu_seqlens=boundaries.cu_seqlens,
            )  # fmt: skip
        ctx.save_for_backward(q, k, v, g, beta, initial_state, A_log, dt_bias, Aqk, Akk)
        ctx.chunking = chunking
        return out, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_state: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, initial_state, A_log, dt_bias, Aqk, Akk = ctx.saved_tensors
        chunking, scale, use_gate = ctx.chunking, k.shape[-1] ** -0.5, A_log is not None
        d_out, d_state = d_out.contiguous(), None if d_state is None else d_state.contiguous()
        with settled(), launching_on(v.device):
            decay = chunk_gate_cumsum_fwd(g, A_log, dt_bias, scale=RCP_LN2, use_gate=use_gate, **chunking)
            w, u, qg, kg = chunk_kda_fwd_wy(k, v, beta, Akk, decay, q, **chunking)
            h, v_new, _ = chunk_gated_delta_rule_fwd_h(kg, w, u, gk=decay, initial_state=initial_state, **chunking)
            del u
            dh, d_initial, dv = chunk_kda_bwd_dhu_dv(
                qg, kg, w, Aqk, decay, d_out, scale, initial_state, d_state, **chunking
            )
            del w, qg, kg
            dAqk = torch.empty_like(Aqk, dtype=torch.float32)
            dq, dk, dv, d_beta, dg, dAkk = chunk_kda_bwd_wy_dqkg(
                q, k, v, v_new, decay, beta, Akk, h, d_out, dh, dv, dAqk, scale, **chunking
            )
            del h, dh, v_new
            dq, dk, d_beta, dg = chunk_kda_bwd_intra(
                q, k, decay, beta, dAqk, dAkk, dq, dk, d_beta, dg, output_dtype=q.dtype, **chunking
            )
            dg, dA_log, d_bias = chunk_gate_cumsum_bwd(dg, g, A_log, dt_bias, use_gate=use_gate, **chunking)
        return dq, dk, dv, dg, d_beta, d_initial, dA_log, d_bias, None, None
