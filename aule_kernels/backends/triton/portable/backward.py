"""The backward kernels. One owns blocks of queries and the other blocks of keys.

Each rebuilds the weights from the LSE. That is two more products than sharing them would take, but no
atomics: gradients are the same on every run.

The first leaves three planes of `Stats` for each head, with a number for each row: its LSE, its delta
(out . out_grad, which the softmax's gradient subtracts), and 1 over the sum of its rebuilt weights.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import cast, product, row_products
from aule_kernels.backends.triton.blocks.scores import (
    LOG2_E,
    NEG_INF,
    exp,
    find_scoring,
    keep_factors,
    tanh,
    to_scores,
)
from aule_kernels.backends.triton.blocks.tiles import (
    Matrix,
    edge_count,
    edge_tile,
    find_block,
    find_longest_block,
    find_sequence,
    load_tile,
    per_key,
    per_query,
    split_tiles,
    store_tile,
)


class RowStats(NamedTuple):
    lse: Any
    delta: Any


class TileGradients(NamedTuple):
    weights: Any
    kept_weights: Any  # after dropout
    score_grads: Any
    product_grads: Any  # still to be multiplied by the scale


class QueryBlock(NamedTuple):
    """What a thread block of `query_gradient` holds, and what it walks over."""

    query: Any
    out_grad: Any
    first_row: Any
    key_rows: Matrix
    value_rows: Matrix


class KeyBlock(NamedTuple):
    """What a thread block of `key_gradient` holds."""

    key: Any
    value: Any
    keys: Any  # their positions, as a column


class QueryHead(NamedTuple):
    """What it walks over, for each head that shares its keys."""

    query_rows: Matrix
    out_grad_rows: Matrix
    stats: Any
    plane_stride: Any


class KeyGradients(NamedTuple):
    key: Any
    value: Any


@triton.jit
def _differentiate(products, weight_grads, rows, keys, stats, scoring, rule, EDGE: tl.constexpr, C: tl.constexpr):
    weights = exp(
        to_scores(products, rule.scale, rows, keys, scoring, rule, C.masked, EDGE, C) - stats.lse, C.natural_units
    )
    kept_weights = weights
    if C.dropout:
        keep = keep_factors(rows, keys, scoring, rule)
        kept_weights, weight_grads = weights * keep, weight_grads * keep
    score_grads = weights * (weight_grads - stats.delta)
    product_grads = score_grads
    if C.softcap:
        capped = tanh(products * (rule.scale / rule.softcap))
        product_grads = score_grads * (1 - capped * capped)
    return TileGradients(weights, kept_weights, score_grads, product_grads)


@triton.jit
def _query_step(
    sums, row_sum, block, stats, first_key, scoring, rule, REFINING: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr
):
    key = load_tile(block.key_rows, first_key, 0, C.keys, C.depth, C.head_dim, EDGE, C)
    value = load_tile(block.value_rows, first_key, 0, C.keys, C.width, C.value_dim, EDGE, C)
    products, weight_grads = row_products(block.query, key, None, C), row_products(block.out_grad, value, None, C)
    rows, keys = block.first_row + tl.arange(0, C.rows)[:, None], first_key + tl.arange(0, C.keys)[None, :]
    tile = _differentiate(products, weight_grads, rows, keys, stats, scoring, rule, EDGE, C)
    if REFINING:
        sums += tl.sum(tile.score_grads, 1)
    else:
        sums = product(cast(tile.product_grads, key.dtype, C), key, sums, C)
    return sums, row_sum + tl.sum(tile.weights, 1)


@triton.jit
def _sum_over_keys(block, stats, scoring, rule, REFINING: tl.constexpr, C: tl.constexpr):
    """The queries' gradient or, if REFINING, each row's sum of its scores' gradient. And 1 over its sum of weights."""
    position = block.first_row + scoring.shift
    tiles = split_tiles(position, C.rows, scoring.keys, rule.left, rule.right, C.has_left, C.has_right, C.keys)
    row_sum = tl.zeros([C.rows], tl.float32)
    sums = row_sum if REFINING else tl.zeros([C.rows, C.depth], tl.float32)
    for tile in range(tiles.inner_start, tiles.inner_stop):
        sums, row_sum = _query_step(sums, row_sum, block, stats, tile * C.keys, scoring, rule, REFINING, False, C)
    for edge in tl.range(edge_count(tiles), num_stages=1):
        first_key = edge_tile(tiles, edge) * C.keys
        sums, row_sum = _query_step(sums, row_sum, block, stats, first_key, scoring, rule, REFINING, True, C)
    return sums, tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def query_gradient(inputs, upstream, Stats, QueryGrad, layouts, shape, rule, C: tl.constexpr):
    entry, head, index = find_block(inputs.query_starts, shape.queries, shape.heads, shape.sequences, C.rows)
    sequence = find_sequence(inputs, entry, shape)
    if index * C.rows >= sequence.queries:
        return
    if C.has_right:
        index = tl.cdiv(sequence.queries, C.rows) - 1 - index  # the longest first
    first_row = index * C.rows
    query_rows = per_query(inputs.query, layouts.query, sequence, head)
    out_rows = per_query(upstream.out, layouts.out, sequence, head)
    out_grad_rows = per_query(upstream.out_grad, layouts.out, sequence, head)
    query = load_tile(query_rows, first_row, 0, C.rows, C.depth, C.head_dim, True, C)
    out = load_tile(out_rows, first_row, 0, C.rows, C.width, C.value_dim, True, C)
    out_grad = load_tile(out_grad_rows, first_row, 0, C.rows, C.width, C.value_dim, True, C)

    rows = first_row + tl.arange(0, C.rows)
    inside = rows < sequence.queries
    flat_head = tl.cast(sequence.batch * shape.heads + head, tl.int64)
    flat_rows = flat_head * shape.queries + sequence.first_query + rows
    lse = tl.load(upstream.lse + flat_rows, inside, other=NEG_INF)
    lse = tl.where(lse == NEG_INF, -NEG_INF, lse if C.natural_units else lse * LOG2_E)  # no keys, no weights

    key_rows = per_key(inputs.key, layouts.key, sequence, head // shape.group)
    value_rows = per_key(inputs.value, layouts.value, sequence, head // shape.group)
    block = QueryBlock(query, out_grad, first_row, key_rows, value_rows)
    scoring = find_scoring(inputs, rule, sequence, entry, head, shape.heads, C)

    delta = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    if C.refine_delta:  # a row of the scores' gradient sums to 0, and anything else is the error in its delta
        error, correction = _sum_over_keys(block, RowStats(lse[:, None], delta[:, None]), scoring, rule, True, C)
        delta += error * correction
    if upstream.lse_grad is not None:
        delta -= tl.load(upstream.lse_grad + flat_rows, inside, other=0.0)
    OwnStats = Stats + flat_head * 3 * shape.queries + sequence.first_query + rows
    tl.store(OwnStats, lse, inside)
    tl.store(OwnStats + shape.queries, delta, inside)

    query_grad, correction = _sum_over_keys(block, RowStats(lse[:, None], delta[:, None]), scoring, rule, False, C)
    if C.renormalise:
        tl.store(OwnStats + 2 * shape.queries, correction, inside)
        query_grad *= correction[:, None]
    query_grad_rows = per_query(QueryGrad, layouts.query_grad, sequence, head)
    store_tile(query_grad_rows, query_grad * rule.scale, first_row, 0, C.head_dim, C)


@triton.jit
def _load_stat(head, PLANE: tl.constexpr, rows, OTHER: tl.constexpr, EDGE: tl.constexpr):
    pointers = head.stats + PLANE * head.plane_stride + rows
    return (tl.load(pointers, rows < head.query_rows.rows, other=OTHER) if EDGE else tl.load(pointers))[None, :]


@triton.jit
def _key_step(gradients, block, head, first_row, scoring, rule, EDGE: tl.constexpr, C: tl.constexpr):
    """Tiles are transposed here, keys by queries, so that they feed the next products from registers."""
    query = load_tile(head.query_rows, first_row, 0, C.rows, C.depth, C.head_dim, EDGE, C)
    out_grad = load_tile(head.out_grad_rows, first_row, 0, C.rows, C.width, C.value_dim, EDGE, C)
    rows = first_row + tl.arange(0, C.rows)
    stats = RowStats(_load_stat(head, 0, rows, -NEG_INF, EDGE), _load_stat(head, 1, rows, 0.0, EDGE))
    products, weight_grads = row_products(block.key, query, None, C), row_products(block.value, out_grad, None, C)
    tile = _differentiate(products, weight_grads, rows[None, :], block.keys, stats, scoring, rule, EDGE, C)
    weights, product_grads = tile.kept_weights, tile.product_grads
    if C.renormalise:
        correction = _load_stat(head, 2, rows, 0.0, EDGE)
        weights, product_grads = weights * correction, product_grads * correction
    value_grad = product(cast(weights, query.dtype, C), out_grad, gradients.value, C)
    return KeyGradients(product(cast(product_grads, query.dtype, C), query, gradients.key, C), value_grad)


@triton.jit
def key_gradient(inputs, OutGrad, Stats, KeyGrad, ValueGrad, layouts, shape, rule, C: tl.constexpr):
    kv_heads = shape.heads // shape.group
    if inputs.key_starts is None and C.has_right and not C.has_left:
        entry, kv_head, index = find_longest_block(shape.keys, kv_heads, C.keys)
    else:
        entry, kv_head, index = find_block(inputs.key_starts, shape.keys, kv_heads, shape.sequences, C.keys)
    sequence = find_sequence(inputs, entry, shape)
    first_key = index * C.keys
    if first_key >= sequence.keys:
        return
    key_rows = per_key(inputs.key, layouts.key, sequence, kv_head)
    value_rows = per_key(inputs.value, layouts.value, sequence, kv_head)
    block = KeyBlock(
        load_tile(key_rows, first_key, 0, C.keys, C.depth, C.head_dim, True, C),
        load_tile(value_rows, first_key, 0, C.keys, C.width, C.value_dim, True, C),
        # Keys past the end repeat the last one's mask. Their gradients are never stored.
        tl.minimum(first_key + tl.arange(0, C.keys), sequence.keys - 1)[:, None],
    )
    position = first_key - (sequence.keys - sequence.queries if C.bottom_right else 0)
    tiles = split_tiles(position, C.keys, sequence.queries, rule.right, rule.left, C.has_right, C.has_left, C.rows)
    gradients = KeyGradients(tl.zeros([C.keys, C.depth], tl.float32), tl.zeros([C.keys, C.width], tl.float32))
    for query_head in range(kv_head * shape.group, (kv_head + 1) * shape.group):
        flat_head = tl.cast(sequence.batch * shape.heads + query_head, tl.int64)
        head = QueryHead(
            per_query(inputs.query, layouts.query, sequence, query_head),
            per_query(OutGrad, layouts.out, sequence, query_head),
            Stats + flat_head * 3 * shape.queries + sequence.first_query,
            shape.queries,
        )
        scoring = find_scoring(inputs, rule, sequence, entry, query_head, shape.heads, C)
        for edge in tl.range(edge_count(tiles), num_stages=1):
            gradients = _key_step(gradients, block, head, edge_tile(tiles, edge) * C.rows, scoring, rule, True, C)
        for tile in range(tiles.inner_start, tiles.inner_stop):
            gradients = _key_step(gradients, block, head, tile * C.rows, scoring, rule, False, C)
    key_grad_rows = per_key(KeyGrad, layouts.key_grad, sequence, kv_head)
    value_grad_rows = per_key(ValueGrad, layouts.value_grad, sequence, kv_head)
    store_tile(key_grad_rows, gradients.key * rule.scale, first_key, 0, C.head_dim, C)
    store_tile(value_grad_rows, gradients.value, first_key, 0, C.value_dim, C)
