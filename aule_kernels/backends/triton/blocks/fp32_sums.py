"""The accumulators that sum weighted values in fp32. The online one is right for any input."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_values, rows_of
from aule_kernels.backends.triton.blocks.parts import row_magnitudes
from aule_kernels.backends.triton.blocks.products import cast, lane_sums, product
from aule_kernels.backends.triton.blocks.scorers import load_offsets, score
from aule_kernels.backends.triton.blocks.scores import LN_2, LOG2_E, NEG_INF, Scoring, keep_factors, to_scores
from aule_kernels.backends.triton.blocks.softmax import (
    LARGEST_FIXED_MAX,
    LARGEST_FIXED_SUM,
    Softmax,
    empty_softmax,
    kept_if,
    weigh,
)
from aule_kernels.backends.triton.blocks.tiles import TileRange, edge_count, edge_tile
from aule_kernels.backends.triton.blocks.walks import find_tiles, tile_at


@triton.jit
def _step(softmax, scorer, block, tile, scoring, rule, MASKED: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    products, _, scale = score(scorer, block, tile, EDGE, False, C)
    if scorer.key_offsets is not None:
        products, scale = tl.fma(products, scale, load_offsets(scorer, tile, C)), 1.0
    rows, keys = rows_of(block, C)[:, None], tile * C.keys + tl.arange(0, C.keys)[None, :]
    scores = to_scores(products, scale, rows, keys, scoring, rule, MASKED, EDGE, C)
    weights, rescale, row_sum, row_max = weigh(softmax, scores, C.natural_units)
    if C.dropout:
        weights *= keep_factors(rows, keys, scoring, rule)
    value, out = load_values(block.value_rows, tile, block.first_column, EDGE, C), ()
    weights = cast(weights, value[0].dtype, C)
    for i in tl.static_range(len(value)):
        if weights.dtype == tl.float32:  # the rounding of one long sum would show, so each tile is summed alone
            out = out + (tl.fma(softmax.out[i], rescale[:, None], product(weights, value[i], None, C)),)
        else:
            out = out + (product(weights, value[i], softmax.out[i] * rescale[:, None], C),)
    return Softmax(out, row_sum, row_max)


@triton.jit
def attend_online(softmax, scorer, block, walk, start, rule, C: tl.constexpr):
    """From the step `start` on."""
    # From 0: before 3.6, a start that comes from an `if` crashes Triton.
    for step in tl.range(walk.stop - start, num_stages=C.fp32_stages):
        tile = tile_at(walk, start + step, C)
        softmax = _step(softmax, scorer, block, tile, block.scoring, rule, C.walk_masked, False, C)
    return softmax


@triton.jit
def try_fixed_max(scorer, block, walk, C: tl.constexpr):
    """Take unmasked tiles with the first one's maximum in place of the row's, which needs no rescaling.

    Returns the softmax and the first step still to do: all of them again, if any row has left the safe range.
    """
    out, row_sums = empty_softmax(C.rows, C.width, C.width_tail).out, tl.zeros([C.rows, 8], tl.float32)
    scores = score(scorer, block, tile_at(walk, walk.start, C), False, False, C)
    row_max = tl.max(scores.raw * (scores.scale * LOG2_E), 1)
    for step in range(walk.start, walk.stop):
        tile = tile_at(walk, step, C)
        scores = score(scorer, block, tile, False, False, C)
        weights = tl.exp2(tl.fma(scores.raw, scores.scale * LOG2_E, -row_max[:, None]))
        row_sums += lane_sums(weights)
        value, sums = load_values(block.value_rows, tile, block.first_column, False, C), ()
        for i in tl.static_range(len(value)):
            sums = sums + (product(cast(weights, value[i].dtype, C), value[i], out[i], C),)
        out = sums
    row_sum = tl.sum(row_sums, 1)
    in_range = (row_sum < LARGEST_FIXED_SUM) & (tl.abs(row_max) < LARGEST_FIXED_MAX)
    safe = tl.min((in_range & (row_magnitudes(out) < -NEG_INF)).to(tl.int32)) == 1
    row_max = row_max * LN_2 if C.natural_units else row_max
    return kept_if(safe, Softmax(out, row_sum, row_max)), tl.where(safe, walk.stop, walk.start)


@triton.jit
def _attend_to_edges(softmax, scorer, block, walk, with_inner, rule, C: tl.constexpr):
    tiles, count = find_tiles(block, rule, C), walk.rest
    if with_inner is not None:
        inner_stop = tl.where(with_inner, tiles.inner_start, tiles.inner_stop)
        tiles = TileRange(tiles.start, tiles.inner_start, inner_stop, tiles.stop)
        count = edge_count(tiles)
    for edge in tl.range(count, num_stages=1):
        softmax = _step(softmax, scorer, block, edge_tile(tiles, edge), block.scoring, rule, C.masked, True, C)
    return softmax


@triton.jit
def _attend_to_summaries(softmax, scorer, block, walk, KeyBias, key_head, rule, C: tl.constexpr):
    """The start of a sparse list: the front under this block's row of the mask, then any groups under `KeyBias`."""
    bias = block.scoring.mask + block.first_row // C.list_rows * rule.mask_layout.row
    for step in tl.range(walk.rest, num_stages=C.fp32_stages):
        tile, row = step, bias
        if KeyBias is not None:
            tile = tile_at(walk, step, C)
            if tile * C.keys >= rule.mask_layout.row:
                row = KeyBias + key_head * block.scoring.keys
        biased = Scoring(block.scoring.queries, block.scoring.keys, 0, row, 0.0, 0)
        softmax = _step(softmax, scorer, block, tile, biased, rule, True, False, C)
    return softmax


@triton.jit
def attend_to_rest(softmax, scorer, block, walk, KeyBias, key_head, rule, with_walk, C: tl.constexpr):
    """The tiles that the walk leaves out. `with_walk` is None, or says that another accumulator has failed on it."""
    if C.list_rows:
        if with_walk is not None:
            softmax = attend_online(softmax, scorer, block, walk, tl.where(with_walk, walk.start, walk.stop), rule, C)
        if C.sparse:
            softmax = _attend_to_summaries(softmax, scorer, block, walk, KeyBias, key_head, rule, C)
        else:
            for step in tl.range(walk.rest, num_stages=C.fp32_stages):
                softmax = _step(softmax, scorer, block, tile_at(walk, step, C), block.scoring, rule, True, True, C)
    else:
        softmax = _attend_to_edges(softmax, scorer, block, walk, with_walk, rule, C)
    return softmax
