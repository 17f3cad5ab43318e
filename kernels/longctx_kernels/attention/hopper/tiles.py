"""Moving tiles of [tokens, heads, dim] tensors, and multiplying them on the tensor cores.

TMA computes 64-bit addresses and reads zeros past a tensor's end, so lengths are free, and a head dim is padded to a
tile's width without a copy.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.quantize import padded_width

WARPGROUP_ROWS = gl.constexpr(64)  # the height of one tensor-core instruction
# 3 warpgroups x 168 registers fill the register file; `warp_specialize` then moves the loader's to the other two.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


def tile_width(tensor: Tensor) -> int:
    """Return the tensor's head dim, padded to a power of two."""
    return padded_width(tensor.shape[2])


def tma_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if TMA cannot address it: its rows must be dense and 16-byte aligned."""
    token_stride, head_stride, dim_stride = tensor.stride()
    aligned = tensor.data_ptr() % 16 == 0 and token_stride % 8 == 0 and head_stride % 8 == 0
    if aligned and dim_stride == 1 and token_stride > 0 and head_stride > 0:
        return tensor
    return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)


def with_tma_aligned_inputs(problem: Problem) -> Problem:
    return replace(problem, q=tma_aligned(problem.q), k=tma_aligned(problem.k), v=tma_aligned(problem.v))


def tile_descriptor(tensor: Tensor, rows: int, width: int) -> TensorDescriptor:
    """Return a TMA descriptor for tiles of `rows` tokens and `width` dims of one head."""
    (tokens, heads, dim), (token_stride, head_stride, _) = tensor.shape, tensor.stride()
    layout = _descriptor_layout(8 * tensor.element_size(), width)
    return TensorDescriptor(tensor, [heads, tokens, dim], [head_stride, token_stride, 1], [1, rows, width], layout)


def float32_descriptor(tensor: Tensor, tile: list[int]) -> TensorDescriptor:
    """Return a TMA descriptor for unswizzled tiles of a float32 tensor."""
    return TensorDescriptor.from_tensor(tensor, tile, _unswizzled_layout(len(tile)))


# Building a layout takes long enough to show in a short call.
@functools.cache
def _descriptor_layout(bits: int, width: int) -> gl.NVMMASharedLayout:
    return tile_layout(bits, width, 3)


@functools.cache
def _unswizzled_layout(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=rank)


@gluon.constexpr_function
def tile_layout(bits: int, width: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, width * bits // 8), element_bitwidth=bits, rank=rank)


@gluon.jit
def create_tile_pipeline(source: tma.tensor_descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    ROWS: gl.constexpr = source.block_type.shape[1]
    WIDTH: gl.constexpr = source.block_type.shape[2]
    LAYOUT: gl.constexpr = tile_layout(source.dtype.primitive_bitwidth, WIDTH)
    return create_pipeline(source.dtype, [STAGES, ROWS, WIDTH], LAYOUT, 1, CONSUMERS)


@gluon.jit
def allocate_vectors(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES, source.block_type.shape[0]], source.layout)


@gluon.jit
def opaque_zero(step: gl.tensor) -> gl.tensor:
    """Return 0, in a way that the compiler cannot see through.

    Added to a slot's index, it stops the compiler from hoisting the tile's descriptors out of a loop, and spilling.
    """
    return step >> 30


@gluon.jit
def load_tile(
    pipeline: Pipeline, i: gl.tensor, source: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor,
    MORE_BYTES: gl.constexpr = 0,
) -> gl.shared_memory_descriptor:  # fmt: skip
    """Start loading a tile as the pipeline's item `i`. MORE_BYTES are to arrive on the returned barrier."""
    pipeline.acquire(i)
    arrival = pipeline.expect(i, source.block_type.nbytes + MORE_BYTES)
    tma_load(source, [head, first, 0], arrival, pipeline.tile(i).reshape(source.block_type.shape))
    return arrival


@gluon.jit
def load_rows(ptr: gl.tensor, first: gl.tensor, count: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Load a number for each row of an accumulator, and 0 for the rows from `count` on."""
    rows = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))
    return gl.load(ptr + rows, rows < count, 0)


@gluon.jit
def store_rows(
    ptr: gl.tensor, tile: gl.tensor, first: gl.tensor, count: gl.tensor, head: gl.tensor, heads: gl.tensor,
    DIM: gl.constexpr, first_dim: gl.tensor = 0,
) -> None:  # fmt: skip
    """Write a warpgroup's accumulator as rows of one head of a contiguous [count, heads, DIM] tensor."""
    LAYOUT: gl.constexpr = _store_layout(tile.shape[1])
    rows = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    dims = first_dim + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = ptr + (rows.to(gl.int64) * heads + head) * DIM + dims
    gl.store(pointers, gl.convert_layout(tile.to(ptr.dtype.element_ty), LAYOUT), (rows < count) & (dims < DIM))


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Return the register layout of a warpgroup's [64, columns] product. The operands' `bits` change only its name."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """Return an accumulator's layout after neighbouring threads trade columns, so that stores fill 32-byte sectors."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, column] for column in (16, 32, 64, 128) if column < columns)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def start_matmul(rows: gl.tensor, columns: gl.shared_memory_descriptor) -> gl.tensor:
    """Start rows @ columns.T, for `wait_matmul`."""
    COUNT: gl.constexpr = columns.shape[0]
    LAYOUT: gl.constexpr = accumulator_layout(COUNT, columns.dtype.primitive_bitwidth)
    unused = gl.zeros([WARPGROUP_ROWS, COUNT], gl.int32 if columns.dtype.is_int8() else gl.float32, LAYOUT)
    return warpgroup_mma(rows, columns.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def wait_matmul(pending: gl.tensor, STILL_RUNNING: gl.constexpr) -> gl.tensor:
    """Return the result of `start_matmul`, while the STILL_RUNNING products that were started after it go on."""
    products = warpgroup_mma_wait(STILL_RUNNING, deps=[pending])
    return gl.convert_layout(products, accumulator_layout(products.shape[1]), assert_trivial=True)


@gluon.jit
def operand(tile: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Return an accumulator as the left operand, still in registers, of a product with COLUMNS columns."""
    return gl.convert_layout(tile.to(DTYPE), gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2))


@gluon.jit
def thread_row_sums(weights: gl.tensor) -> gl.tensor:
    """Return [64, 4] partial row sums: each of the four threads that share a row sums its own columns."""
    return gl.sum(gl.sum(weights.reshape([WARPGROUP_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def to_pairs(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return `tile` in 16 bits, two columns to an int32. A loop would repack single 16-bit numbers in every step."""
    even, odd = gl.split(tile.reshape([tile.shape[0], tile.shape[1] // 2, 2]))
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def from_pairs(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return the 16-bit tile that `to_pairs` packed."""
    both = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    return both.reshape([pairs.shape[0], pairs.shape[1] * 2]).to(DTYPE, bitcast=True)
