"""Which queries and key tiles a thread block works on. The producer and the consumers each work it out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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
def find_job(index, shape, schedule):
    """The item, its range of tiles, and where a part of an item leaves its sums (-1 for a whole one)."""
    me = gl.program_id(0)
    item = index * gl.num_programs(0) + me
    first, stop, part = gl.to_tensor(0), shape.tiles, gl.to_tensor(-1)
    if item >= schedule.whole_items:
        begin = me * schedule.share
        split_item = begin // shape.tiles + index - schedule.whole_items // gl.num_programs(0)
        first = gl.maximum(begin - split_item * shape.tiles, 0)
        stop = gl.minimum(begin + schedule.share - split_item * shape.tiles, shape.tiles)
        item, part = schedule.whole_items + split_item, me + split_item
    return item, first, stop, part


@gluon.jit
def locate(item, shape, C: gl.constexpr):
    """An item's batch entry, head, block of queries and first value column."""
    rest = item // shape.blocks
    block = item - rest * shape.blocks
    if C.causal:
        block = shape.blocks - 1 - block  # the longest first
    column = gl.to_tensor(0)
    if shape.slices > 1:
        column = rest % shape.slices * C.width
        rest //= shape.slices
    batch = rest // shape.heads
    return batch, rest - batch * shape.heads, block, column


@gluon.jit
def plan_tiles(batch, head, block, first, stop, Lists, list_layout, shape, C: gl.constexpr):
    """The order of a job's tiles, how many there are, and how many at the front need masking.

    The first tile always counts as one of those, since it sets the softmax's reference. Without a mask,
    tiles run from last to first, so that the ragged one and those on the diagonal come at the front.
    """
    if Lists is not None:
        entries = Lists + batch * list_layout.batch + head * list_layout.head + block * list_layout.row
        mixed = gl.load(entries)
        return (entries + 2, mixed), mixed + gl.load(entries + 1), gl.maximum(mixed, 1)
    elif C.causal:
        position = block * C.rows + shape.shift
        stop = gl.minimum(gl.maximum(position + C.rows - 1, 0) // C.keys + 1, stop)
        return (stop,), stop, gl.maximum(stop - gl.maximum(position + 1, 0) // C.keys, 1)
    else:
        return (stop,), stop - first, gl.to_tensor(1)


@gluon.jit
def tile_at(order, step, shape):
    if len(order) == 2:
        entries, mixed = order
        return gl.load(entries + gl.where(step < mixed, step, shape.tiles - 1 - step + mixed))
    else:
        return order[0] - 1 - step
