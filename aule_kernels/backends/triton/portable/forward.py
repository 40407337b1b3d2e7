"""The forward kernel: a thread block owns a block of queries, and keeps a running softmax over tiles of keys."""

import triton
import triton.language as tl

from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.portable.products import narrow, product, row_products
from aule_kernels.backends.triton.portable.scores import LN_2, LOG2_E, NEG_INF, exp, find_place, keep_factors, to_scores
from aule_kernels.backends.triton.portable.tiles import (
    edge_count,
    edge_tile,
    find_block,
    find_sequence,
    load_tile,
    matrix,
    split_tiles,
    store_tile,
)

KEY_BLOCK = tl.constexpr(mode.KEY_BLOCK)
QUERY_BLOCK = tl.constexpr(mode.QUERY_BLOCK)
# exp2 gives 0 below 2^-126, and a sum that a later tile scales by that must be negligible.
LARGEST_STEADY_SUM = tl.constexpr(2.0**110)
# Steady scores are not rounded before the subtraction, and others are. Up to here, the weights agree.
LARGEST_STEADY_PEAK = tl.constexpr(2.0**12)


@triton.jit
def _products(query, operands, row, first_key, rule, EDGE: tl.constexpr, C: tl.constexpr):
    """A tile of products, and the scale that makes them scores."""
    queries, keys, _, scales = operands
    key = load_tile(keys, first_key, 0, C.keys, C.depth, C.head_dim, EDGE, C)
    products = row_products(query, key, None, C)
    # A head too wide for registers keeps one chunk of its queries there, and rereads the rest from the cache.
    for chunk in tl.static_range(C.depth, C.head_dim, C.depth):
        key = load_tile(keys, first_key, chunk, C.keys, C.depth, C.head_dim, EDGE, C)
        query_chunk = load_tile(queries, row, chunk, C.rows, C.depth, C.head_dim, True, C)
        products = row_products(query_chunk, key, products, C)

    scale = rule.scale
    if len(scales) > 0:
        products, scale = products.to(tl.float32), scales[0] * tl.load(scales[1] + first_key // KEY_BLOCK)
    return products, scale


@triton.jit
def _step(state, query, operands, row, first_key, column, extras, place, rule, EDGE: tl.constexpr, C: tl.constexpr):
    out, total, peak = state
    products, scale = _products(query, operands, row, first_key, rule, EDGE, C)
    row_index, key_index = row + tl.arange(0, C.rows)[:, None], first_key + tl.arange(0, C.keys)[None, :]
    scores = to_scores(products, scale, row_index, key_index, extras, place, rule, EDGE, C)
    raised = tl.maximum(peak, tl.max(scores, 1))
    reference = tl.where(raised == NEG_INF, 0.0, raised)
    weights, shrink = exp(scores - reference[:, None], C), exp(peak - reference, C)
    total = total * shrink + tl.sum(weights, 1)
    if extras[2] is not None:
        weights *= keep_factors(row_index, key_index, place, rule)
    value = load_tile(operands[2], first_key, column, C.keys, C.width, C.value_dim, EDGE, C)
    if value.dtype == tl.float32:  # the rounding of one long sum would show, so each tile is summed alone
        out = tl.fma(out, shrink[:, None], product(weights, value, None, C))
    else:
        out = product(narrow(weights, value.dtype, C), value, out * shrink[:, None], C)
    return out, total, raised


@triton.jit
def _try_steady(state, query, operands, row, start, stop, column, rule, C: tl.constexpr):
    """Take unmasked tiles with the first one's maximum as the reference, which needs no rescaling.

    Returns the state and the first tile still to do: all of them again, if any row has left the safe range.
    """
    out, total, _ = state
    products, scale = _products(query, operands, row, start * C.keys, rule, False, C)
    peak = tl.max(products * (scale * LOG2_E), 1)
    for tile in range(start, stop):
        products, scale = _products(query, operands, row, tile * C.keys, rule, False, C)
        weights = tl.exp2(tl.fma(products, scale * LOG2_E, -peak[:, None]))
        total += tl.sum(weights, 1)
        value = load_tile(operands[2], tile * C.keys, column, C.keys, C.width, C.value_dim, False, C)
        out = product(narrow(weights, value.dtype, C), value, out, C)
    in_range = (total < LARGEST_STEADY_SUM) & (tl.abs(peak) < LARGEST_STEADY_PEAK) & (tl.sum(tl.abs(out), 1) < -NEG_INF)
    safe = tl.min(in_range.to(tl.int32)) == 1
    state = (tl.where(safe, out, 0.0), tl.where(safe, total, 0.0), tl.where(safe, peak, NEG_INF))
    return state, tl.where(safe, stop, start)


@triton.jit
def attention(
    Q, K, V, Mask, Slopes, QueryStarts, KeyStarts, Seed, QueryScales, KeyScales, Lists, Out, Lse,
    layouts, shape, rule, C: tl.constexpr,
):  # fmt: skip
    SLICES: tl.constexpr = (C.value_dim + C.width - 1) // C.width
    entry, head, block = find_block(QueryStarts, shape.queries, shape.heads * SLICES, shape.sequences, C.rows)
    head, column = head // SLICES, head % SLICES * C.width
    batch, first_query, queries, first_key, keys = find_sequence(QueryStarts, KeyStarts, entry, shape)
    if block * C.rows >= queries:
        return
    if C.has_right:
        block = tl.cdiv(queries, C.rows) - 1 - block  # the longest first
    row = block * C.rows

    flat_head, rows = tl.cast(batch * shape.heads + head, tl.int64), row + tl.arange(0, C.rows)
    scales = ()
    if QueryScales is not None:
        query_scales = tl.load(QueryScales + flat_head * queries + rows, rows < queries, 0.0)
        scales = (query_scales[:, None] * rule.scale, KeyScales + flat_head // shape.group * tl.cdiv(keys, KEY_BLOCK))
    operands = (
        matrix(Q, layouts[0], batch, head, first_query, queries),
        matrix(K, layouts[1], batch, head // shape.group, first_key, keys),
        matrix(V, layouts[2], batch, head // shape.group, first_key, keys),
        scales,
    )
    extras = (Mask, Slopes, Seed)
    place = find_place(extras, rule, entry, head, shape.heads, queries, keys, C)
    tiles = split_tiles(row + place[2], C.rows, keys, rule.left, rule.right, C.has_left, C.has_right, C.keys)
    query = load_tile(operands[0], row, 0, C.rows, C.depth, C.head_dim, True, C)

    state = (
        tl.zeros([C.rows, C.width], tl.float32),
        tl.zeros([C.rows], tl.float32),
        tl.full([C.rows], NEG_INF, tl.float32),
    )
    if Lists is not None:
        PARTS: tl.constexpr = KEY_BLOCK // C.keys
        entries = Lists + (flat_head * tl.cdiv(queries, QUERY_BLOCK) + row // QUERY_BLOCK) * (shape.listed + 2)
        biased = tl.load(entries) * PARTS
        unmasked = (QueryStarts, Slopes, Seed)  # all absent here, and a bare None cannot go in a tuple
        front = (Mask + row // QUERY_BLOCK * rule.mask_layout.row, Slopes, Seed)
        for step in range(biased):
            state = _step(state, query, operands, row, step * C.keys, column, front, place, rule, False, C)
        for step in range(biased, shape.listed * PARTS):
            first = tl.load(entries + 2 + step // PARTS) * KEY_BLOCK + tl.cast(step, tl.int32) % PARTS * C.keys
            state = _step(state, query, operands, row, first, column, unmasked, place, rule, False, C)
    else:
        start = tiles[1]
        if C.steady and start < tiles[2]:
            state, start = _try_steady(state, query, operands, row, start, tiles[2], column, rule, C)
        for tile in range(start, tiles[2]):
            state = _step(state, query, operands, row, tile * C.keys, column, extras, place, rule, False, C)
        for index in tl.range(edge_count(tiles), num_stages=1):
            state = _step(
                state, query, operands, row, edge_tile(tiles, index) * C.keys, column, extras, place, rule, True, C
            )
    out, total, peak = state

    out *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    store_tile(matrix(Out, layouts[3], batch, head, first_query, queries), out, row, column, C.value_dim, C)
    if Lse is not None:
        row_zero = flat_head * shape.queries + first_query
        tl.store(Lse + row_zero + rows, (peak if C.natural_units else peak * LN_2) + tl.log(total), rows < queries)
