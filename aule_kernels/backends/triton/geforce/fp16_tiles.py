"""The accumulator for fp16 inputs, as they are given: the matrix units sum one tile in fp16, under a fixed maximum.

A tile's weights are brought into range on their own, and its sums join the fp32 ones with a factor for each row.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, load_values
from aule_kernels.backends.triton.blocks.parts import in_registers, zero_parts
from aule_kernels.backends.triton.blocks.scorers import Scorer, tile_max, weights_of, wide_scores
from aule_kernels.backends.triton.blocks.scores import LOG2_E
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax
from aule_kernels.backends.triton.blocks.walks import tile_at
from aule_kernels.backends.triton.geforce.attempt import Attempt, stayed_in_range

# A tile's fp16 weights sum to this: enough that the smallest values keep their bits, and values up to 8,000 fit.
TILE_SUM = tl.constexpr(8.0)
LEAST_TILE_SUM = tl.constexpr(2.0**-120)


@triton.jit
def attempt(block, walk, converted, Frame, rule, C: tl.constexpr):
    scales = tl.full([C.rows], LOG2_E, tl.float32) * rule.scale
    scorer = Scorer(in_registers(load_query(block, C), C), block.key_rows, scales, 0, None)
    out, row_sum = zero_parts(C.rows, C.width, C.width_tail, tl.float32), tl.zeros([C.rows], tl.float32)
    # The first tile's maximum stands for the row's. It ignores the mask, which may hide a row's part of that tile.
    row_max = tile_max(wide_scores(scorer, block, tile_at(walk, walk.start, C), rule, False, False, False, C))
    for step in range(walk.start, walk.stop):
        tile = tile_at(walk, step, C)
        weights = weights_of(wide_scores(scorer, block, tile, rule, False, C.walk_masked, False, C), row_max)
        tile_sum = tl.sum(weights, 1)
        factor = tl.maximum(tile_sum, LEAST_TILE_SUM)[:, None] * (1 / TILE_SUM)
        root = tl.rsqrt(factor)  # one instruction, where a division takes six
        halves = (weights * (root * root)).to(tl.float16)
        row_sum += tile_sum
        value, sums = load_values(block.value_rows, tile, 0, False, C), ()
        for i in tl.static_range(len(value)):
            sums = sums + (tl.fma(tl.dot(halves, value[i], out_dtype=tl.float16).to(tl.float32), factor, out[i]),)
        out = sums
    softmax = Softmax(out, row_sum, row_max)
    return Attempt(softmax, stayed_in_range(softmax, block, LARGEST_FIXED_MAX, C), False)
