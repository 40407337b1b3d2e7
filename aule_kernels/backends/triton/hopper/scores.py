"""From a tile of keys to a consumer's scores: the products, their scale, and what is masked."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
)

from aule_kernels.backends.triton.blocks.frames import FRAME_FLOATS, HAS_OFFSETS
from aule_kernels.backends.triton.hopper import config
from aule_kernels.backends.triton.hopper.jobs import TileOrder, order_tiles, tile_at
from aule_kernels.backends.triton.hopper.layouts import product_layout
from aule_kernels.backends.triton.hopper.softmax import (
    NEG_INF,
)
from aule_kernels.backends.triton.hopper.sync import (
    prefetch,
)

ROWS = gl.constexpr(config.ROWS)


class Block(NamedTuple):
    """A consumer's 64 queries in one job. A field that the config does not use is 0."""

    first_row: Any
    order: TileOrder
    scale: Any  # in int8, one for each row
    key_scales: Any
    key_offsets: Any
    has_offsets: Any
    mask: Any
    mask_row_stride: Any
    key_bias: Any


@gluon.jit
def multiply(query, key, C: gl.constexpr, ASYNC: gl.constexpr):
    if key.dtype == gl.int8:
        unused = gl.zeros([ROWS, C.keys], gl.int32, product_layout(C.keys, 32))
    else:
        unused = gl.zeros([ROWS, C.keys], gl.float32, product_layout(C.keys))
    return warpgroup_mma(query, key.permute((1, 0)), unused, use_acc=False, is_async=ASYNC)


@gluon.jit
def as_floats(products):
    return gl.convert_layout(products.to(gl.float32), product_layout(products.shape[1]), assert_trivial=True)


@gluon.jit
def with_offsets(products, scale, block, step, shape, C: gl.constexpr):
    """The products and their scale, or in a head whose keys have offsets, the scores and 1."""
    if C.int8 and block.has_offsets:
        keys = gl.arange(0, C.keys, gl.SliceLayout(0, products.type.layout))
        offsets = gl.load(block.key_offsets + tile_at(block.order, step, shape, C) * C.keys + keys)
        products, scale = gl.fma(products, scale, offsets[None, :]), gl.full_like(scale, 1.0)
    return products, scale


@gluon.jit
def _by_group(values, C: gl.constexpr):
    """For each of a tile's keys, its group's value."""
    keys = gl.arange(0, C.keys, gl.SliceLayout(0, product_layout(C.keys)))
    return gl.where(keys < C.keys // C.tile_groups, values[0], values[C.tile_groups - 1])


@gluon.jit
def load_key_scale(block, step, shape, C: gl.constexpr):
    if C.int8:
        return gl.load(block.key_scales + tile_at(block.order, gl.minimum(step, block.order.steps - 1), shape, C))
    else:
        return 1.0


@gluon.jit
def score_scale(block, key_scale, C: gl.constexpr):
    """From a tile's products to its scores."""
    return block.scale * key_scale if C.int8 else block.scale


@gluon.jit
def find_edge(block, step, shape, C: gl.constexpr):
    """What `masked` needs, loaded before the products: a tile's one row of bias, or else its first key."""
    if C.sparse:
        GROUP: gl.constexpr = C.keys // C.tile_groups
        keys = gl.arange(0, C.keys, gl.SliceLayout(0, product_layout(C.keys)))
        first_key, row = step * C.keys, block.mask
        if C.key_bias:
            if first_key >= block.mask_row_stride:
                row = block.key_bias
            return gl.load(row + _by_group(tile_at(block.order, step, shape, C), C) * GROUP + keys % GROUP)
        else:
            return gl.load(row + first_key + keys)
    else:
        return tile_at(block.order, step, shape, C) * C.keys


@gluon.jit
def _hide(scores, block, first_key, shape, C: gl.constexpr):
    layout: gl.constexpr = scores.type.layout
    rows = block.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    keys = gl.arange(0, C.keys, gl.SliceLayout(0, layout))[None, :]
    visible = keys < shape.keys - first_key
    if C.masked:
        entries = block.mask + first_key
        if C.mask_rows:
            entries = entries + gl.minimum(rows, shape.queries - 1) * block.mask_row_stride
        mask = gl.load(entries + keys, mask=visible, other=0)
        if mask.dtype.is_floating():
            scores += mask.to(gl.float32)
        else:
            visible = mask != 0
    if C.causal:
        visible = keys <= gl.minimum(rows + shape.shift, shape.keys - 1) - first_key
    return gl.where(visible, scores, NEG_INF)


@gluon.jit
def masked(scores, block, edge, shape, C: gl.constexpr):
    if C.sparse:
        return scores + edge[None, :]
    else:
        return _hide(scores, block, edge, shape, C)


@gluon.jit
def find_block(job, Mask, aids, layouts, shape, scale, ME: gl.constexpr, C: gl.constexpr):
    order = order_tiles(job, aids.lists, layouts.lists, shape, C)
    first_row = job.block * C.rows + ME * ROWS
    mask, mask_row_stride, key_scales, key_offsets, has_offsets, key_bias = 0, 0, 0, 0, 0, 0
    if C.masked:
        mask, mask_row_stride = Mask + (job.batch * layouts.mask.batch + job.head * layouts.mask.head), layouts.mask.row
        if C.sparse:
            mask += job.block * mask_row_stride
            prefetch(mask, mask_row_stride.to(gl.int32) if C.key_bias else order.edges * C.keys)
        if C.key_bias:
            key_bias = aids.key_bias + (job.batch * shape.heads + job.head).to(gl.int64) // shape.group * shape.keys
    if C.int8:
        flat_head = (job.batch * shape.heads + job.head).to(gl.int64)
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(C.keys)))
        scale = (
            gl.load(aids.query_scales + flat_head * shape.queries + rows, rows < shape.queries, 0.0)[:, None] * scale
        )
        key_head = flat_head // shape.group
        key_scales, key_offsets = (
            aids.key_scales + key_head * shape.tiles,
            aids.key_offsets + key_head * shape.tiles * C.keys,
        )
        has_offsets = gl.load(aids.frames + key_head * FRAME_FLOATS + HAS_OFFSETS) != 0
    return Block(first_row, order, scale, key_scales, key_offsets, has_offsets, mask, mask_row_stride, key_bias)
