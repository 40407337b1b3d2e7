"""How a tile of keys is scored: by 16-bit or fp32 products, by products that are summed in fp16, or in int8."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_keys, rows_of
from aule_kernels.backends.triton.blocks.numbers import INTEGER_ZERO, INTEGER_ZERO_BITS
from aule_kernels.backends.triton.blocks.parts import score_parts
from aule_kernels.backends.triton.blocks.products import row_products
from aule_kernels.backends.triton.blocks.scores import LOG2_E, NEG_INF, in_band, load_mask
from aule_kernels.backends.triton.blocks.tiles import Matrix, load_tile


class Scorer(NamedTuple):
    """A block's queries and keys, in the dtype that they are multiplied in."""

    query: Any  # the tile that stays in registers, in parts
    key_rows: Matrix
    scale: Any  # one for each row, or one for all
    key_scales: Any  # in int8, one for each `scaled_keys` keys
    key_offsets: Any  # what centring the queries took from each key's scores, or None


class Scores(NamedTuple):
    """A score is (raw - zero) * scale. Kept apart, they fold into the one multiply-add before exp2."""

    raw: Any
    zero: Any
    scale: Any


@triton.jit
def _add_chunk(products, scorer, block, tile, chunk, EDGE: tl.constexpr, C: tl.constexpr):
    key = load_tile(scorer.key_rows, tile * C.keys, chunk, C.keys, C.depth, C.head_dim, EDGE, C)
    query = load_tile(block.query_rows, block.first_row, chunk, C.rows, C.depth, C.head_dim, True, C)
    return row_products(query, key, products, C)


@triton.jit
def score(scorer, block, tile, EDGE: tl.constexpr, ABOVE_ZERO: tl.constexpr, C: tl.constexpr):
    """With ABOVE_ZERO, int8 products need no conversion. The caller must then bound the rounding of zero * scale."""
    key = load_keys(scorer.key_rows, tile, EDGE, C)
    if key[0].dtype == tl.int8:
        sums = score_parts(scorer.query, key, tl.full([C.rows, C.keys], INTEGER_ZERO_BITS * ABOVE_ZERO, tl.int32), C)
        scale = scorer.scale * tl.load(scorer.key_scales + tile // (C.scaled_keys // C.keys))
        return Scores(sums.to(tl.float32, bitcast=ABOVE_ZERO), INTEGER_ZERO * ABOVE_ZERO, scale)
    else:
        products = score_parts(scorer.query, key, None, C)
        # A head too wide for registers keeps one chunk of its queries there, and rereads the rest from the cache.
        if C.chunks_in_a_loop:
            for chunk in tl.range(C.depth, C.head_dim, C.depth, num_stages=1):
                products = _add_chunk(products, scorer, block, tile, chunk, EDGE, C)
        else:
            for chunk in tl.static_range(C.depth + C.depth_tail, C.head_dim, C.depth):
                products = _add_chunk(products, scorer, block, tile, chunk, EDGE, C)
        return Scores(products, 0.0, scorer.scale)


@triton.jit
def _masked(scores, block, tile, rule, MASKED: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    rows, keys = rows_of(block, C)[:, None], tile * C.keys + tl.arange(0, C.keys)[None, :]
    if MASKED:
        mask = load_mask(rows, keys, block.scoring, rule, EDGE, C)
        if C.additive:
            scores += (mask.to(tl.float32) * LOG2_E).to(scores.dtype)
        else:
            scores = tl.where(mask != 0, scores, tl.full([], NEG_INF, scores.dtype))
    if EDGE and (C.has_left or C.has_right):
        scores = tl.where(in_band(rows, keys, block.scoring, rule, C), scores, NEG_INF)
    return scores


@triton.jit
def fp16_scores(scorer, block, tile, start, rule, C: tl.constexpr):
    """In base 2, plus `start`, which has a number for each row."""
    key = load_keys(scorer.key_rows, tile, False, C)
    scores = tl.broadcast_to(start[:, None], [C.rows, C.keys])
    for i in tl.static_range(len(key)):
        scores = tl.dot(scorer.query[i], key[i].T, scores, out_dtype=tl.float16)
    return _masked(scores, block, tile, rule, C.walk_masked, False, C)


@triton.jit
def load_offsets(scorer, tile, C: tl.constexpr):
    return tl.load(scorer.key_offsets + tile * C.keys + tl.arange(0, C.keys))[None, :]


@triton.jit
def wide_scores(
    scorer, block, tile, rule, OFFSETS: tl.constexpr, MASKED: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr
):
    """In base 2. An EDGE is a whole tile too, whose keys past the end have an offset of -inf."""
    scores = score(scorer, block, tile, False, True, C)
    if OFFSETS or (MASKED or EDGE):
        offsets = load_offsets(scorer, tile, C) if OFFSETS else 0.0
        whole = tl.fma(scores.raw - scores.zero, scores.scale[:, None], offsets)
        return Scores(_masked(whole, block, tile, rule, MASKED, EDGE, C), 0.0, tl.full([C.rows], 1.0, tl.float32))
    else:
        return scores


@triton.jit
def tile_max(scores):
    return (tl.max(scores.raw, 1) - scores.zero) * scores.scale


@triton.jit
def weights_of(scores, row_max):
    offset = tl.fma(-scores.zero, scores.scale, -row_max)
    return tl.exp2(tl.fma(scores.raw, scores.scale[:, None], offset[:, None]))
