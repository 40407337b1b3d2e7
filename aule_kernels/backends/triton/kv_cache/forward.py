"""Decoding is bound by reading the cache, so each key is read once, and by as many thread blocks as the card holds.

A block's rows are all the query heads that share one key head. A sequence's key tiles are split among several blocks,
by its true length, and `merge` joins their results.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import cast, product, row_products
from aule_kernels.backends.triton.blocks.scores import NEG_INF, Scoring, to_scores
from aule_kernels.backends.triton.blocks.softmax import (
    Softmax,
    empty_softmax,
    finite,
    lse_of,
    output_of,
    reciprocal,
    weigh,
)
from aule_kernels.backends.triton.blocks.tiles import split_tiles
from aule_kernels.backends.triton.kv_cache.pages import (
    find_places,
    find_span,
    in_head,
    load_rotated,
    load_rows,
    row_starts,
)

MAX_SPLITS = tl.constexpr(64)


@triton.jit
def attention(
    call, Out, Lse, SplitOut, SplitLse, q_layout, k_cache_layout, v_cache_layout, shape, rule, C: tl.constexpr
):
    # Key heads come first: their rows lie side by side in a page.
    kv_head, index = tl.program_id(0) % shape.kv_heads, tl.program_id(0) // shape.kv_heads
    row_blocks = tl.cdiv(shape.queries * shape.group, C.rows)
    first_row, index = index % row_blocks * C.rows, index // row_blocks
    split, entry = index % shape.splits, index // shape.splits
    rows = first_row + tl.arange(0, C.rows)
    queries, heads = rows // shape.group, kv_head * shape.group + rows % shape.group
    is_row = queries < shape.queries

    span = find_span(call, shape, entry)
    positions = span.first_new + (queries if C.queries_advance else queries * 0)
    query_starts = row_starts(call.q, q_layout, entry, queries, heads)
    query = load_rotated(query_starts, q_layout, is_row, call, shape, positions, C)
    slopes = 0.0
    if C.alibi:
        slope_offsets = entry * rule.slope_entry_stride + heads * rule.slope_head_stride
        slopes = tl.load(call.alibi_slopes + slope_offsets)[:, None]
    length = span.stop - span.start
    scoring = Scoring(shape.queries, length, length - shape.queries, 0, slopes, 0)

    first_position = first_row // shape.group + scoring.shift
    tiles = split_tiles(first_position, C.rows, length, rule.left, rule.right, C.has_left, C.has_right, C.keys)
    share = tl.cdiv(tiles.stop - tiles.start, shape.splits)
    first_tile = tiles.start + split * share

    softmax = empty_softmax(C.rows, C.depth)
    for step in range(tl.minimum(share, tiles.stop - first_tile)):
        keys = (first_tile + step) * C.keys + tl.arange(0, C.keys)
        places = find_places(call, shape, span, span.start + keys, C)
        key_starts = row_starts(call.k_cache, k_cache_layout, places.page, places.row, kv_head)
        value_starts = row_starts(call.v_cache, v_cache_layout, places.page, places.row, kv_head)
        products = row_products(query, load_rows(key_starts, k_cache_layout, places.exists, C), None, C)
        scores = to_scores(products, rule.scale, queries[:, None], keys[None, :], scoring, rule, False, True, C)
        scores = tl.where(places.exists[None, :], scores, NEG_INF)

        weights, rescale, row_sum, row_max = weigh(softmax, scores, C.natural_units)
        value = load_rows(value_starts, v_cache_layout, places.exists, C)
        softmax = Softmax(
            (product(cast(weights, value.dtype, C), value, softmax.out[0] * rescale[:, None], C),), row_sum, row_max
        )

    out, lse = output_of(softmax)[0], lse_of(softmax, C.natural_units)
    out_rows = (tl.cast(entry, tl.int64) * shape.queries + queries) * (shape.kv_heads * shape.group) + heads
    columns = tl.arange(0, C.depth)[None, :]
    if shape.splits == 1:
        tl.store(Out + out_rows[:, None] * C.head_dim + columns, cast(out, query.dtype, C), in_head(is_row, C))
        if Lse is not None:
            tl.store(Lse + out_rows, lse, is_row)
    else:
        split_rows = out_rows * shape.splits + split
        tl.store(SplitOut + split_rows[:, None] * C.head_dim + columns, out, in_head(is_row, C))
        tl.store(SplitLse + split_rows, lse, is_row)


@triton.jit
def merge(Out, Lse, SplitOut, SplitLse, splits, C: tl.constexpr):
    """A thread block takes one row of the output: the mean of its splits, weighted by their sums."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, C.depth)
    split_rows, is_split = row * splits + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < splits
    lses = tl.load(SplitLse + split_rows, is_split, other=NEG_INF)
    outs = tl.load(SplitOut + split_rows[:, None] * C.head_dim + columns[None, :], in_head(is_split, C), other=0)
    largest = tl.max(lses, 0)
    weights = tl.exp(lses - finite(largest))
    total = tl.sum(weights, 0)
    out = tl.sum(outs * (weights * reciprocal(total))[:, None], 0)
    tl.store(Out + row * C.head_dim + columns, cast(out, Out.dtype.element_ty, C), columns < C.head_dim)
    if Lse is not None:
        tl.store(Lse + row, largest + tl.log(total))
