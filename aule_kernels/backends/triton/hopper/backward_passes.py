"""The small kernels before and after the backward one. Each thread block takes one tile of queries."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.scores import LOG2_E, NEG_INF
from aule_kernels.backends.triton.hopper import config

SIDE = tl.constexpr(config.ROWS)


@triton.jit
def _own_rows(shape, C: tl.constexpr):
    return tl.program_id(0) % shape.tiles * C.rows + tl.arange(0, C.rows)


@triton.jit
def _own_tile(Base, layout, dim, shape, C: tl.constexpr):
    """Its pointers, and which of them are inside the tensor."""
    flat_head, rows, columns = tl.program_id(0) // shape.tiles, _own_rows(shape, C), tl.arange(0, C.depth)
    Base += flat_head // shape.heads * layout.batch + flat_head % shape.heads * layout.head
    inside = (rows < shape.queries)[:, None] & (columns < dim)[None, :]
    return Base + rows[:, None] * layout.row + columns[None, :], inside


@triton.jit
def begin(upstream, Stats, Sums, layout, value_dim, shape, C: tl.constexpr):
    """Clears the sums. Leaves each row's negated LSE in base 2, and its delta, which is out . out_grad."""
    place, rows = tl.program_id(0).to(tl.int64), _own_rows(shape, C)
    out = tl.load(*_own_tile(upstream.out, layout, value_dim, shape, C), other=0)
    out_grad = tl.load(*_own_tile(upstream.out_grad, layout, value_dim, shape, C), other=0)
    deltas = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    flat_rows, inside = place // shape.tiles * shape.queries + rows, rows < shape.queries
    if upstream.lse_grad is not None:
        deltas -= tl.load(upstream.lse_grad + flat_rows, inside, other=0.0)
    lse = tl.load(upstream.lse + flat_rows, inside, other=NEG_INF)
    Stats += place * (2 * C.rows) + tl.arange(0, C.rows)
    tl.store(Stats, tl.where(lse == NEG_INF, NEG_INF, lse * -LOG2_E))
    tl.store(Stats + C.rows, deltas)
    tl.store(Sums + place * (C.rows * C.depth) + tl.arange(0, C.rows * C.depth), 0.0)


@triton.jit
def finish(Sums, QueryGrad, layout, head_dim, shape, scale, C: tl.constexpr):
    """From the order of the registers to the queries' own."""
    sums = tl.load(Sums + tl.program_id(0).to(tl.int64) * (C.rows * C.depth) + tl.arange(0, C.rows * C.depth))
    # Piece, group of 8 columns, warp, row in 8, pair of columns, upper or lower 8 rows, column in the pair.
    sums = (sums * scale).to(QueryGrad.dtype.element_ty).reshape(2, 8, 4, 8, 4, 2, 2)
    sums = sums.permute(0, 2, 5, 3, 1, 4, 6) if C.rows > SIDE else sums.permute(2, 5, 3, 0, 1, 4, 6)
    pointers, inside = _own_tile(QueryGrad, layout, head_dim, shape, C)
    tl.store(pointers, sums.reshape(C.rows, C.depth), inside)
