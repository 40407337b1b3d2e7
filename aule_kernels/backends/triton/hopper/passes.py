"""The small kernel that follows the forward one."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.softmax import Softmax, empty_softmax, lse_of, merged, output_of


@triton.jit
def merge_parts(Parts, Out, Lse, out_layout, value_dim, shape, schedule, ROWS: tl.constexpr, C: tl.constexpr):
    """Finish the items that were split between thread blocks, always adding the parts in one order."""
    split_item = tl.program_id(0) // (C.rows // ROWS)
    rows = tl.program_id(0) % (C.rows // ROWS) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, C.width)
    first_owner = split_item * shape.tiles // schedule.share
    last_owner = ((split_item + 1) * shape.tiles - 1) // schedule.share

    softmax = empty_softmax(ROWS, C.width)
    for owner in range(first_owner, last_owner + 1):
        part = Parts + (owner + split_item) * (C.rows * (C.width + 2))
        part_out = tl.load(part + rows[:, None] * C.width + columns[None, :])
        part_sum = tl.load(part + C.rows * C.width + rows)
        part_max = tl.load(part + C.rows * (C.width + 1) + rows)
        softmax = merged(softmax, Softmax((part_out,), part_sum, part_max), True)

    item = schedule.whole_items + split_item
    rows += item % shape.blocks * C.rows
    columns += item // shape.blocks % shape.slices * C.width
    flat_head = item // (shape.blocks * shape.slices)
    Out += flat_head // shape.heads * out_layout.batch + flat_head % shape.heads * out_layout.head
    out = output_of(softmax)[0]
    inside = (rows < shape.queries)[:, None] & (columns < value_dim)[None, :]
    tl.store(Out + rows[:, None] * out_layout.row + columns[None, :], out.to(Out.dtype.element_ty), inside)
    if Lse is not None:
        tl.store(Lse + flat_head.to(tl.int64) * shape.queries + rows, lse_of(softmax, True), rows < shape.queries)
