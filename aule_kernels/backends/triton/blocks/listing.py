"""The pass that lists, for each block of queries, the tiles of keys that its mask does not hide whole."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.scores import NEG_INF
from aule_kernels.backends.triton.mode import list_layout
from aule_kernels.backends.triton.runtime.arguments import INTEGERS, Layout, Pointer, constants, layout
from aule_kernels.backends.triton.runtime.memory import Allocate, scratch_allocator
from aule_kernels.backends.triton.runtime.program import Program
from aule_kernels.core.problem import Problem

SEEN, ALTERED = tl.constexpr(1), tl.constexpr(2)  # some query sees the key; for some query its score is changed


@triton.jit
def _any(flags, FLAG: tl.constexpr):
    """For each tile."""
    return tl.max(tl.max(flags & FLAG, 0), 1) != 0


@triton.jit
def list_tiles(
    Mask, Lists, mask_layout, heads, blocks, queries, keys, tile_count,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A list is two counts, then the mixed tiles from the front and the clear ones from the back."""
    index = tl.program_id(0)
    Mask += index // (heads * blocks) * mask_layout.batch + index // blocks % heads * mask_layout.head
    entries = Lists + index.to(tl.int64) * (tile_count + 2) + 2
    first_row = index % blocks * BLOCK
    stop_row, mixed_count, clear_count = tl.minimum(first_row + BLOCK, queries), index * 0, index * 0
    for first_tile in range(0, tile_count, CHUNK):
        tiles = first_tile + tl.arange(0, CHUNK)
        columns = (tiles[:, None] * KEYS + tl.arange(0, KEYS)[None, :])[None]
        flags = tl.zeros([ROWS, CHUNK, KEYS], tl.int32)
        for row in range(first_row, stop_row, ROWS):
            rows = tl.minimum(row + tl.arange(0, ROWS), stop_row - 1)[:, None, None]
            values = tl.load(Mask + rows * mask_layout.row + columns * mask_layout.column, columns < keys, other=0)
            if values.dtype.is_floating():
                own = tl.where(values != NEG_INF, SEEN, 0) | tl.where(values != 0, ALTERED, 0)
            else:
                own = tl.where(values != 0, SEEN, ALTERED)
            flags |= tl.where(columns < keys, own, ALTERED)
        seen = _any(flags, SEEN).to(tl.int32)
        mixed = seen & _any(flags, ALTERED).to(tl.int32)
        clear = seen - mixed
        tl.store(entries + mixed_count + tl.cumsum(mixed, 0) - 1, tiles, mixed != 0)
        tl.store(entries + tile_count - clear_count - tl.cumsum(clear, 0), tiles, clear != 0)
        mixed_count += tl.sum(mixed)
        clear_count += tl.sum(clear)
    if mixed_count + clear_count == 0:  # Hopper's pipeline needs one tile, and masking it gives the zeros
        tl.store(entries, 0)
        mixed_count += 1
    tl.store(entries - 2, mixed_count)
    tl.store(entries - 1, clear_count)


class Listing(NamedTuple):
    """One list for each distinct part of the mask: a key-padding mask needs one for each batch entry."""

    problem: Problem
    rows: int  # of a block
    keys: int  # of a tile

    @property
    def tiles(self) -> int:
        return int(triton.cdiv(self.problem.keys, self.keys))

    @property
    def _counts(self) -> list[int]:
        assert self.problem.mask is not None
        sizes = (self.problem.batch, self.problem.heads, triton.cdiv(self.problem.queries, self.rows))
        return [size if stride else 1 for size, stride in zip(sizes, self.problem.mask.strides, strict=False)]

    @property
    def layout(self) -> Layout:
        return list_layout(self._counts, self.tiles)

    @property
    def program(self) -> Program:
        (batch, heads, blocks), mask = self._counts, self.problem.mask
        assert mask is not None
        block, rows = (self.rows, 16) if mask.strides[2] else (1, 1)
        chunk = (1024 if mask.strides[2] else 8192) // self.keys
        arguments = {
            "Mask": Pointer(mask.dtype, aligned=False),
            "Lists": INTEGERS,
            "mask_layout": layout(mask.strides, mask.dtype, vectors=False),
            "heads": heads,
            "blocks": blocks,
            "queries": self.problem.queries,
            "keys": self.problem.keys,
            "tile_count": self.tiles,
            **constants(BLOCK=block, KEYS=self.keys, ROWS=rows, CHUNK=chunk),
        }
        return Program(list_tiles, batch * heads * blocks, arguments, {"num_warps": 16})

    @property
    def allocator(self) -> Allocate:
        return scratch_allocator(self.problem, self.program.blocks * (self.tiles + 2), torch.int32)
