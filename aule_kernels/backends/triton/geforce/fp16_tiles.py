"""The accumulator for fp16 inputs, as they are given: the matrix units sum one tile in fp16, under a fixed maximum.

A tile's weights are brought into range on their own, and its sums join the fp32 ones with a factor for each row.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, load_values
from aule_kernels.backends.triton.blocks.parts import in_registers, zero_parts
from aule_kernels.backends.triton.blocks.products import lane_sums
from aule_kernels.backends.triton.blocks.scorers import Scorer, tile_max, weights_of, wide_scores
from aule_kernels.backends.triton.blocks.scores import LOG2_E
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax, finite
from aule_kernels.backends.triton.blocks.walks import tile_at
from aule_kernels.backends.triton.geforce.attempt import Attempt, stayed_in_range

# Of a tile's largest weight: enough that the smallest values keep their bits, and values up to 250 always fit.
LOG2_TOP_WEIGHT = tl.constexpr(2.0)


@triton.jit
def attempt(block, walk, converted, Frame, rule, C: tl.constexpr):
    scales = tl.full([C.rows], LOG2_E, tl.float32) * rule.scale
    scorer = Scorer(in_registers(load_query(block, C), C), block.key_rows, scales, 0, 0)
    out, row_sums = zero_parts(C.rows, C.width, C.width_tail, tl.float32), tl.zeros([C.rows, 8], tl.float32)
    # The first tile's maximum stands for the row's. It ignores the mask, which may hide a row's part of that tile.
    row_max = tile_max(wide_scores(scorer, block, tile_at(walk, walk.start, C), rule, False, False, C))
    for step in range(walk.start, walk.stop):
        tile = tile_at(walk, step, C)
        scores = wide_scores(scorer, block, tile, rule, False, C.walk_masked, C)
        own_max = tile_max(scores) - LOG2_TOP_WEIGHT
        factor = tl.exp2(own_max - row_max)[:, None]
        weights = weights_of(scores, finite(own_max) if C.walk_masked else own_max).to(tl.float16)
        row_sums = tl.fma(lane_sums(weights).to(tl.float32), factor, row_sums)
        value, sums = load_values(block.value_rows, tile, 0, False, C), ()
        for i in tl.static_range(len(value)):
            sums = sums + (tl.fma(tl.dot(weights, value[i], out_dtype=tl.float16).to(tl.float32), factor, out[i]),)
        out = sums
    softmax = Softmax(out, tl.sum(row_sums, 1), row_max)
    return Attempt(softmax, stayed_in_range(softmax, block, LARGEST_FIXED_MAX, C), False)
