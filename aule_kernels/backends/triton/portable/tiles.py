"""Finding, loading and storing tiles."""

import triton
import triton.language as tl

from aule_kernels.backends.triton.portable.products import narrow

BAND_HEADS = tl.constexpr(8)


@triton.jit
def _span(Starts, entry, total):
    """Clamped, so that wrong starts can give a wrong answer but never an access out of bounds."""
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
        return low, index // blocks, tl.maximum(slot - low - _span(Starts, low, length)[0] // SIZE, 0)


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
def find_sequence(QueryStarts, KeyStarts, entry, shape):
    """Its batch index, then the start and length of its queries and of its keys."""
    if QueryStarts is None:
        return entry, 0, shape.queries, 0, shape.keys
    else:
        first_query, queries = _span(QueryStarts, entry, shape.queries)
        first_key, keys = _span(KeyStarts, entry, shape.keys)
        return 0, first_query, queries, first_key, keys


@triton.jit
def matrix(Base, layout, batch, head, first_row, rows):
    """One head of one sequence: a pointer, its two strides, and its number of rows."""
    offset = tl.cast(batch, tl.int64) * layout.batch + tl.cast(head, tl.int64) * layout.head
    return Base + offset + tl.cast(first_row, tl.int64) * layout.row, layout.row, layout.column, rows


@triton.jit
def _pointers(source, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, C: tl.constexpr):
    Base, row_stride, column_stride, _ = source
    INDEX: tl.constexpr = tl.int64 if C.wide_offsets else tl.int32
    down = tl.arange(0, ROWS).to(INDEX) * tl.cast(row_stride, INDEX)
    across = (column + tl.arange(0, COLUMNS)).to(INDEX) * tl.cast(column_stride, INDEX)
    return Base + tl.cast(row, tl.int64) * row_stride + (down[:, None] + across[None, :])


@triton.jit
def load_tile(
    source,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE: tl.constexpr,
    C: tl.constexpr,
):
    """Columns past DIM read as 0. So do rows past the end, which only an EDGE tile has."""
    pointers = _pointers(source, row, column, ROWS, COLUMNS, C)
    rows_inside = (row + tl.arange(0, ROWS) < source[3])[:, None]
    if DIM % COLUMNS != 0:
        inside = (column + tl.arange(0, COLUMNS) < DIM)[None, :]
        if EDGE:
            inside = inside & rows_inside
        tile = tl.load(pointers, inside, other=0)
    elif EDGE:
        tile = tl.load(pointers, rows_inside, other=0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(target, tile, row, column, DIM: tl.constexpr, C: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    inside = (row + tl.arange(0, ROWS) < target[3])[:, None] & (column + tl.arange(0, COLUMNS) < DIM)[None, :]
    tl.store(_pointers(target, row, column, ROWS, COLUMNS, C), narrow(tile, target[0].dtype.element_ty, C), inside)


@triton.jit
def split_tiles(
    first, COUNT: tl.constexpr, length, behind, ahead, BEHIND: tl.constexpr, AHEAD: tl.constexpr, SIZE: tl.constexpr
):
    """Which tiles of `SIZE` out of `length` positions the block [first, first + COUNT) meets.

    Each position of the block reaches `behind` back and `ahead` forward, where bounded. Returns four tile
    indices: the tiles from the first to the last are met, and those between the middle two need no masking.
    """
    start, inner_start, inner_stop, stop = first * 0, first * 0, length // SIZE, tl.cdiv(length, SIZE)
    if AHEAD:
        stop = tl.minimum(tl.cdiv(tl.maximum(first + COUNT + ahead, 0), SIZE), stop)
        inner_stop = tl.minimum(tl.maximum(first + 1 + ahead, 0) // SIZE, inner_stop)
    if BEHIND:
        start = tl.minimum(tl.maximum(first - behind, 0) // SIZE, stop)
        inner_start = tl.minimum(tl.cdiv(tl.maximum(first + COUNT - 1 - behind, 0), SIZE), stop)
    return start, inner_start, tl.maximum(inner_stop, inner_start), stop


@triton.jit
def edge_count(tiles):
    start, inner_start, inner_stop, stop = tiles
    return inner_start - start + stop - inner_stop


@triton.jit
def edge_tile(tiles, index):
    start, inner_start, inner_stop, _ = tiles
    return tl.where(start + index < inner_start, start + index, start + index + inner_stop - inner_start)
