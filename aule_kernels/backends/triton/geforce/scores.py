"""A tile's scores, in base 2, from products that are summed in fp16, fp32 or int32."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.numbers import INTEGER_ZERO, INTEGER_ZERO_BITS
from aule_kernels.backends.triton.blocks.parts import score_parts
from aule_kernels.backends.triton.blocks.scores import LOG2_E, NEG_INF, Scoring, load_mask
from aule_kernels.backends.triton.blocks.tiles import Matrix
from aule_kernels.backends.triton.portable.forward import load_keys


class Scorer(NamedTuple):
    """A block of queries and its keys, in the dtype that they are multiplied in."""

    query: Any  # in parts
    key_rows: Matrix
    scale: Any  # for each row
    key_scales: Any  # in int8, for each tile
    first_row: Any
    scoring: Scoring


class Scores(NamedTuple):
    """A score is (raw - zero) * scale. Kept apart, they fold into the one multiply-add before exp2."""

    raw: Any
    zero: Any
    scale: Any


@triton.jit
def _masked(scores, scorer, tile, rule, C: tl.constexpr):
    rows, keys = scorer.first_row + tl.arange(0, C.rows)[:, None], tile * C.keys + tl.arange(0, C.keys)[None, :]
    mask = load_mask(rows, keys, scorer.scoring, rule, False, C)
    if C.additive:
        return scores + (mask.to(tl.float32) * LOG2_E).to(scores.dtype)
    else:
        return tl.where(mask != 0, scores, tl.full([], NEG_INF, scores.dtype))


@triton.jit
def fp16_scores(scorer, tile, start, rule, C: tl.constexpr):
    """Plus `start`, which has a number for each row."""
    key = load_keys(scorer.key_rows, tile * C.keys, False, C)
    scores = tl.broadcast_to(start[:, None], [C.rows, C.keys])
    for i in tl.static_range(len(key)):
        scores = tl.dot(scorer.query[i], key[i].T, scores, out_dtype=tl.float16)
    return _masked(scores, scorer, tile, rule, C) if C.masked else scores


@triton.jit
def wide_scores(scorer, tile, rule, MASKED: tl.constexpr, C: tl.constexpr):
    key = load_keys(scorer.key_rows, tile * C.keys, False, C)
    if C.int8_scores:
        sums = score_parts(scorer.query, key, tl.full([C.rows, C.keys], INTEGER_ZERO_BITS, tl.int32), C)
        raw, zero, scale = (
            sums.to(tl.float32, bitcast=True),
            INTEGER_ZERO,
            scorer.scale * tl.load(scorer.key_scales + tile),
        )
    else:
        raw, zero, scale = score_parts(scorer.query, key, None, C), 0.0, scorer.scale
    if MASKED:
        return Scores(
            _masked((raw - zero) * scale[:, None], scorer, tile, rule, C), 0.0, tl.full([C.rows], 1.0, tl.float32)
        )
    else:
        return Scores(raw, zero, scale)


@triton.jit
def tile_max(scores):
    return (tl.max(scores.raw, 1) - scores.zero) * scores.scale


@triton.jit
def weights_of(scores, row_max):
    offset = tl.fma(-scores.zero, scores.scale, -row_max)
    return tl.exp2(tl.fma(scores.raw, scores.scale[:, None], offset[:, None]))


@triton.jit
def fixed_max(scorer, tile, rule, C: tl.constexpr):
    """One tile's maximum, to stand for the row's. It ignores the mask, which may hide that whole tile."""
    return tile_max(wide_scores(scorer, tile, rule, False, C))
