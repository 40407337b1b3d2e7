"""Finding, loading and storing tiles."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import cast

BAND_HEADS = tl.constexpr(8)


class Sequence(NamedTuple):
    """A batch entry, or one of the sequences that are packed into the only entry."""

    batch: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any


class Matrix(NamedTuple):
    """One head of one sequence."""

    base: Any
    row_stride: Any
    column_stride: Any
    rows: Any


class TileRange(NamedTuple):
    """The tiles that a block meets. The inner ones need no masking, and the others are its edges."""

    start: Any
    inner_start: Any
    inner_stop: Any
    stop: Any


@triton.jit
def _span(Starts, entry, total):
    """Clamped, so that no access is out of bounds even if the starts change after they were validated."""
    first = tl.minimum(tl.maximum(tl.load(Starts + entry), 0), total)
    return first, tl.minimum(tl.maximum(tl.load(Starts + entry + 1), first), total) - first


@triton.jit
def find_block(Starts, length, heads, sequences, SIZE: tl.constexpr):
    """This thread block's sequence, head, and block of `SIZE` positions in that sequence."""
    index = tl.program_id(0)
    if Starts is None:
        blocks = tl.cdiv(length, SIZE)
        return index // blocks // heads, index // blocks % heads, index % blocks
    else:
        # Sequence i's blocks are numbered from starts[i] // SIZE + i. That leaves room for all of them,
        # so the grid needs only the token count, and the CPU never reads the starts.
        blocks = length // SIZE + sequences
        slot = index % blocks
        low, high = index * 0, index * 0 + sequences
        while high - low > 1:
            middle = (low + high) // 2
            before = tl.load(Starts + middle) // SIZE + middle <= slot
            low, high = tl.where(before, middle, low), tl.where(before, high, middle)
        first, _ = _span(Starts, low, length)
        return low, index // blocks, tl.maximum(slot - low - first // SIZE, 0)


@triton.jit
def find_longest_block(length, heads, SIZE: tl.constexpr):
    """`find_block`, for few blocks whose work falls from each to the next, as the keys' do under causality.

    Head by head, the last head's longest block would start late, and run on alone. So a band of heads takes
    its blocks in step. A band is narrow enough that its heads stay in the cache.
    """
    blocks = tl.cdiv(length, SIZE)
    first = tl.program_id(0) // (BAND_HEADS * blocks) * BAND_HEADS
    width, index = tl.minimum(tl.num_programs(0) // blocks - first, BAND_HEADS), tl.program_id(0) - first * blocks
    head = first + index % width
    return head // heads, head % heads, index // width


@triton.jit
def find_sequence(inputs, entry, shape):
    if inputs.query_starts is None:
        return Sequence(entry, 0, shape.queries, 0, shape.keys)
    else:
        first_query, queries = _span(inputs.query_starts, entry, shape.queries)
        first_key, keys = _span(inputs.key_starts, entry, shape.keys)
        return Sequence(0, first_query, queries, first_key, keys)


@triton.jit
def _matrix(Base, layout, batch, head, first_row, rows):
    offset = tl.cast(batch, tl.int64) * layout.batch + tl.cast(head, tl.int64) * layout.head
    return Matrix(Base + offset + tl.cast(first_row, tl.int64) * layout.row, layout.row, layout.column, rows)


@triton.jit
def per_query(Base, layout, sequence, head):
    """The matrix of a tensor that has a row for each query."""
    return _matrix(Base, layout, sequence.batch, head, sequence.first_query, sequence.queries)


@triton.jit
def per_key(Base, layout, sequence, kv_head):
    return _matrix(Base, layout, sequence.batch, kv_head, sequence.first_key, sequence.keys)


@triton.jit
def _pointers(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, C: tl.constexpr):
    INDEX: tl.constexpr = tl.int64 if C.wide_offsets else tl.int32
    across = (tl.arange(0, COLUMNS) + column).to(INDEX) * tl.cast(matrix.column_stride, INDEX)
    Tile, stride = matrix.base + tl.cast(row, tl.int64) * matrix.row_stride, tl.cast(matrix.row_stride, INDEX)
    if C.sweep_bytes:  # a thread's rows lie whole sweeps apart, and as a term of its own that takes no register
        SWEEP: tl.constexpr = max(C.sweep_bytes * 8 // (COLUMNS * Tile.dtype.element_ty.primitive_bitwidth), 1)
        rows = tl.arange(0, ROWS)[:, None]
        return (
            Tile + ((rows % SWEEP).to(INDEX) * stride + across[None, :]) + (rows // SWEEP * SWEEP).to(tl.int64) * stride
        )
    else:
        return Tile + ((tl.arange(0, ROWS).to(INDEX) * stride)[:, None] + across[None, :])


@triton.jit
def load_tile(
    matrix, row, column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Columns past DIM read as 0. So do rows past the end, which only an EDGE tile has."""
    pointers = _pointers(matrix, row, column, ROWS, COLUMNS, C)
    rows_inside = (row + tl.arange(0, ROWS) < matrix.rows)[:, None]
    if DIM % COLUMNS != 0:
        inside = (tl.arange(0, COLUMNS) + column < DIM)[None, :]
        if EDGE:
            inside = inside & rows_inside
        tile = tl.load(pointers, inside, other=0)
    elif EDGE:
        tile = tl.load(pointers, rows_inside, other=0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(matrix, tile, row, column, DIM: tl.constexpr, C: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    inside = (row + tl.arange(0, ROWS) < matrix.rows)[:, None] & (tl.arange(0, COLUMNS) + column < DIM)[None, :]
    tl.store(_pointers(matrix, row, column, ROWS, COLUMNS, C), cast(tile, matrix.base.dtype.element_ty, C), inside)


@triton.jit
def split_tiles(
    first, COUNT: tl.constexpr, length, behind, ahead, BEHIND: tl.constexpr, AHEAD: tl.constexpr, SIZE: tl.constexpr
):
    """Which tiles of `SIZE` out of `length` positions the block [first, first + COUNT) meets.

    Each position of the block reaches `behind` back if BEHIND, and `ahead` forward if AHEAD, or else to the end.
    """
    start, inner_start, inner_stop, stop = first * 0, first * 0, length // SIZE, tl.cdiv(length, SIZE)
    if AHEAD:
        stop = tl.minimum(tl.cdiv(tl.maximum(first + COUNT + ahead, 0), SIZE), stop)
        inner_stop = tl.minimum(tl.maximum(first + 1 + ahead, 0) // SIZE, inner_stop)
    if BEHIND:
        start = tl.minimum(tl.maximum(first - behind, 0) // SIZE, stop)
        inner_start = tl.minimum(tl.cdiv(tl.maximum(first + COUNT - 1 - behind, 0), SIZE), stop)
    return TileRange(start, inner_start, tl.maximum(inner_stop, inner_start), stop)


@triton.jit
def edge_count(tiles):
    return tiles.inner_start - tiles.start + tiles.stop - tiles.inner_stop


@triton.jit
def edge_tile(tiles, edge):
    tile = tiles.start + edge
    return tl.where(tile < tiles.inner_start, tile, tile + tiles.inner_stop - tiles.inner_start)
