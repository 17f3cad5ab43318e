"""What happens to a tile of scores between its product and the exponential: the softcap and the masks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.tiles import WARPGROUP_ROWS, accumulator_layout
from longctx_kernels.attention.sparse.bits import hide_unselected
from longctx_kernels.attention.tiling import LOG2_E


def score_scales(problem: Problem) -> tuple[float | None, float]:
    """Return (inner, outer): in base 2 a score is outer * tanh(inner * q.k), or with no softcap outer * q.k."""
    if problem.softcap is None:
        return None, problem.scale * LOG2_E.value
    return problem.scale / problem.softcap, problem.softcap * LOG2_E.value


@gluon.jit
def apply_softcap(products: gl.tensor, inner_scale: gl.tensor) -> gl.tensor:
    """Return tanh(inner_scale * products), or with no softcap the products as they are."""
    if inner_scale is not None:
        products = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [products * inner_scale], gl.float32, True, 1
        )
    return products


@gluon.jit
def apply_softcap_scaled(
    products: gl.tensor, scales: gl.tensor, inner_scale: gl.tensor, outer_scale: gl.tensor
) -> tuple:
    """Apply the softcap to INT8 products whose rows have these `scales`. Also return each row's outer scale."""
    if inner_scale is None:
        capped, outer_scales = products.to(gl.float32), outer_scale * scales
    else:
        capped = apply_softcap(products.to(gl.float32), (inner_scale * scales)[:, None])
        outer_scales = gl.zeros_like(scales) + outer_scale
    return capped, outer_scales[:, None]


@gluon.jit
def apply_mask(scores: gl.tensor, lo: gl.tensor, hi: gl.tensor, first: gl.tensor, FILL: gl.constexpr) -> gl.tensor:
    """Return `scores`, whose columns start at `first`, with FILL outside their rows' spans.

    A thread holds two of every eight columns. It makes one word a row, with a bit for each of them, and then only tests
    constant bits: comparing every column with both bounds takes twice the instructions.
    """
    gl.static_assert(scores.shape[1] <= 128)
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    origin = first + (columns & 6)
    seen = _bits_before(hi[:, None] - origin) & ~_bits_before(lo[:, None] - origin)
    return gl.where(seen & (1 << ((columns >> 3 << 1) + (columns & 1))) != 0, scores, FILL)


@gluon.jit
def _bits_before(bound: gl.tensor) -> gl.tensor:
    count = gl.maximum((bound >> 3 << 1) + gl.minimum(bound & 7, 2), 0)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def row_numbers(first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Return the numbers of a warpgroup's queries or keys, as the rows of an accumulator."""
    return first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))


@gluon.jit
def apply_selection(scores: gl.tensor, words: gl.tuple, FILL: gl.constexpr) -> gl.tensor:
    """Return `scores` with FILL wherever the selection's `words` have no bit."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return hide_unselected(scores, words, columns, FILL)


@gluon.jit
def optimization_barrier(values: gl.tensor) -> gl.tensor:
    """Return an opaque copy. Together with an mbarrier wait after it, it keeps the compilers from moving work later."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)
