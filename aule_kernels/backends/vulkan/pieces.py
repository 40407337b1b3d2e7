"""Cutting a call into pieces that fit a buffer, and a piece into submits that the watchdog allows."""

import itertools
import math
import struct
from typing import NamedTuple

from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.backends.vulkan.driver.adapter import Adapter
from aule_kernels.backends.vulkan.driver.work import CALL_FORMAT, Piece, Region, Regions, Submit, Variant
from aule_kernels.backends.vulkan.variants import padded
from aule_kernels.core.problem import Problem

MAX_PIECE_BYTES = 256 * 2**20
ALIGNMENT = 256  # the most that any device asks of a binding's offset
# One workgroup runs on one of a GPU's many processors, so it may take only this share of a submit's work.
WORKGROUP_SHARE = 1 / 64
JOINED_SECONDS = 0.05  # far below the watchdog's 2 s, and short enough for the desktop and Cancel


class Table(NamedTuple):
    """The keys and values that all batch entries share, each through its own list of rows."""

    rows: int
    unmasked: int  # places at the start of each list where the mask is known to be 0
    heads: int = 1  # whose rows lie end to end

    def size(self, problem: Problem) -> int:
        return self.rows * (padded(problem.head_dim) + padded(problem.value_dim)) * problem.dtype.itemsize


def _regions(
    problem: Problem, variant: Variant, table: Table | None, entries: int, heads: int, rows: int, keys: int
) -> Regions:
    depth, width, itemsize = variant.columns
    per_query, per_key = (
        (entries, heads, rows),
        (1, 1, table.rows) if table else (entries, -(-heads // problem.group), keys),
    )
    mask_shape: tuple[int, ...] = (1,)
    if problem.mask:
        varying = (size if stride else 1 for size, stride in zip(per_query, problem.mask.strides, strict=False))
        mask_shape = (*varying, keys)
    shapes = [
        (*per_query, depth),
        (*per_key, depth),
        (*per_key, width),
        mask_shape,
        (entries, keys) if table else (1,),
        (*per_query, width),
        (*per_query, 2),
    ]
    regions, offset = [], 0
    for index, shape in enumerate(shapes):
        regions.append(Region(offset, shape, itemsize if index < 3 else 4))
        offset += padded(regions[-1].size, ALIGNMENT)
    return Regions(*regions)


def _flops_per_key(problem: Problem, variant: Variant) -> int:
    return 2 * variant.rows * (problem.head_dim + problem.value_dim)


def _piece_size(
    problem: Problem, variant: Variant, adapter: Adapter, table: Table | None, wanted: int, most: int
) -> list[int]:
    """Batch entries, heads, rows and keys. Splitting the first two is free, and the others repeat work."""
    most_keys = max(int(adapter.submit_flops * WORKGROUP_SHARE / _flops_per_key(problem, variant)), 64)
    size = [problem.batch, problem.heads, problem.queries, min(problem.keys, most_keys)]

    def above(limit: int) -> bool:
        last = _regions(problem, variant, table, *size).stats
        return last.offset + last.size > limit

    while above(wanted) and size[0] > 1:
        size[0] = -(-size[0] // 2)
    while above(wanted) and size[1] > problem.group:
        size[1] = -(-size[1] // problem.group // 2) * problem.group
    if above(most):
        size[1] = 1
    while above(most) and max(size[2:]) > 1:
        longer = 2 if size[2] * 2 >= size[3] and size[2] > 1 else 3
        size[longer] = -(-size[longer] // 2)
    return size


def _submits(
    problem: Problem, variant: Variant, adapter: Adapter, regions: Regions, keys: int, shift: int, unmasked: int
) -> tuple[Submit, ...]:
    (entries, heads, rows, _), kv_heads = regions.query.shape, regions.key.shape[1]
    mask = regions.mask.shape
    mask_strides = [math.prod(mask[i + 1 :]) if len(mask) > 1 and mask[i] > 1 else 0 for i in range(3)]
    row_blocks = -(-rows // variant.rows)
    call = (row_blocks, heads, heads // kv_heads, rows, keys, shift, problem.scale, *mask_strides, unmasked)
    affordable = int(adapter.submit_flops / (_flops_per_key(problem, variant) * keys))
    spans = blocks(
        range(entries * heads * row_blocks * variant.slices), max(min(affordable, adapter.max_workgroups), 1)
    )
    return tuple(Submit(struct.pack(CALL_FORMAT, span.start, *call), len(span)) for span in spans)


def joined(piece: Piece, seconds_each: float, adapter: Adapter) -> Piece:
    """With as few submits as the watchdog allows, now that one is known to take no longer than `seconds_each`.

    A large GPU stands part idle at the end of each submit.
    """
    fitting = adapter.max_workgroups // max(submit.workgroups for submit in piece.submits)
    runs = blocks(range(len(piece.submits)), max(min(int(JOINED_SECONDS / seconds_each), fitting), 1))
    groups = (piece.submits[cut(run)] for run in runs)
    submits = (Submit(group[0].constants, sum(submit.workgroups for submit in group)) for group in groups)
    return piece._replace(submits=tuple(submits))


def plan_pieces(
    problem: Problem,
    variant: Variant,
    adapter: Adapter,
    table: Table | None = None,
    wanted_bytes: int = MAX_PIECE_BYTES,
) -> list[Piece]:
    most_bytes = min(MAX_PIECE_BYTES, adapter.buffer_bytes)
    wanted_bytes = most_bytes if table else min(wanted_bytes, most_bytes)  # every piece needs the whole table
    entries, heads, rows, keys = _piece_size(problem, variant, adapter, table, wanted_bytes, most_bytes)
    pieces = []
    for own_entries, own_heads, own_rows, own_keys in itertools.product(
        blocks(range(problem.batch), entries),
        [range(problem.heads)[first:][:heads] for first in range(0, problem.heads, heads)],
        blocks(range(problem.queries), rows),
        blocks(range(problem.keys), keys),
    ):
        regions = _regions(problem, variant, table, *map(len, (own_entries, own_heads, own_rows, own_keys)))
        kv_heads = slice(own_heads.start // problem.group, own_heads[-1] // problem.group + 1)
        shift = problem.shift + own_rows.start - own_keys.start
        unmasked = max(table.unmasked - own_keys.start, 0) if table else 0
        submits = _submits(problem, variant, adapter, regions, len(own_keys), shift, unmasked)
        batch = cut(own_entries)
        pieces.append(Piece((batch, cut(own_heads), cut(own_rows)), (batch, kv_heads, cut(own_keys)), regions, submits))
    return pieces
