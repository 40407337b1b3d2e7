"""The Hopper forward kernel.

A thread block stays on its multiprocessor and works through a list of jobs. One producer warp streams
tiles into shared memory with TMA. Each consumer warpgroup owns 64 queries: it issues the scores of one
tile together with the weighted values of the tile before, and does its softmax while the tensor cores work.
Consumers drift apart by themselves, so that one's softmax hides behind another's products; making them take turns
gains nothing.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from aule_kernels.backends.triton.hopper import config
from aule_kernels.backends.triton.hopper.jobs import TileOrder, find_job, job_count, order_tiles, tile_at
from aule_kernels.backends.triton.hopper.layouts import operand_layout, product_layout
from aule_kernels.backends.triton.hopper.softmax import (
    LARGEST_SUM,
    LOWEST_MAX,
    NEG_INF,
    fixed_max_weights,
    lane_sums,
    online_weights,
    pack,
    per_row,
    raise_max,
    too_coarse,
    unpack,
    weight_limit,
)
from aule_kernels.backends.triton.hopper.sync import (
    Cursor,
    Ring,
    acquire,
    advance,
    any_above,
    fill,
    gather,
    make_ring,
    prefetch,
    release,
    start,
    tma_store,
)

ROWS = gl.constexpr(config.ROWS)


class Rings(NamedTuple):
    query: Ring
    key: Ring
    value: Ring


class Outputs(NamedTuple):
    staging: Any  # shared memory that a block's output leaves from
    out: Any
    lse: Any
    parts: Any


class Block(NamedTuple):
    """A consumer's 64 queries in one job. A field that the config does not use is 0."""

    first_row: Any
    order: TileOrder
    scale: Any  # in int8, one for each row
    key_scales: Any
    mask: Any
    mask_row_stride: Any
    key_bias: Any


class State(NamedTuple):
    """What a consumer carries from tile to tile."""

    out: Any
    weights: Any  # of the last tile, packed, and not yet multiplied by its values
    row_sums: Any  # a part in each of a row's four lanes
    row_max: Any
    key_at: Cursor
    value_at: Cursor
    key_scale: Any  # of the coming tile


@gluon.jit
def _fetch(ring, cursor, source, batch, head, tile, column, C: gl.constexpr):
    if C.sparse:
        return gather(ring, cursor, source, batch, head, tile)
    else:
        return fill(ring, cursor, source, batch, head, tile * C.keys, column)


@gluon.jit
def _producer(rings, Q, K, V, Lists, list_layout, shape, schedule, C: gl.constexpr):
    query_at, key_at, value_at = start(), start(), start()
    for index in range(job_count(shape, schedule)):
        job = find_job(index, shape, schedule, C)
        order = order_tiles(job, Lists, list_layout, shape, C)
        kv_head = job.head // shape.group
        tile = tile_at(order, 0, shape, C)
        key_at = _fetch(rings.key, key_at, K, job.batch, kv_head, tile, 0, C)
        for consumer in gl.static_range(C.consumers):
            query_at = fill(rings.query, query_at, Q, job.batch, job.head, job.block * C.rows + consumer * ROWS, 0)
        # In the order of use: a tile's keys go with the values of the tile before.
        for step in range(1, order.steps):
            next_tile = tile_at(order, step, shape, C)
            key_at = _fetch(rings.key, key_at, K, job.batch, kv_head, next_tile, 0, C)
            value_at = _fetch(rings.value, value_at, V, job.batch, kv_head, tile, job.first_column, C)
            tile = next_tile
        value_at = _fetch(rings.value, value_at, V, job.batch, kv_head, tile, job.first_column, C)


@gluon.jit
def _products(query, key, C: gl.constexpr, ASYNC: gl.constexpr):
    if key.dtype == gl.int8:
        unused = gl.zeros([ROWS, C.keys], gl.int32, product_layout(C.keys, 32))
    else:
        unused = gl.zeros([ROWS, C.keys], gl.float32, product_layout(C.keys))
    return warpgroup_mma(query, key.permute((1, 0)), unused, use_acc=False, is_async=ASYNC)


@gluon.jit
def _floats(products):
    return gl.convert_layout(products.to(gl.float32), product_layout(products.shape[1]), assert_trivial=True)


@gluon.jit
def _by_group(values, C: gl.constexpr):
    """For each of a tile's keys, its group's value."""
    keys = gl.arange(0, C.keys, gl.SliceLayout(0, product_layout(C.keys)))
    return gl.where(keys < C.keys // C.tile_groups, values[0], values[C.tile_groups - 1])


@gluon.jit
def _key_scale(block, step, shape, C: gl.constexpr):
    if C.int8:
        tile = tile_at(block.order, gl.minimum(step, block.order.steps - 1), shape, C)
        if C.tile_groups == 2:
            return gl.load(block.key_scales + tile[0]), gl.load(block.key_scales + tile[1])
        else:
            return gl.load(block.key_scales + (tile[0] if C.sparse else tile))
    else:
        return 1.0


@gluon.jit
def _scale(block, key_scale, C: gl.constexpr):
    """From a tile's products to its scores."""
    if C.int8:
        return block.scale * (_by_group(key_scale, C)[None, :] if C.tile_groups == 2 else key_scale)
    else:
        return block.scale


@gluon.jit
def _find_edge(block, step, shape, C: gl.constexpr):
    """What `_masked` needs, loaded before the products: a tile's one row of bias, or else its first key."""
    if C.sparse:
        GROUP: gl.constexpr = C.keys // C.tile_groups
        keys, first_key, row = (
            gl.arange(0, C.keys, gl.SliceLayout(0, product_layout(C.keys))),
            step * C.keys,
            block.mask,
        )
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
def _masked(scores, block, edge, shape, C: gl.constexpr):
    if C.sparse:
        return scores + edge[None, :]
    else:
        return _hide(scores, block, edge, shape, C)


@gluon.jit
def _step(state, rings, query, block, step, shape, EDGE: gl.constexpr, ME: gl.constexpr, C: gl.constexpr):
    """One tile. An EDGE needs masking, and takes the online softmax unless its mask is a sparse call's bias."""
    ONLINE: gl.constexpr = EDGE and not C.sparse
    if EDGE:
        edge = _find_edge(block, step, shape, C)
    last_weights = unpack(state.weights, rings.value.tiles, operand_layout(C.width))
    if C.overlapped:
        key = acquire(rings.key, state.key_at)
        value = acquire(rings.value, state.value_at)
        products = _products(query, key, C, True)
        out = warpgroup_mma(last_weights, value, state.out, is_async=True)
        scale = _scale(block, state.key_scale, C)
        next_key_scale = _key_scale(block, step + 1, shape, C)  # a tile ahead, or the products would wait for it
    else:
        key_scale, next_key_scale = _key_scale(block, step, shape, C), state.key_scale
        value = acquire(rings.value, state.value_at)
        out = warpgroup_mma(last_weights, value, state.out, is_async=True)
        key = acquire(rings.key, state.key_at)
        out = warpgroup_mma_wait(0, deps=[out])
        products = _products(query, key, C, True)
        scale = _scale(block, key_scale, C)

    products = _floats(warpgroup_mma_wait(1 if C.overlapped else 0, deps=[products]))
    row_max, row_sums = state.row_max, state.row_sums
    if ONLINE:
        weights, row_max, rescale = online_weights(_masked(products * scale, block, edge, shape, C), row_max)
    else:
        weights = fixed_max_weights(products, scale, row_max, edge if EDGE else None)
    sums = lane_sums(weights)
    if not ONLINE:
        overflowed = any_above(sums, weight_limit(value.dtype, C.trains), ME)

    if C.overlapped:
        out, last_weights = warpgroup_mma_wait(0, deps=[out, last_weights])
    if ONLINE:
        out *= per_row(rescale, out)
        row_sums *= per_row(rescale, row_sums)
    elif overflowed:
        # Sharp inputs pass a low limit often, and long before the fp32 weights overflow. Those can be scaled down.
        redo = True
        if value.dtype == gl.float16 or C.trains:
            redo = any_above(sums + per_row(too_coarse(row_max), sums), LARGEST_SUM, ME)
        if redo:
            scores = _floats(_products(query, key, C, False)) * scale
            if EDGE:
                scores = _masked(scores, block, _find_edge(block, step, shape, C), shape, C)
            weights, row_max, rescale = online_weights(scores, row_max)
            sums = lane_sums(weights)
        else:
            row_max, rescale = raise_max(sums, row_max)
            weights *= rescale[:, None]
            sums *= per_row(rescale, sums)
        out *= per_row(rescale, out)
        row_sums *= per_row(rescale, row_sums)
    release(rings.key, state.key_at)
    release(rings.value, state.value_at)
    key_at, value_at = advance(rings.key.tiles, state.key_at), advance(rings.value.tiles, state.value_at)
    return State(out, pack(weights, value.dtype), row_sums + sums, row_max, key_at, value_at, next_key_scale)


@gluon.jit
def _find_block(job, Mask, aids, layouts, shape, scale, ME: gl.constexpr, C: gl.constexpr):
    order = order_tiles(job, aids.lists, layouts.lists, shape, C)
    first_row = job.block * C.rows + ME * ROWS
    mask, mask_row_stride, key_scales, key_bias = 0, 0, 0, 0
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
        key_scales = aids.key_scales + flat_head // shape.group * gl.cdiv(shape.keys, C.keys // C.tile_groups)
    return Block(first_row, order, scale, key_scales, mask, mask_row_stride, key_bias)


@gluon.jit
def _leave_part(Parts, part, out, row_sum, row_max, ME: gl.constexpr, C: gl.constexpr):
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
def _store_output(outputs, slot, job, first_row, out, row_sum, row_max, aids, layouts, shape, C: gl.constexpr):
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


@gluon.jit
def _consumer(rings, outputs, Mask, aids, layouts, shape, schedule, scale, ME: gl.constexpr, C: gl.constexpr):
    out_layout: gl.constexpr = product_layout(C.width)
    row_layout: gl.constexpr = gl.SliceLayout(1, out_layout)
    query_at, key_at, value_at = start(ME), start(), start()

    for index in range(job_count(shape, schedule)):
        job = find_job(index, shape, schedule, C)
        block = _find_block(job, Mask, aids, layouts, shape, scale, ME, C)
        first_key_scale, second_key_scale = _key_scale(block, 0, shape, C), _key_scale(block, 1, shape, C)
        first_edge = _find_edge(block, 0, shape, C)

        query = acquire(rings.query, query_at)
        if C.query_in_registers:
            query = query.load(operand_layout(C.keys, query.dtype.primitive_bitwidth))
        products = _products(query, acquire(rings.key, key_at), C, True)
        if C.query_stages > 1:
            # The last job's output left from its query slot, which is free once that store has read it.
            tma.store_wait(0)
            release(rings.query, advance(rings.query.tiles, query_at, (C.query_stages - 1) * C.consumers), index > 0)
        products = _floats(warpgroup_mma_wait(0, deps=[products]))
        release(rings.key, key_at)
        scores = _masked(products * _scale(block, first_key_scale, C), block, first_edge, shape, C)
        no_max = gl.full([ROWS], LOWEST_MAX if C.sparse else NEG_INF, gl.float32, gl.SliceLayout(1, scores.type.layout))
        weights, first_max, _ = online_weights(scores, no_max)

        state = State(
            out=gl.zeros([ROWS, C.width], gl.float32, out_layout),
            weights=pack(weights, rings.value.tiles.dtype),
            row_sums=lane_sums(weights),
            row_max=first_max,
            key_at=advance(rings.key.tiles, key_at),
            value_at=value_at,
            key_scale=second_key_scale,
        )
        if C.causal or C.masked:
            for step in range(1, block.order.edges):
                state = _step(state, rings, query, block, step, shape, True, ME, C)
        for step in range(block.order.edges, block.order.steps):
            state = _step(state, rings, query, block, step, shape, False, ME, C)

        last_weights = unpack(state.weights, rings.value.tiles, operand_layout(C.width))
        out = warpgroup_mma(last_weights, acquire(rings.value, state.value_at), state.out, is_async=True)
        row_sum = gl.convert_layout(gl.sum(state.row_sums, 1), row_layout)
        row_max = gl.convert_layout(state.row_max, row_layout)
        out, last_weights = warpgroup_mma_wait(0, deps=[out, last_weights])
        release(rings.value, state.value_at)
        key_at, value_at = state.key_at, advance(rings.value.tiles, state.value_at)

        if job.part >= 0:
            _leave_part(outputs.parts, job.part, out, row_sum, row_max, ME, C)
        else:
            slot = ME if C.int8 else query_at.slot
            _store_output(outputs, slot, job, block.first_row, out, row_sum, row_max, aids, layouts, shape, C)
        if C.query_stages == 1:
            tma.store_wait(0)
            release(rings.query, query_at)
        query_at = advance(rings.query.tiles, query_at, C.consumers)

    tma.store_wait(0)


@gluon.jit
def attention(Q, K, V, Out, Lse, Parts, Mask, aids, layouts, shape, schedule, scale, C: gl.constexpr):
    rings = Rings(
        make_ring(Q, C.query_stages * C.consumers, 1),
        make_ring(K, C.key_stages, C.consumers, [C.keys, C.depth]),
        make_ring(V, C.value_stages, C.consumers, [C.keys, C.width]),
    )
    # The output leaves from its query's slot, unless that is int8 and too small.
    if C.int8:
        staging = gl.allocate_shared_memory(V.dtype, [C.consumers, 1, 1, ROWS, C.width], V.layout)
    else:
        staging = rings.query.tiles
    fence_async_shared()
    outputs = Outputs(staging, Out, Lse, Parts)
    if C.consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (rings, outputs, Mask, aids, layouts, shape, schedule, scale, 0, C)),
                (_consumer, (rings, outputs, Mask, aids, layouts, shape, schedule, scale, 1, C)),
                (_producer, (rings, Q, K, V, aids.lists, layouts.lists, shape, schedule, C)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (rings, outputs, Mask, aids, layouts, shape, schedule, scale, 0, C)),
                (_consumer, (rings, outputs, Mask, aids, layouts, shape, schedule, scale, 1, C)),
                (_consumer, (rings, outputs, Mask, aids, layouts, shape, schedule, scale, 2, C)),
                (_producer, (rings, Q, K, V, aids.lists, layouts.lists, shape, schedule, C)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[160, 160, 32],
        )
