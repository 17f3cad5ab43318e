"""The shared memory through which the wide forward streams K and V.

Beside Q there is room for one block of either. So both go through the same eight slots, in chunks, and a slot is
refilled as soon as its chunk has been multiplied. A block of K is cut by dims. A block of V is cut by keys: four chunks
for the warpgroup that computes this block's weights, then four of the other half of the dims for the other warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from longctx_kernels.attention.hopper.compat import aggregate, reinterpret, tma_load
from longctx_kernels.attention.hopper.pipeline import allocate_barriers
from longctx_kernels.attention.hopper.tiles import opaque_zero, tile_layout

SLOTS = gl.constexpr(8)
KEYS = gl.constexpr(128)  # in a block
CHUNK_DIMS = gl.constexpr(64)  # a chunk of K is [KEYS, CHUNK_DIMS]
CHUNK_KEYS = gl.constexpr(32)  # a chunk of V is [CHUNK_KEYS, HALF_DIMS]
HALF_DIMS = gl.constexpr(256)


@aggregate
class KVBuffer:
    """A slot has four `full` barriers, for K and V of even and odd blocks, so that each has only one waiter.

    A waiter knows a barrier's phase only by its parity, so it cannot skip the phases that are somebody else's.
    """

    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(
        self, tiles: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor
    ) -> None:
        self.tiles, self.full, self.empty = tiles, full, empty

    @gluon.jit
    def load_keys(
        self, fills: gl.tensor, block: gl.tensor, k_desc: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor,
        CHUNKS: gl.constexpr,
    ) -> None:  # fmt: skip
        """Start loading a block of K. The buffer has been filled `fills` times before."""
        for slot in range(SLOTS):
            mbarrier.wait(self.empty.index(slot), (fills & 1) ^ 1)
            if slot < CHUNKS:
                arrival, tile = self.arrival(block, slot, 0), self.tiles.index(slot)
                mbarrier.expect(arrival, k_desc.block_type.nbytes)
                tma_load(k_desc, [head, first, slot * CHUNK_DIMS], arrival, tile.reshape(k_desc.block_type.shape))
            else:
                self.release(slot)

    @gluon.jit
    def load_values(
        self, fills: gl.tensor, block: gl.tensor, v_desc: tma.tensor_descriptor, head: gl.tensor, first: gl.tensor
    ) -> None:
        """Start loading a block of V."""
        for slot in range(SLOTS):
            mbarrier.wait(self.empty.index(slot), (fills & 1) ^ 1)
            arrival, tile = self.arrival(block, slot, 1), self.as_values(slot)
            mbarrier.expect(arrival, v_desc.block_type.nbytes)
            warpgroup, chunk = (block + slot // (SLOTS // 2)) & 1, slot % (SLOTS // 2)
            at = [head, first + chunk * CHUNK_KEYS, warpgroup * HALF_DIMS]
            tma_load(v_desc, at, arrival, tile.reshape(v_desc.block_type.shape))

    @gluon.jit
    def wait_for_keys(self, block: gl.tensor, SLOT: gl.constexpr) -> gl.shared_memory_descriptor:
        mbarrier.wait(self.arrival(block, SLOT, 0), block >> 1 & 1)
        return self.tiles.index(SLOT + opaque_zero(block))

    @gluon.jit
    def wait_for_values(self, block: gl.tensor, SLOT: gl.constexpr) -> gl.shared_memory_descriptor:
        mbarrier.wait(self.arrival(block, SLOT, 1), block >> 1 & 1)
        return self.as_values(SLOT + opaque_zero(block))

    @gluon.jit
    def release(self, slot: gl.tensor) -> None:
        mbarrier.arrive(self.empty.index(slot))

    @gluon.jit
    def arrival(self, block: gl.tensor, slot: gl.tensor, VALUES: gl.constexpr) -> gl.shared_memory_descriptor:
        return self.full.index(((block & 1) * 2 + VALUES) * SLOTS + slot)

    @gluon.jit
    def as_values(self, slot: gl.tensor) -> gl.shared_memory_descriptor:
        return reinterpret(
            self.tiles.index(slot), self.tiles.dtype, [CHUNK_KEYS, HALF_DIMS], tile_layout(16, HALF_DIMS)
        )

    @gluon.jit
    def close(self) -> None:
        """Invalidate the barriers, for the same reason as `Pipeline.close`."""
        for i in gl.static_range(4 * SLOTS):
            mbarrier.invalidate(self.full.index(i))
        for i in gl.static_range(SLOTS):
            mbarrier.invalidate(self.empty.index(i))


@gluon.jit
def create_kv_buffer(DTYPE: gl.constexpr) -> KVBuffer:
    tiles = gl.allocate_shared_memory(DTYPE, [SLOTS, KEYS, CHUNK_DIMS], tile_layout(16, CHUNK_DIMS))
    return KVBuffer(tiles, allocate_barriers(4 * SLOTS, 1), allocate_barriers(SLOTS, 1))
