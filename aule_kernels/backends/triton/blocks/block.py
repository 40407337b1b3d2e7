"""A thread block's queries: what they attend to, and where their output goes."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.parts import load_parts, store_parts
from aule_kernels.backends.triton.blocks.products import cast
from aule_kernels.backends.triton.blocks.scores import Scoring
from aule_kernels.backends.triton.blocks.softmax import output_of
from aule_kernels.backends.triton.blocks.tiles import Matrix, per_key, per_query


class Block(NamedTuple):
    first_row: Any
    first_column: Any  # of the values
    query_rows: Matrix
    key_rows: Matrix
    value_rows: Matrix
    scoring: Scoring


@triton.jit
def make_block(inputs, layouts, sequence, head, group, first_row, first_column, scoring):
    query_rows = per_query(inputs.query, layouts.query, sequence, head)
    key_rows = per_key(inputs.key, layouts.key, sequence, head // group)
    value_rows = per_key(inputs.value, layouts.value, sequence, head // group)
    return Block(first_row, first_column, query_rows, key_rows, value_rows, scoring)


@triton.jit
def rows_of(block, C: tl.constexpr):
    return block.first_row + tl.arange(0, C.rows)


@triton.jit
def load_query(block, C: tl.constexpr):
    return load_parts(block.query_rows, block.first_row, 0, C.rows, C.depth, C.depth_tail, C.head_dim, True, C)


@triton.jit
def load_keys(matrix, tile, EDGE: tl.constexpr, C: tl.constexpr):
    return load_parts(matrix, tile * C.keys, 0, C.keys, C.depth, C.depth_tail, C.head_dim, EDGE, C)


@triton.jit
def load_values(matrix, tile, first_column, EDGE: tl.constexpr, C: tl.constexpr):
    return load_parts(matrix, tile * C.keys, first_column, C.keys, C.width, C.width_tail, C.value_dim, EDGE, C)


@triton.jit
def store_output(out_rows, softmax, block, aids, flat_head, C: tl.constexpr):
    """In a sparse call, each row goes back to where its query was before the sorting."""
    out = output_of(softmax)
    if C.sparse:
        rows = rows_of(block, C)
        targets = tl.load(aids.out_rows + flat_head * out_rows.rows + rows, rows < out_rows.rows, 0)
        Rows = out_rows.base + targets[:, None] * out_rows.row_stride
        for i in tl.static_range(len(out)):
            columns = tl.arange(0, out[i].shape[1])[None, :] + i * C.width
            inside = (rows < out_rows.rows)[:, None] & (columns < C.value_dim)
            tl.store(Rows + columns * out_rows.column_stride, cast(out[i], Rows.dtype.element_ty, C), inside)
    else:
        store_parts(out_rows, out, block.first_row, block.first_column, C.value_dim, C)
