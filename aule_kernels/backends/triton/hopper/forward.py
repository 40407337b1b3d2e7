"""The Hopper forward kernel.

A thread block stays on its multiprocessor and works through a list of jobs. One producer warp streams
tiles into shared memory with TMA. Each consumer warpgroup owns 64 queries: it issues the scores of one
tile together with the weighted values of the tile before, and does its softmax while the tensor cores work.
Consumers drift apart by themselves, so that one's softmax hides behind another's products; making them take turns
gains nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from aule_kernels.backends.triton.hopper import config
from aule_kernels.backends.triton.hopper.jobs import find_job, job_count, locate, plan_tiles, tile_at
from aule_kernels.backends.triton.hopper.layouts import operand_layout, product_layout
from aule_kernels.backends.triton.hopper.softmax import (
    LARGEST_SUM,
    NEG_INF,
    careful,
    lane_sums,
    lowered,
    masked,
    pack,
    per_row,
    quick,
    too_coarse,
    unpack,
    weight_limit,
)
from aule_kernels.backends.triton.hopper.sync import (
    acquire,
    advance,
    any_above,
    fill,
    make_ring,
    prefetch,
    release,
    start,
    tma_store,
)

ROWS = gl.constexpr(config.ROWS)


@gluon.jit
def _producer(rings, Q, K, V, Lists, list_layout, shape, schedule, C: gl.constexpr):
    queries, keys, values = rings
    query_at, key_at, value_at = start(), start(), start()
    for index in range(job_count(shape, schedule)):
        item, first, stop, _ = find_job(index, shape, schedule)
        batch, head, block, column = locate(item, shape, C)
        order, steps, _careful = plan_tiles(batch, head, block, first, stop, Lists, list_layout, shape, C)
        kv_head = head // shape.group
        row = tile_at(order, 0, shape) * C.keys
        key_at = fill(keys, key_at, K, batch, kv_head, row, 0)
        for consumer in gl.static_range(C.consumers):
            query_at = fill(queries, query_at, Q, batch, head, block * C.rows + consumer * ROWS, 0)
        # In the order of use: a tile's keys go with the values of the tile before.
        for step in range(1, steps):
            next_row = tile_at(order, step, shape) * C.keys
            key_at = fill(keys, key_at, K, batch, kv_head, next_row, 0)
            value_at = fill(values, value_at, V, batch, kv_head, row, column)
            row = next_row
        value_at = fill(values, value_at, V, batch, kv_head, row, column)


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
def _tile_scale(scales, step, shape):
    """`scales` holds the call's scale. For int8 that is one for each row, and the tiles' own follow it."""
    if len(scales) == 1:
        return 1.0
    else:
        _, KeyScales, order, steps = scales
        return gl.load(KeyScales + tile_at(order, gl.minimum(step, steps - 1), shape))


@gluon.jit
def _edge(first_row, order, step, mask, shape, C: gl.constexpr):
    """What `masked` needs for a tile. A block's one row of bias is small enough to load before the products."""
    if C.mask_blocks:
        return (gl.load(mask[0] + step * C.keys + gl.arange(0, C.keys, gl.SliceLayout(0, product_layout(C.keys)))),)
    else:
        return first_row, tile_at(order, step, shape) * C.keys, mask


@gluon.jit
def _step(state, rings, query, scales, step, edge, shape, ME: gl.constexpr, C: gl.constexpr):
    """One tile. `edge` is None unless it needs masking."""
    out, pairs, totals, peak, key_at, value_at, tile_scale = state
    _, keys, values = rings
    probabilities = unpack(pairs, values[0], operand_layout(C.width))
    key = acquire(keys, key_at)
    value = acquire(values, value_at)
    products = _products(query, key, C, True)
    out = warpgroup_mma(probabilities, value, out, is_async=True)
    # A tile ahead, or the products would wait for it.
    scale = scales[0] if len(scales) == 1 else scales[0] * tile_scale
    tile_scale = _tile_scale(scales, step + 1, shape)

    products = _floats(warpgroup_mma_wait(1, deps=[products]))
    if edge is not None:
        weights, peak, shrink = careful(masked(products * scale, edge, shape, C), peak)
    else:
        weights = quick(products, scale, peak)
    sums = lane_sums(weights)
    if edge is None:
        overflowed = any_above(sums, weight_limit(value.dtype, C.trains), ME)

    out, probabilities = warpgroup_mma_wait(0, deps=[out, probabilities])
    if edge is not None:
        out *= per_row(shrink, out)
        totals *= per_row(shrink, totals)
    elif overflowed:
        # Sharp inputs pass a low limit often, and long before the fp32 weights overflow. Those can be scaled down.
        redo = True
        if value.dtype == gl.float16 or C.trains:
            redo = any_above(sums + per_row(too_coarse(peak), sums), LARGEST_SUM, ME)
        if redo:
            weights, peak, shrink = careful(_floats(_products(query, key, C, False)) * scale, peak)
            sums = lane_sums(weights)
        else:
            peak, shrink = lowered(sums, peak)
            weights *= shrink[:, None]
            sums *= per_row(shrink, sums)
        out *= per_row(shrink, out)
        totals *= per_row(shrink, totals)
    release(keys, key_at)
    release(values, value_at)
    key_at, value_at = advance(keys, key_at), advance(values, value_at)
    return out, pack(weights, value.dtype), totals + sums, peak, key_at, value_at, tile_scale


@gluon.jit
def _leave_part(Parts, part, out, total, peak, ME: gl.constexpr, C: gl.constexpr):
    """For each part: the rows' weighted values, then their totals, then their peaks."""
    base = Parts + part * (C.rows * (C.width + 2))
    rows = ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))
    columns = gl.arange(0, C.width, gl.SliceLayout(0, out.type.layout))
    gl.store(base + rows[:, None] * C.width + columns[None, :], out)
    gl.store(base + C.rows * C.width + rows, total)
    gl.store(base + C.rows * (C.width + 1) + rows, peak)


@gluon.jit
def _consumer(arguments, ME: gl.constexpr, C: gl.constexpr):
    rings, outputs, Out, Lse, Parts, Mask, Scales, Lists, mask_layout, list_layout, shape, schedule, scale = arguments
    queries, keys, values = rings
    out_layout: gl.constexpr = product_layout(C.width)
    row_layout: gl.constexpr = gl.SliceLayout(1, out_layout)
    query_at = (gl.to_tensor(ME), gl.to_tensor(0))
    key_at, value_at = start(), start()

    for index in range(job_count(shape, schedule)):
        item, first, stop, part = find_job(index, shape, schedule)
        batch, head, block, column = locate(item, shape, C)
        order, steps, edges = plan_tiles(batch, head, block, first, stop, Lists, list_layout, shape, C)
        first_row = block * C.rows + ME * ROWS
        mask = ()
        if Mask is not None:
            OwnMask = Mask + (batch * mask_layout.batch + head * mask_layout.head)
            if C.mask_blocks:
                OwnMask += block * mask_layout.row
                prefetch(OwnMask, edges * C.keys)
            mask = (OwnMask, mask_layout.row)
        flat_head = (batch * shape.heads + head).to(gl.int64)
        scales = (scale,)
        if Scales[0] is not None:
            own_rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(C.keys)))
            row_scales = gl.load(Scales[0] + flat_head * shape.queries + own_rows, own_rows < shape.queries, 0.0)
            KeyScales = Scales[1] + flat_head // shape.group * gl.cdiv(shape.keys, C.keys)
            scales = (row_scales[:, None] * scale, KeyScales, order, steps)
        first_scale, tile_scale = _tile_scale(scales, 0, shape), _tile_scale(scales, 1, shape)
        first_edge = _edge(first_row, order, 0, mask, shape, C)

        query = acquire(queries, query_at)
        if C.query_in_registers:
            query = query.load(operand_layout(C.keys, query.dtype.primitive_bitwidth))
        key = acquire(keys, key_at)
        products = _products(query, key, C, True)
        if C.query_stages > 1:
            # The last job's output left from its query slot, which is free once that store has read it.
            tma.store_wait(0)
            release(queries, advance(queries, query_at, (C.query_stages - 1) * C.consumers), index > 0)
        products = _floats(warpgroup_mma_wait(0, deps=[products]))
        release(keys, key_at)
        products *= scales[0] * first_scale
        scores = masked(products, first_edge, shape, C)
        weights, peak, _ = careful(scores, gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, scores.type.layout)))

        out = gl.zeros([ROWS, C.width], gl.float32, out_layout)
        state = (out, pack(weights, Out.dtype), lane_sums(weights), peak, advance(keys, key_at), value_at, tile_scale)
        if C.causal or Mask is not None:
            for step in range(1, edges):
                edge = _edge(first_row, order, step, mask, shape, C)
                state = _step(state, rings, query, scales, step, edge, shape, ME, C)
        for step in range(edges, steps):
            state = _step(state, rings, query, scales, step, None, shape, ME, C)
        out, pairs, totals, peak, key_at, value_at, _unused = state

        probabilities = unpack(pairs, values[0], operand_layout(C.width))
        out = warpgroup_mma(probabilities, acquire(values, value_at), out, is_async=True)
        total = gl.convert_layout(gl.sum(totals, 1), row_layout)
        peak = gl.convert_layout(peak, row_layout)
        out, probabilities = warpgroup_mma_wait(0, deps=[out, probabilities])
        release(values, value_at)
        value_at = advance(values, value_at)

        if part >= 0:
            _leave_part(Parts, part, out, total, peak, ME, C)
        else:
            staging = outputs.index(ME if Scales[0] is not None else query_at[0])
            if C.width < C.depth:
                staging = staging.slice(0, C.width, 3)
            out *= gl.where(total == 0, 0.0, 1 / total)[:, None]
            staging.store(out.to(Out.dtype).reshape(staging.shape))
            fence_async_shared()
            tma_store(Out, [batch, head, first_row, column], staging)
            if Lse is not None:
                rows = first_row + gl.arange(0, ROWS, row_layout)
                gl.store(Lse + flat_head * shape.queries + rows, peak + gl.log(total), mask=rows < shape.queries)
        if C.query_stages == 1:
            tma.store_wait(0)
            release(queries, query_at)
        query_at = advance(queries, query_at, C.consumers)

    tma.store_wait(0)


@gluon.jit
def attention(
    Q, K, V, Out, Lse, Parts, Mask, QueryScales, KeyScales, Lists,
    mask_layout, list_layout, shape, schedule, scale, C: gl.constexpr,
):  # fmt: skip
    rings = (
        make_ring(Q, C.query_stages * C.consumers, 1),
        make_ring(K, C.key_stages, C.consumers),
        make_ring(V, C.value_stages, C.consumers),
    )
    # The output leaves from its query's slot, unless that is int8 and too small.
    if QueryScales is None:
        outputs = rings[0][0]
    else:
        outputs = gl.allocate_shared_memory(Out.dtype, [C.consumers, 1, 1, ROWS, C.width], Out.layout)
    fence_async_shared()
    scales = (QueryScales, KeyScales)
    shared = (rings, outputs, Out, Lse, Parts, Mask, scales, Lists, mask_layout, list_layout, shape, schedule, scale)
    if C.consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (shared, 0, C)),
                (_consumer, (shared, 1, C)),
                (_producer, (rings, Q, K, V, Lists, list_layout, shape, schedule, C)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (shared, 0, C)),
                (_consumer, (shared, 1, C)),
                (_consumer, (shared, 2, C)),
                (_producer, (rings, Q, K, V, Lists, list_layout, shape, schedule, C)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
