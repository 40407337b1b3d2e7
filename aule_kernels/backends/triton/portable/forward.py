"""The forward kernel: a thread block owns a block of queries, and keeps an online softmax over tiles of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.parts import (
    in_registers,
    load_parts,
    row_magnitudes,
    scale_parts,
    score_parts,
    select_parts,
    store_parts,
    zero_parts,
)
from aule_kernels.backends.triton.blocks.products import cast, lane_sums, product, row_products
from aule_kernels.backends.triton.blocks.scores import (
    LN_2,
    LOG2_E,
    NEG_INF,
    Scoring,
    exp,
    find_scoring,
    keep_factors,
    to_scores,
)
from aule_kernels.backends.triton.blocks.tiles import (
    Matrix,
    edge_count,
    edge_tile,
    find_block,
    find_sequence,
    load_tile,
    per_key,
    per_query,
    split_tiles,
)

# exp2 gives 0 below 2^-126, and a sum that a later tile scales by that must be negligible.
LARGEST_FIXED_SUM = tl.constexpr(2.0**110)
# Under a fixed maximum, scores are not rounded before the subtraction, and others are. Up to here, the weights agree.
LARGEST_FIXED_MAX = tl.constexpr(2.0**12)


class Softmax(NamedTuple):
    """The tiles so far: each row's weighted values and its sum of weights, both relative to `row_max`."""

    out: Any  # in parts
    row_sum: Any
    row_max: Any


class Block(NamedTuple):
    """A thread block's queries, and what they attend to."""

    query: Any  # the tile that stays in registers, in parts
    first_row: Any
    first_column: Any  # of the values
    query_rows: Matrix
    key_rows: Matrix
    value_rows: Matrix
    scale: Any  # in int8, one for each row
    key_scales: Any  # in int8


@triton.jit
def load_query(matrix, first_row, C: tl.constexpr):
    return load_parts(matrix, first_row, 0, C.rows, C.depth, C.depth_tail, C.head_dim, True, C)


@triton.jit
def load_keys(matrix, first_key, EDGE: tl.constexpr, C: tl.constexpr):
    return load_parts(matrix, first_key, 0, C.keys, C.depth, C.depth_tail, C.head_dim, EDGE, C)


@triton.jit
def load_values(matrix, first_key, first_column, EDGE: tl.constexpr, C: tl.constexpr):
    return load_parts(matrix, first_key, first_column, C.keys, C.width, C.width_tail, C.value_dim, EDGE, C)


@triton.jit
def empty_softmax(C: tl.constexpr):
    zeros = tl.zeros([C.rows], tl.float32)
    return Softmax(zero_parts(C.rows, C.width, C.width_tail, tl.float32), zeros, zeros + NEG_INF)


@triton.jit
def kept_if(safe, softmax):
    """The softmax, or an empty one."""
    row_sum, row_max = tl.where(safe, softmax.row_sum, 0.0), tl.where(safe, softmax.row_max, NEG_INF)
    return Softmax(select_parts(safe, softmax.out), row_sum, row_max)


@triton.jit
def _add_chunk(products, block, first_key, chunk, EDGE: tl.constexpr, C: tl.constexpr):
    key = load_tile(block.key_rows, first_key, chunk, C.keys, C.depth, C.head_dim, EDGE, C)
    query = load_tile(block.query_rows, block.first_row, chunk, C.rows, C.depth, C.head_dim, True, C)
    return row_products(query, key, products, C)


@triton.jit
def _first_key(List, tile, C: tl.constexpr):
    if C.list_rows:
        TILES: tl.constexpr = C.key_group // C.keys
        return tl.load(List + 2 + tile // TILES) * C.key_group + tl.cast(tile, tl.int32) % TILES * C.keys
    else:
        return tile * C.keys


@triton.jit
def _products(block, first_key, EDGE: tl.constexpr, C: tl.constexpr):
    """A tile of products, and the scale that makes them scores."""
    key = load_keys(block.key_rows, first_key, EDGE, C)
    products = score_parts(block.query, key, None, C)
    # A head too wide for registers keeps one chunk of its queries there, and rereads the rest from the cache.
    if C.chunks_in_a_loop:
        for chunk in tl.range(C.depth, C.head_dim, C.depth, num_stages=1):
            products = _add_chunk(products, block, first_key, chunk, EDGE, C)
    else:
        for chunk in tl.static_range(C.depth + C.depth_tail, C.head_dim, C.depth):
            products = _add_chunk(products, block, first_key, chunk, EDGE, C)

    scale = block.scale
    if C.int8:
        products, scale = products.to(tl.float32), scale * tl.load(block.key_scales + first_key // C.key_group)
    return products, scale


@triton.jit
def _online_step(softmax, block, first_key, scoring, rule, MASKED: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    products, scale = _products(block, first_key, EDGE, C)
    rows, keys = block.first_row + tl.arange(0, C.rows)[:, None], first_key + tl.arange(0, C.keys)[None, :]
    scores = to_scores(products, scale, rows, keys, scoring, rule, MASKED, EDGE, C)
    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    finite_max = tl.where(row_max == NEG_INF, 0.0, row_max)
    weights, rescale = exp(scores - finite_max[:, None], C), exp(softmax.row_max - finite_max, C)
    row_sum = softmax.row_sum * rescale + tl.sum(weights, 1)
    if C.dropout:
        weights *= keep_factors(rows, keys, scoring, rule)
    value, out = load_values(block.value_rows, first_key, block.first_column, EDGE, C), ()
    weights = cast(weights, value[0].dtype, C)
    for i in tl.static_range(len(value)):
        if weights.dtype == tl.float32:  # the rounding of one long sum would show, so each tile is summed alone
            out = out + (tl.fma(softmax.out[i], rescale[:, None], product(weights, value[i], None, C)),)
        else:
            out = out + (product(weights, value[i], softmax.out[i] * rescale[:, None], C),)
    return Softmax(out, row_sum, row_max)


@triton.jit
def _try_fixed_max(empty, block, List, start, stop, C: tl.constexpr):
    """Take unmasked tiles with the first one's maximum in place of the row's, which needs no rescaling.

    Returns the softmax and the first tile still to do: all of them again, if any row has left the safe range.
    """
    out, row_sums = empty.out, tl.zeros([C.rows, 8], tl.float32)
    products, scale = _products(block, _first_key(List, start, C), False, C)
    row_max = tl.max(products * (scale * LOG2_E), 1)
    for tile in range(start, stop):
        first_key = _first_key(List, tile, C)
        products, scale = _products(block, first_key, False, C)
        weights = tl.exp2(tl.fma(products, scale * LOG2_E, -row_max[:, None]))
        row_sums += lane_sums(weights)
        value, sums = load_values(block.value_rows, first_key, block.first_column, False, C), ()
        for i in tl.static_range(len(value)):
            sums = sums + (product(cast(weights, value[i].dtype, C), value[i], out[i], C),)
        out = sums
    row_sum = tl.sum(row_sums, 1)
    in_range = (row_sum < LARGEST_FIXED_SUM) & (tl.abs(row_max) < LARGEST_FIXED_MAX)
    safe = tl.min((in_range & (row_magnitudes(out) < -NEG_INF)).to(tl.int32)) == 1
    row_max = row_max * LN_2 if C.natural_units else row_max
    return kept_if(safe, Softmax(out, row_sum, row_max)), tl.where(safe, stop, start)


@triton.jit
def find_tiles(block, scoring, rule, C: tl.constexpr):
    position = block.first_row + scoring.shift
    return split_tiles(position, C.rows, scoring.keys, rule.left, rule.right, C.has_left, C.has_right, C.keys)


@triton.jit
def attend_to_edges(softmax, block, tiles, scoring, rule, C: tl.constexpr):
    for edge in tl.range(edge_count(tiles), num_stages=1):
        softmax = _online_step(softmax, block, edge_tile(tiles, edge) * C.keys, scoring, rule, C.masked, True, C)
    return softmax


@triton.jit
def _attend_to_band(softmax, block, scoring, rule, C: tl.constexpr):
    tiles = find_tiles(block, scoring, rule, C)
    start = tiles.inner_start
    if C.fixed_max and start < tiles.inner_stop:
        softmax, start = _try_fixed_max(softmax, block, None, start, tiles.inner_stop, C)
    for step in range(tiles.inner_stop - start):  # from 0: before 3.6, a start that comes from an `if` crashes Triton
        softmax = _online_step(softmax, block, (start + step) * C.keys, scoring, rule, C.masked, False, C)
    return attend_to_edges(softmax, block, tiles, scoring, rule, C)


@triton.jit
def _attend_to_list(softmax, block, List, KeyBias, scoring, rule, C: tl.constexpr):
    """The clear groups, and then the masked ones, under this block's row of the mask or `KeyBias`."""
    masked, stop = tl.load(List) * (C.key_group // C.keys), tl.load(List + 1) * (C.key_group // C.keys)
    start = masked
    if C.fixed_max and start < stop:
        softmax, start = _try_fixed_max(softmax, block, List, start, stop, C)
    for step in range(stop - start):
        softmax = _online_step(softmax, block, _first_key(List, start + step, C), scoring, rule, False, False, C)

    bias = scoring.mask + block.first_row // C.list_rows * rule.mask_layout.row
    for tile in range(masked):
        first_key, row = tile * C.keys, bias
        if KeyBias is not None:
            first_key = _first_key(List, tile, C)
            if first_key >= rule.mask_layout.row:  # a row of the mask covers only the front
                row = KeyBias
        biased = Scoring(scoring.queries, scoring.keys, 0, row, 0.0, 0)
        softmax = _online_step(softmax, block, first_key, biased, rule, True, False, C)
    return softmax


@triton.jit
def load_block(
    inputs,
    layouts,
    sequence,
    head,
    group,
    first_row,
    first_column,
    scale,
    key_scales,
    HELD: tl.constexpr,
    C: tl.constexpr,
):
    query_rows = per_query(inputs.query, layouts.query, sequence, head)
    key_rows = per_key(inputs.key, layouts.key, sequence, head // group)
    value_rows = per_key(inputs.value, layouts.value, sequence, head // group)
    query = load_query(query_rows, first_row, C)
    return Block(
        in_registers(query, C) if HELD else query,
        first_row,
        first_column,
        query_rows,
        key_rows,
        value_rows,
        scale,
        key_scales,
    )


@triton.jit
def _output(softmax):
    return scale_parts(softmax.out, tl.where(softmax.row_sum == 0, 0.0, 1 / softmax.row_sum)[:, None])


@triton.jit
def store_output(out_rows, softmax, block, C: tl.constexpr):
    store_parts(out_rows, _output(softmax), block.first_row, block.first_column, C.value_dim, C)


@triton.jit
def _scatter_output(out_rows, Targets, softmax, rows, C: tl.constexpr):
    out, inside = _output(softmax), rows < out_rows.rows
    Rows = out_rows.base + tl.load(Targets + rows, inside, 0)[:, None] * out_rows.row_stride
    for i in tl.static_range(len(out)):
        columns = tl.arange(0, out[i].shape[1])[None, :] + i * C.width
        narrowed = cast(out[i], Rows.dtype.element_ty, C)
        tl.store(Rows + columns * out_rows.column_stride, narrowed, inside[:, None] & (columns < C.value_dim))


@triton.jit
def attention(inputs, aids, Out, Lse, layouts, shape, rule, C: tl.constexpr):
    SLICES: tl.constexpr = 1 if C.width_tail else (C.value_dim + C.width - 1) // C.width
    entry, head, index = find_block(inputs.query_starts, shape.queries, shape.heads * SLICES, shape.sequences, C.rows)
    head, first_column = head // SLICES, head % SLICES * C.width
    sequence = find_sequence(inputs, entry, shape)
    if index * C.rows >= sequence.queries:
        return
    if C.has_right:
        index = tl.cdiv(sequence.queries, C.rows) - 1 - index  # the longest first
    first_row = index * C.rows
    flat_head, rows = tl.cast(sequence.batch * shape.heads + head, tl.int64), first_row + tl.arange(0, C.rows)

    scale, key_scales = rule.scale, 0
    if C.int8:
        scale *= tl.load(aids.query_scales + flat_head * shape.queries + rows, rows < shape.queries, 0.0)[:, None]
        key_scales = aids.key_scales + flat_head // shape.group * tl.cdiv(shape.keys, C.key_group)
    scoring = find_scoring(inputs, rule, sequence, entry, head, shape.heads, C)
    block = load_block(
        inputs, layouts, sequence, head, shape.group, first_row, first_column, scale, key_scales, True, C
    )

    softmax, out_rows = empty_softmax(C), per_query(Out, layouts.out, sequence, head)
    if aids.lists is not None:
        own_list = flat_head * tl.cdiv(shape.queries, C.list_rows) + first_row // C.list_rows
        List = aids.lists + own_list * (shape.listed + 2)
        KeyBias = aids.key_bias
        if KeyBias is not None:
            KeyBias += flat_head // shape.group * shape.keys
        softmax = _attend_to_list(softmax, block, List, KeyBias, scoring, rule, C)
        _scatter_output(out_rows, aids.out_rows + flat_head * shape.queries, softmax, rows, C)
    else:
        softmax = _attend_to_band(softmax, block, scoring, rule, C)
        store_output(out_rows, softmax, block, C)
    if Lse is not None:
        lse = (softmax.row_max if C.natural_units else softmax.row_max * LN_2) + tl.log(softmax.row_sum)
        tl.store(Lse + flat_head * shape.queries + sequence.first_query + rows, lse, rows < sequence.queries)
