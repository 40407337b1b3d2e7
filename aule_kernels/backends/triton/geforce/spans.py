"""The online softmax over converted values, which the matrix units weigh and sum in fp16.

An fp16 sum must be short, or its rounding shows. So there are three levels: the matrix units sum one tile, a span of
tiles is summed in fp16, and the spans in fp32. The fp32 sums then need no registers in the inner loop.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_values
from aule_kernels.backends.triton.blocks.numbers import exp2_fp16, row_max_fp16
from aule_kernels.backends.triton.blocks.parts import zero_parts
from aule_kernels.backends.triton.blocks.products import lane_sums
from aule_kernels.backends.triton.blocks.scorers import fp16_scores, tile_max, weights_of, wide_scores
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax
from aule_kernels.backends.triton.blocks.walks import tile_at

SPAN_TILES = tl.constexpr(16)
# `row_max` is a whole number, so that rescaling is exact. It lies this far below the true one, so that the largest
# weight is 2 to 4, and more of the small ones stay in fp16's range.
HEADROOM = tl.constexpr(2.0)


@triton.jit
def _step(span, scorer, block, value_rows, tile, rule, FP16_SCORES: tl.constexpr, C: tl.constexpr):
    """ptxas is touchy about the order of these lines. With the rescale last, the loop took 30% longer."""
    if FP16_SCORES:
        # A sum that runs from minus half the maximum to plus half is half as large, and rounds half as much.
        start = -0.5 * tl.maximum(span.row_max, 0.0)
        scores = fp16_scores(scorer, block, tile, start.to(tl.float16), rule, C)
        row_max = tl.maximum(span.row_max, tl.ceil(row_max_fp16(scores, C) - start) - HEADROOM)
        rescale = tl.exp2(span.row_max - row_max)[:, None]
        weights = exp2_fp16(scores - (row_max + start).to(tl.float16)[:, None], C)
    else:
        scores = wide_scores(scorer, block, tile, rule, C)
        row_max = tl.maximum(span.row_max, tl.ceil(tile_max(scores)) - HEADROOM)
        rescale = tl.exp2(span.row_max - row_max)[:, None]
        weights = weights_of(scores, row_max).to(tl.float16)
    value, out = load_values(value_rows, tile, 0, False, C), ()
    row_sums = tl.fma(span.row_sum, rescale, lane_sums(weights).to(tl.float32))
    for i in tl.static_range(len(value)):
        out = out + (tl.fma(span.out[i], rescale.to(tl.float16), tl.dot(weights, value[i], out_dtype=tl.float16)),)
    return Softmax(out, row_sums, row_max)


@triton.jit
def _add_span(softmax, span):
    rescale, out = tl.exp2(softmax.row_max - span.row_max), ()
    for i in tl.static_range(len(softmax.out)):
        out = out + (tl.fma(softmax.out[i], rescale[:, None], span.out[i].to(tl.float32)),)
    return Softmax(out, tl.fma(softmax.row_sum, rescale, tl.sum(span.row_sum, 1)), span.row_max)


@triton.jit
def attend_in_spans(scorer, block, value_rows, walk, rule, FP16_SCORES: tl.constexpr, C: tl.constexpr):
    # The maximum starts finite, so the loop needs no case for a row without keys. One that ends so low is not safe.
    zeros = tl.zeros([C.rows], tl.float32)
    softmax = Softmax(zero_parts(C.rows, C.width, C.width_tail, tl.float32), zeros, zeros - LARGEST_FIXED_MAX)
    for first in range(walk.start, walk.stop, SPAN_TILES):
        halves = zero_parts(C.rows, C.width, C.width_tail, tl.float16)
        span = Softmax(halves, tl.zeros([C.rows, 8], tl.float32), softmax.row_max)
        for step in range(first, tl.minimum(first + SPAN_TILES, walk.stop)):
            span = _step(span, scorer, block, value_rows, tile_at(walk, step, C), rule, FP16_SCORES, C)
        softmax = _add_span(softmax, span)
    return softmax
