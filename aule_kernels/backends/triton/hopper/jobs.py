"""Which queries and key tiles a thread block works on. The producer and the consumers each work it out."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Job(NamedTuple):
    """One block of queries, for one slice of one head, over a range of key tiles."""

    batch: Any
    head: Any
    block: Any
    first_column: Any  # of the values
    first_tile: Any
    stop_tile: Any
    part: Any  # where it leaves its sums, or -1 if it has all the keys


class TileOrder(NamedTuple):
    """A job's tiles. The first `edges` of its `steps` need masking.

    The first tile always counts as an edge, since it sets the softmax's maximum. Without a mask, tiles run
    backwards from `stop`, so that the ragged one and those on the diagonal come first. With a mask they come
    from a list, which has the `mixed` ones at its front and the clear ones at its back. A sparse call's list has
    groups of keys, and no gap.
    """

    steps: Any
    edges: Any
    stop: Any
    entries: Any
    mixed: Any


@gluon.jit
def job_count(shape, schedule):
    me = gl.program_id(0)
    count = gl.cdiv(schedule.whole_items - me, gl.num_programs(0))
    begin = me * schedule.share
    if begin < schedule.split_tiles:
        end = gl.minimum(begin + schedule.share, schedule.split_tiles)
        count += (end - 1) // shape.tiles - begin // shape.tiles + 1
    return count


@gluon.jit
def find_job(index, shape, schedule, C: gl.constexpr):
    me = gl.program_id(0)
    item = index * gl.num_programs(0) + me
    first, stop, part = gl.to_tensor(0), shape.tiles, gl.to_tensor(-1)
    if item >= schedule.whole_items:
        begin = me * schedule.share
        split_item = begin // shape.tiles + index - schedule.whole_items // gl.num_programs(0)
        first = gl.maximum(begin - split_item * shape.tiles, 0)
        stop = gl.minimum(begin + schedule.share - split_item * shape.tiles, shape.tiles)
        item, part = schedule.whole_items + split_item, me + split_item

    rest = item // shape.blocks
    block = item - rest * shape.blocks
    if C.causal:
        block = shape.blocks - 1 - block  # the longest first
    column = gl.to_tensor(0)
    if shape.slices > 1:
        column = rest % shape.slices * C.width
        rest //= shape.slices
    batch = rest // shape.heads
    return Job(batch, rest - batch * shape.heads, block, column, first, stop, part)


@gluon.jit
def order_tiles(job, Lists, list_layout, shape, C: gl.constexpr):
    if C.masked:
        List = Lists + job.batch * list_layout.batch + job.head * list_layout.head + job.block * list_layout.row
        mixed = gl.load(List)
        if C.sparse:
            return TileOrder(gl.load(List + 1) // C.tile_groups, mixed // C.tile_groups, 0, List + 2, mixed)
        else:
            return TileOrder(mixed + gl.load(List + 1), gl.maximum(mixed, 1), 0, List + 2, mixed)
    elif C.causal:
        position = job.block * C.rows + shape.shift
        stop = gl.minimum(gl.maximum(position + C.rows - 1, 0) // C.keys + 1, job.stop_tile)
        return TileOrder(stop, gl.maximum(stop - gl.maximum(position + 1, 0) // C.keys, 1), stop, 0, 0)
    else:
        return TileOrder(job.stop_tile - job.first_tile, gl.to_tensor(1), job.stop_tile, 0, 0)


@gluon.jit
def tile_at(order, step, shape, C: gl.constexpr):
    """Or in a sparse call, a tuple of its groups."""
    if C.tile_groups == 2:
        return gl.load(order.entries + 2 * step), gl.load(order.entries + 2 * step + 1)
    elif C.sparse:
        return (gl.load(order.entries + step),)
    elif C.masked:
        return gl.load(order.entries + gl.where(step < order.mixed, step, shape.tiles - 1 - step + order.mixed))
    else:
        return order.stop - 1 - step
