"""The backward kernels. One owns blocks of queries and the other blocks of keys.

Each rebuilds the weights from the LSE. That is two more products than sharing them would take, but no
atomics: gradients are the same on every run.
"""

import triton
import triton.language as tl

from aule_kernels.backends.triton.portable.products import narrow, product, row_products
from aule_kernels.backends.triton.portable.scores import (
    LOG2_E,
    NEG_INF,
    exp,
    find_place,
    keep_factors,
    tanh,
    to_scores,
)
from aule_kernels.backends.triton.portable.tiles import (
    edge_count,
    edge_tile,
    find_block,
    find_longest_block,
    find_sequence,
    load_tile,
    matrix,
    split_tiles,
    store_tile,
)


@triton.jit
def _differentiate(products, weight_grads, rows, keys, stats, extras, place, rule, EDGE: tl.constexpr, C: tl.constexpr):
    """A tile's weights, those that dropout left, the scores' gradient, and the products' over the scale."""
    reference, offset = stats
    weights = exp(to_scores(products, rule.scale, rows, keys, extras, place, rule, EDGE, C) - reference, C)
    dropped = weights
    if extras[2] is not None:
        keep = keep_factors(rows, keys, place, rule)
        dropped, weight_grads = weights * keep, weight_grads * keep
    score_grads = weights * (weight_grads - offset)
    grads = score_grads
    if C.softcap:
        capped = tanh(products * (rule.scale / rule.softcap))
        grads = score_grads * (1 - capped * capped)
    return weights, dropped, score_grads, grads


@triton.jit
def _query_step(state, block, operands, first_key, extras, place, rule, EDGE: tl.constexpr, C: tl.constexpr):
    sums, total = state
    query, out_grad, stats, row = block
    key = load_tile(operands[0], first_key, 0, C.keys, C.depth, C.head_dim, EDGE, C)
    value = load_tile(operands[1], first_key, 0, C.keys, C.width, C.value_dim, EDGE, C)
    products, weight_grads = row_products(query, key, None, C), row_products(out_grad, value, None, C)
    rows, keys = row + tl.arange(0, C.rows)[:, None], first_key + tl.arange(0, C.keys)[None, :]
    weights, _, score_grads, grads = _differentiate(
        products, weight_grads, rows, keys, stats, extras, place, rule, EDGE, C
    )
    if len(sums.shape) == 1:
        sums += tl.sum(score_grads, 1)
    else:
        sums = product(narrow(grads, key.dtype, C), key, sums, C)
    return sums, total + tl.sum(weights, 1)


@triton.jit
def _sum_over_keys(zeros, block, operands, tiles, extras, place, rule, C: tl.constexpr):
    """A vector of `zeros` sums the scores' gradient, and a matrix the query's. With it, 1 over the weights' sum."""
    state = (zeros, tl.zeros([C.rows], tl.float32))
    for tile in range(tiles[1], tiles[2]):
        state = _query_step(state, block, operands, tile * C.keys, extras, place, rule, False, C)
    for edge in tl.range(edge_count(tiles), num_stages=1):
        state = _query_step(state, block, operands, edge_tile(tiles, edge) * C.keys, extras, place, rule, True, C)
    return state[0], tl.where(state[1] == 0, 0.0, 1 / state[1])


@triton.jit
def query_gradient(
    Q, K, V, Mask, Slopes, QueryStarts, KeyStarts, Seed, Out, Lse, OutGrad, LseGrad, Stats, QueryGrad,
    layouts, shape, rule, C: tl.constexpr,
):  # fmt: skip
    """Runs first, and leaves three planes of `Stats` for each head: references, offsets and corrections."""
    entry, head, index = find_block(QueryStarts, shape.queries, shape.heads, shape.sequences, C.rows)
    batch, first_query, queries, first_key, keys = find_sequence(QueryStarts, KeyStarts, entry, shape)
    if index * C.rows >= queries:
        return
    if C.has_right:
        index = tl.cdiv(queries, C.rows) - 1 - index
    row = index * C.rows
    here = (batch, head, first_query, queries)
    query = load_tile(matrix(Q, layouts[0], *here), row, 0, C.rows, C.depth, C.head_dim, True, C)
    out = load_tile(matrix(Out, layouts[3], *here), row, 0, C.rows, C.width, C.value_dim, True, C)
    out_grad = load_tile(matrix(OutGrad, layouts[3], *here), row, 0, C.rows, C.width, C.value_dim, True, C)

    rows = row + tl.arange(0, C.rows)
    inside = rows < queries
    flat_head = tl.cast(batch * shape.heads + head, tl.int64)
    lse = tl.load(Lse + flat_head * shape.queries + first_query + rows, inside, other=NEG_INF)
    reference = tl.where(lse == NEG_INF, -NEG_INF, lse if C.natural_units else lse * LOG2_E)

    operands = (
        matrix(K, layouts[1], batch, head // shape.group, first_key, keys),
        matrix(V, layouts[2], batch, head // shape.group, first_key, keys),
    )
    extras = (Mask, Slopes, Seed)
    place = find_place(extras, rule, entry, head, shape.heads, queries, keys, C)
    tiles = split_tiles(row + place[2], C.rows, keys, rule.left, rule.right, C.has_left, C.has_right, C.keys)

    offset = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    if C.refine_offsets:  # a row of the scores' gradient sums to 0, and anything else is the offset's error
        block = (query, out_grad, (reference[:, None], offset[:, None]), row)
        error, correction = _sum_over_keys(tl.zeros_like(offset), block, operands, tiles, extras, place, rule, C)
        offset += error * correction
    if LseGrad is not None:
        offset -= tl.load(LseGrad + flat_head * shape.queries + first_query + rows, inside, other=0.0)
    stats = Stats + flat_head * 3 * shape.queries + first_query + rows
    tl.store(stats, reference, inside)
    tl.store(stats + shape.queries, offset, inside)

    block, zeros = (query, out_grad, (reference[:, None], offset[:, None]), row), tl.zeros(query.shape, tl.float32)
    query_grad, correction = _sum_over_keys(zeros, block, operands, tiles, extras, place, rule, C)
    if C.renormalise:
        tl.store(stats + 2 * shape.queries, correction, inside)
        query_grad *= correction[:, None]
    store_tile(matrix(QueryGrad, layouts[4], *here), query_grad * rule.scale, row, 0, C.head_dim, C)


@triton.jit
def _row_stats(pointers, inside, OTHER: tl.constexpr, EDGE: tl.constexpr):
    return (tl.load(pointers, inside, other=OTHER) if EDGE else tl.load(pointers))[None, :]


@triton.jit
def _key_step(state, block, operands, row, extras, place, rule, EDGE: tl.constexpr, C: tl.constexpr):
    """Tiles are transposed here, keys by queries, so that they feed the next products from registers."""
    key_grad, value_grad = state
    key, value, keys = block
    queries, out_grads, Stats, plane = operands
    query = load_tile(queries, row, 0, C.rows, C.depth, C.head_dim, EDGE, C)
    out_grad = load_tile(out_grads, row, 0, C.rows, C.width, C.value_dim, EDGE, C)
    rows = row + tl.arange(0, C.rows)
    inside = rows < place[0]
    stats = (_row_stats(Stats + rows, inside, -NEG_INF, EDGE), _row_stats(Stats + plane + rows, inside, 0.0, EDGE))
    products = row_products(key, query, None, C, MIRRORED=True)
    weight_grads = row_products(value, out_grad, None, C, MIRRORED=True)
    _, weights, _, grads = _differentiate(
        products, weight_grads, rows[None, :], keys, stats, extras, place, rule, EDGE, C
    )
    if C.renormalise:
        correction = _row_stats(Stats + 2 * plane + rows, inside, 0.0, EDGE)
        weights, grads = weights * correction, grads * correction
    value_grad = product(narrow(weights, query.dtype, C), out_grad, value_grad, C)
    return product(narrow(grads, query.dtype, C), query, key_grad, C), value_grad


@triton.jit
def key_gradient(
    Q, K, V, Mask, Slopes, QueryStarts, KeyStarts, Seed, OutGrad, Stats, KeyGrad, ValueGrad,
    layouts, shape, rule, C: tl.constexpr,
):  # fmt: skip
    kv_heads = shape.heads // shape.group
    if KeyStarts is None and C.has_right and not C.has_left:
        entry, kv_head, index = find_longest_block(shape.keys, kv_heads, C.keys)
    else:
        entry, kv_head, index = find_block(KeyStarts, shape.keys, kv_heads, shape.sequences, C.keys)
    batch, first_query, queries, first_key, keys = find_sequence(QueryStarts, KeyStarts, entry, shape)
    column = index * C.keys
    if column >= keys:
        return
    here = (batch, kv_head, first_key, keys)
    block = (
        load_tile(matrix(K, layouts[1], *here), column, 0, C.keys, C.depth, C.head_dim, True, C),
        load_tile(matrix(V, layouts[2], *here), column, 0, C.keys, C.width, C.value_dim, True, C),
        # Keys past the end repeat the last one's mask. Their gradients are never stored.
        tl.minimum(column + tl.arange(0, C.keys), keys - 1)[:, None],
    )
    extras = (Mask, Slopes, Seed)
    shift = keys - queries if C.bottom_right else 0
    tiles = split_tiles(column - shift, C.keys, queries, rule.right, rule.left, C.has_right, C.has_left, C.rows)
    state = (tl.zeros([C.keys, C.depth], tl.float32), tl.zeros([C.keys, C.width], tl.float32))
    for head in range(kv_head * shape.group, (kv_head + 1) * shape.group):
        operands = (
            matrix(Q, layouts[0], batch, head, first_query, queries),
            matrix(OutGrad, layouts[3], batch, head, first_query, queries),
            Stats + tl.cast(batch * shape.heads + head, tl.int64) * 3 * shape.queries + first_query,
            shape.queries,
        )
        place = find_place(extras, rule, entry, head, shape.heads, queries, keys, C)
        for edge in tl.range(edge_count(tiles), num_stages=1):
            state = _key_step(state, block, operands, edge_tile(tiles, edge) * C.rows, extras, place, rule, True, C)
        for tile in range(tiles[1], tiles[2]):
            state = _key_step(state, block, operands, tile * C.rows, extras, place, rule, False, C)
    store_tile(matrix(KeyGrad, layouts[4], *here), state[0] * rule.scale, column, 0, C.head_dim, C)
    store_tile(matrix(ValueGrad, layouts[5], *here), state[1], column, 0, C.value_dim, C)
