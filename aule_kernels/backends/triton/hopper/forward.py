"""The Hopper forward kernel.

A thread block stays on its multiprocessor and works through a list of jobs. One producer warp streams
tiles into shared memory with TMA. Each consumer warpgroup owns 64 queries: it issues the scores of one
tile together with the weighted values of the tile before, and does its softmax while the tensor cores work.
Consumers drift apart by themselves, so that one's softmax hides behind another's products; making them take turns
gains nothing.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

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
from aule_kernels.backends.triton.hopper.jobs import find_job, job_count, order_tiles, tile_at
from aule_kernels.backends.triton.hopper.layouts import operand_layout, product_layout
from aule_kernels.backends.triton.hopper.results import Outputs, leave_part, store_output
from aule_kernels.backends.triton.hopper.scores import (
    as_floats,
    find_block,
    find_edge,
    load_key_scale,
    masked,
    multiply,
    score_scale,
    with_offsets,
)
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
    release,
    start,
)

ROWS = gl.constexpr(config.ROWS)


class Rings(NamedTuple):
    query: Ring
    key: Ring
    value: Ring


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
def _step(state, rings, query, block, step, shape, EDGE: gl.constexpr, ME: gl.constexpr, C: gl.constexpr):
    """One tile. An EDGE needs masking, and takes the online softmax unless its mask is a sparse call's bias."""
    ONLINE: gl.constexpr = EDGE and not C.sparse
    if EDGE:
        edge = find_edge(block, step, shape, C)
    last_weights = unpack(state.weights, rings.value.tiles, operand_layout(C.width))
    if C.overlapped:
        key = acquire(rings.key, state.key_at)
        value = acquire(rings.value, state.value_at)
        products = multiply(query, key, C, True)
        out = warpgroup_mma(last_weights, value, state.out, is_async=True)
        scale = score_scale(block, state.key_scale, C)
        next_key_scale = load_key_scale(block, step + 1, shape, C)  # a tile ahead, or the products would wait for it
    else:
        key_scale, next_key_scale = load_key_scale(block, step, shape, C), state.key_scale
        value = acquire(rings.value, state.value_at)
        out = warpgroup_mma(last_weights, value, state.out, is_async=True)
        key = acquire(rings.key, state.key_at)
        out = warpgroup_mma_wait(0, deps=[out])
        products = multiply(query, key, C, True)
        scale = score_scale(block, key_scale, C)

    products = as_floats(warpgroup_mma_wait(1 if C.overlapped else 0, deps=[products]))
    products, product_scale = with_offsets(products, scale, block, step, shape, C)
    row_max, row_sums = state.row_max, state.row_sums
    if ONLINE:
        weights, row_max, rescale = online_weights(masked(products * product_scale, block, edge, shape, C), row_max)
    else:
        weights = fixed_max_weights(products, product_scale, row_max, edge if EDGE else None)
    sums, packed = lane_sums(weights), pack(weights, value.dtype)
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
            again, _ = with_offsets(as_floats(multiply(query, key, C, False)), scale, block, step, shape, C)
            scores = again * product_scale
            if EDGE:
                scores = masked(scores, block, find_edge(block, step, shape, C), shape, C)
            weights, row_max, rescale = online_weights(scores, row_max)
            sums = lane_sums(weights)
        else:
            row_max, rescale = raise_max(sums, row_max)
            weights *= rescale[:, None]
            sums *= per_row(rescale, sums)
        out *= per_row(rescale, out)
        row_sums *= per_row(rescale, row_sums)
        packed = pack(weights, value.dtype)
    if C.overlapped:  # only now are the last weights' registers free, so this is the one packing that is compiled
        packed = pack(weights, value.dtype)
    release(rings.key, state.key_at)
    release(rings.value, state.value_at)
    key_at, value_at = advance(rings.key.tiles, state.key_at), advance(rings.value.tiles, state.value_at)
    return State(out, packed, row_sums + sums, row_max, key_at, value_at, next_key_scale)


@gluon.jit
def _consumer(rings, outputs, Mask, aids, layouts, shape, schedule, scale, ME: gl.constexpr, C: gl.constexpr):
    out_layout: gl.constexpr = product_layout(C.width)
    row_layout: gl.constexpr = gl.SliceLayout(1, out_layout)
    query_at, key_at, value_at = start(ME), start(), start()

    for index in range(job_count(shape, schedule)):
        job = find_job(index, shape, schedule, C)
        block = find_block(job, Mask, aids, layouts, shape, scale, ME, C)
        first_key_scale, second_key_scale = load_key_scale(block, 0, shape, C), load_key_scale(block, 1, shape, C)
        first_edge = find_edge(block, 0, shape, C)

        query = acquire(rings.query, query_at)
        if C.query_in_registers:
            query = query.load(operand_layout(C.keys, query.dtype.primitive_bitwidth))
        products = multiply(query, acquire(rings.key, key_at), C, True)
        if C.query_stages > 1:
            # The last job's output left from its query slot, which is free once that store has read it.
            tma.store_wait(0)
            release(rings.query, advance(rings.query.tiles, query_at, (C.query_stages - 1) * C.consumers), index > 0)
        products = as_floats(warpgroup_mma_wait(0, deps=[products]))
        release(rings.key, key_at)
        products, first_scale = with_offsets(products, score_scale(block, first_key_scale, C), block, 0, shape, C)
        scores = masked(products * first_scale, block, first_edge, shape, C)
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
            leave_part(outputs.parts, job.part, out, row_sum, row_max, ME, C)
        else:
            slot = ME if C.int8 else query_at.slot
            store_output(outputs, slot, job, block.first_row, out, row_sum, row_max, aids, layouts, shape, C)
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
