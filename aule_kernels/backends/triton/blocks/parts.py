"""A tile whose columns come in one or two parts, each a power of two: a head of 80 is 64 and 16, and not 128.

The parts are a tuple. MAIN and TAIL are their widths, and TAIL is 0 where there is one part.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.numbers import larger, largest
from aule_kernels.backends.triton.blocks.products import row_products
from aule_kernels.backends.triton.blocks.tiles import load_tile, store_tile


@triton.jit
def load_parts(
    matrix, row, column,
    ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    if TAIL:
        main = load_tile(matrix, row, 0, ROWS, MAIN, MAIN, EDGE, C)
        return main, load_tile(matrix, row, MAIN, ROWS, TAIL, DIM, EDGE, C)
    else:
        return (load_tile(matrix, row, column, ROWS, MAIN, DIM, EDGE, C),)


@triton.jit
def store_parts(matrix, parts, row, column, DIM: tl.constexpr, C: tl.constexpr):
    for i in tl.static_range(len(parts)):
        store_tile(matrix, parts[i], row, column + i * parts[0].shape[1], DIM, C)


@triton.jit
def zero_parts(ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, DTYPE: tl.constexpr):
    if TAIL:
        return tl.zeros([ROWS, MAIN], DTYPE), tl.zeros([ROWS, TAIL], DTYPE)
    else:
        return (tl.zeros([ROWS, MAIN], DTYPE),)


@triton.jit
def scale_parts(parts, factor):
    scaled = ()
    for i in tl.static_range(len(parts)):
        scaled = scaled + (parts[i] * factor,)
    return scaled


@triton.jit
def select_parts(condition, parts):
    """The parts, or zeros."""
    selected = ()
    for i in tl.static_range(len(parts)):
        selected = selected + (tl.where(condition, parts[i], 0.0),)
    return selected


@triton.jit
def row_magnitudes(parts):
    """The sum of each row's absolute values, which is finite only if they all are."""
    sums = tl.sum(tl.abs(parts[0]), 1)
    for i in tl.static_range(1, len(parts)):
        sums += tl.sum(tl.abs(parts[i]), 1)
    return sums


@triton.jit
def score_parts(queries, keys, total, C: tl.constexpr):
    for i in tl.static_range(len(queries)):
        total = row_products(queries[i], keys[i], total, C)
    return total


@triton.jit
def _through_products(tile):
    """With two products in a chain, its rows are shared out among the warps as those of attention's own two are."""
    zeros = tl.dot(tl.zeros([tile.shape[0], 16], tl.float16), tl.zeros([16, 16], tl.float16)).to(tl.float16)
    return tl.dot(zeros, tl.zeros([16, tile.shape[1]], tl.float16), tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def as_product_rows(values, C: tl.constexpr):
    """The same number for each row. Otherwise Triton moves them through shared memory on every step."""
    return tl.max(_through_products(tl.broadcast_to(values[:, None], [C.rows, 16])), 1)


@triton.jit
def in_registers(parts, C: tl.constexpr):
    """The same 16-bit tile, added to a product of zeros.

    Triton leaves a loaded operand in shared memory and rereads it on every step, and on a GeForce that takes the room
    of a second thread block. The result of a product stays in registers.
    """
    if C.query_in_registers:
        held = ()
        for i in tl.static_range(len(parts)):
            held = held + (_through_products(parts[i]),)
        return held
    else:
        return parts


@triton.jit
def largest_of_parts(parts, AXIS: tl.constexpr = None):
    peak = largest(parts[0].to(tl.float32), AXIS)
    for i in tl.static_range(1, len(parts)):
        peak = larger(peak, largest(parts[i].to(tl.float32), AXIS))
    return peak


@triton.jit
def longest_row(parts):
    squares = tl.zeros([parts[0].shape[0]], tl.float32)
    for i in tl.static_range(len(parts)):
        squares += tl.sum(parts[i].to(tl.float32) * parts[i].to(tl.float32), 1)
    return tl.sqrt(largest(squares))
