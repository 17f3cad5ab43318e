"""Moving tiles of [tokens, heads, dim] tensors with the copy engine (TMA).

It computes 64-bit addresses, reads zeros past a tensor's end and writes nothing there, so lengths are free.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.hopper.compat import tma_load, tma_store

DIM = gl.constexpr(128)
WARPGROUP_ROWS = gl.constexpr(64)  # the height of one tensor-core instruction
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# 3 warpgroups x 168 registers fill the register file; `warp_specialize` then moves the loader's to the other two.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}
_DESCRIPTOR_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


def addressable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if the copy engine cannot address it: its rows must be dense and 16-byte aligned."""
    token_stride, head_stride, dim_stride = tensor.stride()
    aligned = tensor.data_ptr() % 16 == 0 and token_stride % 8 == 0 and head_stride % 8 == 0
    if aligned and dim_stride == 1 and token_stride > 0 and head_stride > 0:
        return tensor
    return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)


def describe(tensor: Tensor, rows: int) -> TensorDescriptor:
    """Describe an addressable tensor as tiles of `rows` tokens of one head."""
    return TensorDescriptor.from_tensor(tensor.transpose(0, 1), [1, rows, DIM.value], _DESCRIPTOR_LAYOUT)


@gluon.jit
def load_tile(
    source: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor, barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    tma_load(source, [head, first, 0], barrier, tile.reshape(source.block_type.shape))


@gluon.jit
def store_tile(
    target: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor, tile: gl.shared_memory_descriptor
) -> None:
    tma_store(target, [head, first, 0], tile.reshape(target.block_type.shape))


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How one warpgroup holds a [64, columns] product in its registers."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def visible(lo: gl.tensor, hi: gl.tensor, first: gl.tensor, scores: gl.tensor) -> gl.tensor:
    """Which of `scores`, whose columns start at `first`, lie inside their rows' spans."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    # Only bits 1 and 2 of a column depend on the thread. Moved into the bounds, they leave comparisons with
    # constants, where otherwise every column would occupy a register.
    fixed, origin = columns & ~6, first + (columns & 6)
    return (fixed >= lo[:, None] - origin) & (fixed < hi[:, None] - origin)
