"""One block through PyTorch's cuDNN ops. Tensors are [tokens, heads, dim], and the LSE is [heads, tokens]."""

import torch
from torch import Tensor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.cudnn.plan import Block

# The public `scaled_dot_product_attention` neither returns the LSE nor takes one.
_FORWARD = torch._scaled_dot_product_cudnn_attention
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


def block_forward(problem: Problem, block: Block) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse` of the block's queries, over the block's keys alone."""
    out, lse, *_ = _FORWARD(*_inputs(problem, block), None, True, is_causal=block.causal, scale=problem.scale)
    by_head = lse if block.sequences == 1 else lse.transpose(0, 1)
    return _by_token(out), by_head.reshape(out.shape[1], -1).contiguous()


def block_backward(
    problem: Problem, block: Block, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block's share of the gradients of its q, k and v, given the whole call's `out` and `lse`."""
    out, d_out = (_by_sequence(t, block.first_query, block.sequences, block.queries) for t in (out, d_out))
    if lse.shape[1] == block.queries:  # one document needs no copy, whose launch would show on a short one
        lse = lse.view(1, *lse.shape, 1)
    else:
        by_sequence = lse[:, block.rows].view(len(lse), block.sequences, -1, 1).transpose(0, 1)
        lse = lse.new_empty(by_sequence.shape).copy_(by_sequence)
    no_seed = lse.new_empty((), dtype=torch.int64)  # for dropout, so never read
    dq, dk, dv = _BACKWARD(
        d_out, *_inputs(problem, block), out, lse, no_seed, no_seed, None, None, None, block.queries, block.keys, 0.0,
        block.causal, scale=problem.scale,
    )  # fmt: skip
    return _by_token(dq), _by_token(dk), _by_token(dv)


def _inputs(problem: Problem, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    k, v = (_by_sequence(t, block.first_key, block.sequences, block.keys) for t in (problem.k, problem.v))
    return _by_sequence(problem.q, block.first_query, block.sequences, block.queries), k, v


def _by_sequence(x: Tensor, first: int, sequences: int, tokens: int) -> Tensor:
    """Return x's rows from `first` on as [sequences, heads, tokens, dim], aligned to 16 bytes as cuDNN needs.

    The strides are always those of a contiguous x, since other strides would need another execution plan.
    """
    if not x.is_contiguous() or x.data_ptr() % 16:
        x, first = x[first : first + sequences * tokens].clone(memory_format=torch.contiguous_format), 0
    _, heads, dim = x.shape
    row = heads * dim
    return x.as_strided((sequences, heads, tokens, dim), (tokens * row, dim, row, 1), x.storage_offset() + first * row)


def _by_token(x: Tensor) -> Tensor:
    """Undo `_by_sequence`. cuDNN's results are laid out as its inputs, so one view does it, and the host saves two."""
    sequences, heads, tokens, dim = x.shape
    row = heads * dim
    if x.stride() == (tokens * row, dim, row, 1):
        return x.as_strided((sequences * tokens, heads, dim), (row, dim, 1))
    return x.transpose(1, 2).flatten(0, 1).contiguous()
