"""How a consumer's results leave: as output, or as a part for the merge."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
)

from aule_kernels.backends.triton.hopper import config
from aule_kernels.backends.triton.hopper.sync import (
    tma_store,
)

ROWS = gl.constexpr(config.ROWS)


class Outputs(NamedTuple):
    staging: Any  # shared memory that a block's output leaves from
    out: Any
    lse: Any
    parts: Any


@gluon.jit
def leave_part(Parts, part, out, row_sum, row_max, ME: gl.constexpr, C: gl.constexpr):
    """For each part: the rows' weighted values, then their sums, then their maxima."""
    base = Parts + part * (C.rows * (C.width + 2))
    rows = ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))
    columns = gl.arange(0, C.width, gl.SliceLayout(0, out.type.layout))
    gl.store(base + rows[:, None] * C.width + columns[None, :], out)
    gl.store(base + C.rows * C.width + rows, row_sum)
    gl.store(base + C.rows * (C.width + 1) + rows, row_max)


@gluon.jit
def _scatter(staging, Out, layout, Targets, job, first_row, shape, C: gl.constexpr):
    """Each row goes back to where its query was before the sort, 16 bytes from each thread."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // C.width, C.width // 8], [4, 1], [1, 0])
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, C.width, gl.SliceLayout(0, LAYOUT))[None, :]
    flat_head, inside = (job.batch * shape.heads + job.head).to(gl.int64), rows < shape.queries
    targets = gl.load(Targets + flat_head * shape.queries + rows, inside, 0)[:, None]
    Rows = Out + (job.batch * layout.batch + job.head * layout.head) + targets * layout.row
    gl.store(Rows + columns, staging.reshape([ROWS, C.width]).load(LAYOUT), inside[:, None] & (columns < C.value_dim))


@gluon.jit
def store_output(outputs, slot, job, first_row, out, row_sum, row_max, aids, layouts, shape, C: gl.constexpr):
    staging = outputs.staging.index(slot)
    if C.width < C.depth:
        staging = staging.slice(0, C.width, 3)
    out *= gl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    staging.store(out.to(staging.dtype).reshape(staging.shape))
    fence_async_shared()
    if C.sparse:
        _scatter(staging, outputs.out, layouts.out, aids.out_rows, job, first_row, shape, C)
    else:
        tma_store(outputs.out, [job.batch, job.head, first_row, job.first_column], staging)
    if outputs.lse is not None:
        flat_head = (job.batch * shape.heads + job.head).to(gl.int64)
        rows = first_row + gl.arange(0, ROWS, row_sum.type.layout)
        gl.store(outputs.lse + flat_head * shape.queries + rows, row_max + gl.log(row_sum), mask=rows < shape.queries)
