"""The backward above head dim 256, in five products.

dK and dV of 64 keys would fill a multiprocessor's registers, so a kernel that kept P and dS on the chip would have to
recompute them for each gradient. Instead the queries are cut into panels. For each panel, one kernel writes P and dS to
a scratch buffer, and a second multiplies them out. At these head dims that traffic hides behind the products.

All sums are taken in a fixed order, so the result is deterministic.
"""

import torch
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward.row_stats import RowStats
from longctx_kernels.attention.hopper.tiles import tile_descriptor
from longctx_kernels.attention.hopper.wide.gradients import gradients_launcher
from longctx_kernels.attention.hopper.wide.panels import BLOCK, padded, panel_shape
from longctx_kernels.attention.hopper.wide.weights import weights_launcher
from longctx_kernels.runtime import cdiv


def backward(problem: Problem, d_out: Tensor, stats: RowStats) -> tuple[Tensor, Tensor, Tensor]:
    """Return dQ, dK and dV. TMA must be able to address q, k, v and `d_out`."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    group, shape = heads // kv_heads, panel_shape(q, k)
    panel_queries, panel_heads, key_blocks = shape
    blocks = 2 * panel_heads * panel_queries // BLOCK.value * key_blocks
    scratch = tile_descriptor(q.new_empty(blocks, BLOCK.value, BLOCK.value).transpose(0, 1), BLOCK.value, BLOCK.value)
    dq, dk, dv = (t.new_empty(t.shape) for t in (q, k, v))
    # dK and dV are summed over the panels in float32, but only for the KV heads at hand.
    together = cdiv(panel_heads, group)
    dk_sum, dv_sum = (t.new_empty(padded(keys), together, padded(t.shape[2]), dtype=torch.float32) for t in (k, v))
    write_weights = weights_launcher(problem, d_out, stats, scratch, shape)
    multiply_out = gradients_launcher(problem, d_out, scratch, shape, dq, dk_sum, dv_sum)
    job_counters = problem.lo.new_zeros(2)  # one for each kernel, which the other resets

    for kv_head in range(0, kv_heads, together):
        dk_sum.zero_()
        dv_sum.zero_()
        for first_head in range(kv_head * group, (kv_head + together) * group, panel_heads):
            for first_query in range(0, tokens, panel_queries):
                write_weights(job_counters, first_query, first_head)
                multiply_out(job_counters, first_query, first_head)
        dk[:, kv_head : kv_head + together] = dk_sum[:keys, :, : k.shape[2]]
        dv[:, kv_head : kv_head + together] = dv_sum[:keys, :, : v.shape[2]]
    return dq, dk, dv
