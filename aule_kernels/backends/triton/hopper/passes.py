"""The small kernels before and after the forward one."""

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def list_tiles(
    Mask, Lists, mask_layout, heads, blocks, shape, ROWS: tl.constexpr, CHUNK: tl.constexpr, C: tl.constexpr
):
    """For each block of queries, list the key tiles that its mask does not hide whole.

    A list is two counts, then the mixed tiles from the front and the clear ones from the back.
    """
    index = tl.program_id(0)
    Mask += index // (heads * blocks) * mask_layout.batch + index // blocks % heads * mask_layout.head
    entries = Lists + index.to(tl.int64) * (shape.tiles + 2) + 2
    first_row = index % blocks * C.rows
    stop_row = tl.minimum(first_row + C.rows, shape.queries) if C.mask_rows else first_row + 1
    mixed_count = 0
    clear_count = 0
    for first_tile in range(0, shape.tiles, CHUNK):
        tiles = first_tile + tl.arange(0, CHUNK)
        keys = tiles[:, None] * C.keys + tl.arange(0, C.keys)[None, :]
        inside = keys < shape.keys
        # Bit 0: some query sees this key. Bit 1: for some query its score is not left as it is.
        flags = tl.zeros([ROWS, CHUNK, C.keys], tl.int32)
        for row in range(first_row, stop_row, ROWS):
            rows = tl.minimum(row + tl.arange(0, ROWS), stop_row - 1)[:, None, None]
            values = tl.load(Mask + rows * mask_layout.row + keys[None], inside[None], other=0)
            if values.dtype.is_floating():
                flags |= (values != NEG_INF).to(tl.int32) | (values != 0).to(tl.int32) << 1
            else:
                flags |= tl.where(values != 0, 1, 2)
        tile_flags = tl.reduce_or(tl.where(inside, tl.reduce_or(flags, 0), 2), 1)
        mixed, clear = (tile_flags == 3).to(tl.int32), (tile_flags == 1).to(tl.int32)
        tl.store(entries + mixed_count + tl.cumsum(mixed, 0) - 1, tiles, mixed != 0)
        tl.store(entries + shape.tiles - clear_count - tl.cumsum(clear, 0), tiles, clear != 0)
        mixed_count += tl.sum(mixed)
        clear_count += tl.sum(clear)
    if mixed_count + clear_count == 0:  # the pipeline needs one tile, and masking it gives the zeros
        tl.store(entries, 0)
        mixed_count = 1
    tl.store(entries - 2, mixed_count)
    tl.store(entries - 1, clear_count)


@triton.jit
def merge_parts(Parts, Out, Lse, out_layout, value_dim, shape, schedule, ROWS: tl.constexpr, C: tl.constexpr):
    """Finish the items that were split between thread blocks, always adding the parts in one order."""
    split_item = tl.program_id(0) // (C.rows // ROWS)
    rows = tl.program_id(0) % (C.rows // ROWS) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, C.width)
    first_owner = split_item * shape.tiles // schedule.share
    last_owner = ((split_item + 1) * shape.tiles - 1) // schedule.share

    out = tl.zeros([ROWS, C.width], tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    row_max = tl.full([ROWS], NEG_INF, tl.float32)
    for owner in range(first_owner, last_owner + 1):
        part = Parts + (owner + split_item) * (C.rows * (C.width + 2))
        part_out = tl.load(part + rows[:, None] * C.width + columns[None, :])
        part_sum = tl.load(part + C.rows * C.width + rows)
        part_max = tl.load(part + C.rows * (C.width + 1) + rows)
        new_max = tl.maximum(row_max, part_max)
        finite_max = tl.where(new_max == NEG_INF, 0.0, new_max)
        old, new = tl.exp(row_max - finite_max), tl.exp(part_max - finite_max)
        out = out * old[:, None] + part_out * new[:, None]
        row_sum = row_sum * old + part_sum * new
        row_max = new_max

    item = schedule.whole_items + split_item
    rows += item % shape.blocks * C.rows
    columns += item // shape.blocks % shape.slices * C.width
    flat_head = item // (shape.blocks * shape.slices)
    Out += flat_head // shape.heads * out_layout.batch + flat_head % shape.heads * out_layout.head
    out *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    inside = (rows < shape.queries)[:, None] & (columns < value_dim)[None, :]
    tl.store(Out + rows[:, None] * out_layout.row + columns[None, :], out.to(Out.dtype.element_ty), inside)
    if Lse is not None:
        tl.store(Lse + flat_head.to(tl.int64) * shape.queries + rows, row_max + tl.log(row_sum), rows < shape.queries)
