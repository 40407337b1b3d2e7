"""Which tiles of keys a block's main loop takes: all inside its band, those a mask leaves clear, or a sparse list.

An accumulator knows only `Walk` and `tile_at`. What a walk leaves out and the block still sees, such as a ragged last
tile, a mixed one or a sparse call's summaries, is its rest. `fp32_sums.attend_to_rest` takes that, unless the
accumulator does.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.tiles import edge_count, edge_tile, split_tiles


class Walk(NamedTuple):
    start: Any
    stop: Any
    List: Any  # 0 where a step is its own tile
    rest: Any  # how many tiles it leaves out. In a list, they come first


@triton.jit
def find_tiles(block, rule, C: tl.constexpr):
    position = block.first_row + block.scoring.shift
    return split_tiles(position, C.rows, block.scoring.keys, rule.left, rule.right, C.has_left, C.has_right, C.keys)


@triton.jit
def find_walk(block, Lists, layout, entry, head, rule, C: tl.constexpr):
    """A list starts with two counts: see `Mode` for a sparse call's, and `list_tiles` for a mask's."""
    if C.list_rows:
        List = Lists + entry * layout.batch + head * layout.head + block.first_row // C.list_rows * layout.row
        TILES: tl.constexpr = C.listed_keys // C.keys
        rest, second = tl.load(List) * TILES, tl.load(List + 1) * TILES
        if C.sparse:
            return Walk(rest, second, List + 2, rest)
        else:
            stop = tl.cdiv(block.scoring.keys, C.keys)
            return Walk(stop - second, stop, List + 2, rest)
    else:
        tiles = find_tiles(block, rule, C)
        return Walk(tiles.inner_start, tiles.inner_stop, 0, edge_count(tiles))


@triton.jit
def tile_at(walk, step, C: tl.constexpr):
    if C.list_rows:
        TILES: tl.constexpr = C.listed_keys // C.keys
        return tl.load(walk.List + step // TILES) * TILES + tl.cast(step, tl.int32) % TILES
    else:
        return step


@triton.jit
def tile_among_all(walk, block, index, rest, rule, C: tl.constexpr):
    """Counting `rest` of the tiles that the walk leaves out, and then its own."""
    step = walk.start + index - rest
    if C.list_rows:
        return tile_at(walk, tl.where(index < rest, index, step), C)
    else:
        return tl.where(index < rest, edge_tile(find_tiles(block, rule, C), index), step)
