"""The fixed-maximum softmax, with each tile's weights brought into range on their own.

The matrix units sum one tile in fp16 or int32, and that joins the fp32 sums with a factor for each row. fp32 has the
range for the factor, so nothing is ever rescaled, and a tile of small weights keeps all its bits.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import math

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_values
from aule_kernels.backends.triton.blocks.numbers import rounded_bits
from aule_kernels.backends.triton.blocks.parts import zero_parts
from aule_kernels.backends.triton.blocks.products import lane_sums
from aule_kernels.backends.triton.blocks.scorers import score, tile_max, weights_of, wide_scores
from aule_kernels.backends.triton.blocks.softmax import Softmax, finite
from aule_kernels.backends.triton.blocks.walks import tile_at

# A tile's fp16 weights sum to this: enough that the smallest values keep their bits, and values up to 8,000 fit.
TILE_SUM = tl.constexpr(8.0)
LEAST_TILE_SUM = tl.constexpr(2.0**-120)

LOG2_TOP_WEIGHT = tl.constexpr(math.log2(126))  # in int8: one short of the limit, for the rounding in `weights_of`
# Read as a float, an integer n from 0 to 2^24 is n * 2^-149. So a tile's sums start from a bias that keeps them
# positive, and go into the multiply-add with no conversion. The bias comes off at the end.
BIAS_PER_KEY = tl.constexpr(2**14)
FACTOR_SHIFT = tl.constexpr(2.0**49)
REMAINING_SHIFT = tl.constexpr(2.0**100)


@triton.jit
def _fixed_max(scorer, block, walk, C: tl.constexpr):
    """The first tile's maximum, to stand for the row's. It ignores the mask, which may hide a row's part of it."""
    return tile_max(score(scorer, block, tile_at(walk, walk.start, C), False, True, C))


@triton.jit
def attend_in_fp16(scorer, block, walk, rule, C: tl.constexpr):
    out, row_sum = zero_parts(C.rows, C.width, C.width_tail, tl.float32), tl.zeros([C.rows], tl.float32)
    row_max = _fixed_max(scorer, block, walk, C)
    for step in range(walk.start, walk.stop):
        tile = tile_at(walk, step, C)
        weights = weights_of(wide_scores(scorer, block, tile, rule, C), row_max)
        tile_sum = tl.sum(weights, 1)
        factor = tl.maximum(tile_sum, LEAST_TILE_SUM)[:, None] * (1 / TILE_SUM)
        root = tl.rsqrt(factor)  # one instruction, where a division takes six
        halves = (weights * (root * root)).to(tl.float16)
        row_sum += tile_sum
        value, sums = load_values(block.value_rows, tile, 0, False, C), ()
        for i in tl.static_range(len(value)):
            sums = sums + (tl.fma(tl.dot(halves, value[i], out_dtype=tl.float16).to(tl.float32), factor, out[i]),)
        out = sums
    return Softmax(out, row_sum, row_max)


@triton.jit
def _in_operand_order(weights):
    """See `operand_position`. No weight leaves its lane."""
    ROWS: tl.constexpr = weights.shape[0]
    KEYS: tl.constexpr = weights.shape[1]
    return weights.reshape(ROWS, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)


@triton.jit
def attend_in_int8(scorer, block, Values, ValueScales, walk, rule, C: tl.constexpr):
    BIAS: tl.constexpr = BIAS_PER_KEY * C.keys
    SUMS: tl.constexpr = 8 if C.ptx else 1  # for each row. Triton 3.6 has no Radeon matrix layout of 8 columns
    out, row_sums = zero_parts(C.rows, C.width, C.width_tail, tl.float32), tl.zeros([C.rows, SUMS], tl.float32)
    row_max, biases = _fixed_max(scorer, block, walk, C), tl.zeros([C.rows, 1], tl.float32)
    for step in range(walk.start, walk.stop):
        tile = tile_at(walk, step, C)
        scores = wide_scores(scorer, block, tile, rule, C)
        own_max = tile_max(scores) - LOG2_TOP_WEIGHT
        factor = tl.exp2(own_max - row_max)[:, None]
        bits = rounded_bits(weights_of(scores, finite(own_max) if C.walk_masked else own_max))
        tile_sums = lane_sums(bits) if C.ptx else tl.sum(bits, 1, keep_dims=True)
        row_sums = tl.fma((tile_sums & 0xFFFF).to(tl.float32), factor, row_sums)
        weights = _in_operand_order(bits.to(tl.int8)) if C.ptx else bits.to(tl.int8)

        factor, sums = factor * (tl.load(ValueScales + tile) * FACTOR_SHIFT), ()
        biases = tl.fma(factor, tl.full([], BIAS, tl.int32).to(tl.float32, bitcast=True), biases)
        Tile = Values + tl.cast(tile, tl.int64) * (C.value_pitch * C.keys)
        for i in tl.static_range(len(out)):
            columns = tl.arange(0, out[i].shape[1]) + i * C.width
            value = tl.load(Tile + (columns[:, None] * C.keys + tl.arange(0, C.keys)[None, :]))
            biased = tl.dot(weights, value.T, tl.full(out[i].shape, BIAS, tl.int32), out_dtype=tl.int32)
            sums = sums + (tl.fma(biased.to(tl.float32, bitcast=True), factor, out[i]),)
        out = sums

    unbiased = ()
    for i in tl.static_range(len(out)):
        unbiased = unbiased + ((out[i] - biases) * REMAINING_SHIFT,)
    return Softmax(unbiased, tl.sum(row_sums, 1), row_max)
