"""A producer-consumer pipeline of shared-memory tiles between warps, which hides the mbarriers' slots and phases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from longctx_kernels.attention.hopper.compat import aggregate


@aggregate
class Pipeline:
    """A ring of tiles with a `full` and an `empty` mbarrier for each. Item `i` lives in slot `i % stages`.

    Its producers `acquire` an item, fill it and `commit` it; its consumers `wait` for it and `release` it. TMA commits
    what it loads by itself, on the barrier from `expect`.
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
    def slot(self, i: gl.tensor) -> gl.tensor:
        return (gl.cast(i, gl.uint32) % self.tiles.shape[0]).to(gl.int32)

    @gluon.jit
    def phase(self, i: gl.tensor) -> gl.tensor:
        return (gl.cast(i, gl.uint32) // self.tiles.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def tile(self, i: gl.tensor) -> gl.shared_memory_descriptor:
        return self.tiles.index(self.slot(i))

    @gluon.jit
    def acquire(self, i: gl.tensor) -> None:
        mbarrier.wait(self.empty.index(self.slot(i)), self.phase(i) ^ 1)

    @gluon.jit
    def expect(self, i: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
        barrier = self.full.index(self.slot(i))
        mbarrier.expect(barrier, BYTES)
        return barrier

    @gluon.jit
    def commit(self, i: gl.tensor) -> None:
        mbarrier.arrive(self.full.index(self.slot(i)))

    @gluon.jit
    def wait(self, i: gl.tensor) -> None:
        mbarrier.wait(self.full.index(self.slot(i)), self.phase(i))

    @gluon.jit
    def release(self, i: gl.tensor, condition: gl.tensor = True) -> None:
        mbarrier.arrive(self.empty.index(self.slot(i)), pred=condition)

    @gluon.jit
    def close(self) -> None:
        """Invalidate the barriers. Every kernel must call this once all its warps are done.

        Otherwise the compiler lays tiles over barriers that nobody waits on, and a GPU that switches to another process
        writes those barriers back, into the tiles.
        """
        STAGES: gl.constexpr = self.tiles.shape[0]
        for slot in gl.static_range(STAGES):
            mbarrier.invalidate(self.full.index(slot))
            mbarrier.invalidate(self.empty.index(slot))


@gluon.jit
def create_pipeline(
    DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    """Allocate a pipeline. SHAPE is the number of stages, then a tile's shape."""
    tiles = gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT)
    return Pipeline(tiles, allocate_barriers(SHAPE[0], PRODUCERS), allocate_barriers(SHAPE[0], CONSUMERS))


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate COUNT mbarriers, each of which completes a phase after ARRIVALS arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers
