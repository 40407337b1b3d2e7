"""The accumulator for converted values, which the matrix units weigh and sum in fp16, under the online softmax.

An fp16 sum must be short, or its rounding shows. So there are three levels: the matrix units sum one tile, a span of
tiles is summed in fp16, and the spans in fp32. The fp32 sums then need no registers in the inner loop.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, load_values
from aule_kernels.backends.triton.blocks.frames import UNIT, VALUE, has_offsets
from aule_kernels.backends.triton.blocks.numbers import exp2_fp16, row_max_fp16
from aule_kernels.backends.triton.blocks.parts import in_registers, longest_row, row_magnitudes, scale_parts, zero_parts
from aule_kernels.backends.triton.blocks.products import lane_sums
from aule_kernels.backends.triton.blocks.scorers import (
    Scorer,
    fp16_scores,
    tile_max,
    weights_of,
    wide_scores,
)
from aule_kernels.backends.triton.blocks.scores import LOG2_E, NEG_INF
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax
from aule_kernels.backends.triton.blocks.tiles import Matrix
from aule_kernels.backends.triton.blocks.walks import tile_at
from aule_kernels.backends.triton.geforce.attempt import (
    Attempt,
    converted_keys,
    int8_scorer,
    largest_size,
    real_rows,
    stayed_in_range,
)

SPAN_TILES = tl.constexpr(16)
# `row_max` is a whole number, so that rescaling is exact. It lies this far below the true one, so that the largest
# weight is 2 to 4, and more of the small ones stay in fp16's range.
HEADROOM = tl.constexpr(2.0)
# No partial sum of a score exceeds |query| |key|. Up to this, in base 2, its rounding in fp16 stays under that of a
# bf16 output. Real video heads reach 61.
LARGEST_FP16_SCORE = tl.constexpr(64.0)
# Added to both lengths, so that neither can be so large that the other's underflow shows.
LEAST_LENGTH = tl.constexpr(2.0**-4)
FP16_UNDERFLOW = tl.constexpr(2.0**-25)
BF16_STEP = tl.constexpr(2.0**-7)


@triton.jit
def _step(
    span, scorer, block, value_rows, tile, rule, FP16_SCORES: tl.constexpr, OFFSETS: tl.constexpr, C: tl.constexpr
):
    """ptxas is touchy about the order of these lines. With the rescale last, the loop took 30% longer."""
    if FP16_SCORES:
        # A sum that runs from minus half the maximum to plus half is half as large, and rounds half as much.
        start = -0.5 * tl.maximum(span.row_max, 0.0)
        scores = fp16_scores(scorer, block, tile, start.to(tl.float16), rule, C)
        row_max = tl.maximum(span.row_max, tl.ceil(row_max_fp16(scores, C) - start) - HEADROOM)
        rescale = tl.exp2(span.row_max - row_max)[:, None]
        weights = exp2_fp16(scores - (row_max + start).to(tl.float16)[:, None], C)
    else:
        scores = wide_scores(scorer, block, tile, rule, OFFSETS, C.walk_masked, False, C)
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
def _attend(scorer, block, converted, walk, rule, FP16_SCORES: tl.constexpr, OFFSETS: tl.constexpr, C: tl.constexpr):
    value_rows = Matrix(converted.value_tiles, C.value_pitch, 1, block.key_rows.rows)
    # The maximum starts finite, so the loop needs no case for a row without keys. One that ends so low is not safe.
    zeros = tl.zeros([C.rows], tl.float32)
    softmax = Softmax(zero_parts(C.rows, C.width, C.width_tail, tl.float32), zeros, zeros - LARGEST_FIXED_MAX)
    for first in range(walk.start, walk.stop, SPAN_TILES):
        halves = zero_parts(C.rows, C.width, C.width_tail, tl.float16)
        span = Softmax(halves, tl.zeros([C.rows, 8], tl.float32), softmax.row_max)
        for step in range(first, tl.minimum(first + SPAN_TILES, walk.stop)):
            span = _step(span, scorer, block, value_rows, tile_at(walk, step, C), rule, FP16_SCORES, OFFSETS, C)
        softmax = _add_span(softmax, span)
    return softmax


@triton.jit
def _to_fp16(query):
    halves = ()
    for i in tl.static_range(len(query)):
        halves = halves + (query[i].to(tl.float32).to(tl.float16),)
    return halves


@triton.jit
def _lost_little(softmax, block, value_peak, C: tl.constexpr):
    """What underflowed in a span's fp16 is below the rounding of the block's output. A huge value can break that."""
    row_sum = tl.where(real_rows(block, C), softmax.row_sum, -NEG_INF)
    lost = tl.sqrt(tl.cast(block.key_rows.rows, tl.float32)) * value_peak * FP16_UNDERFLOW / tl.min(row_sum)
    return lost < tl.max(row_magnitudes(softmax.out) / row_sum) / C.value_dim * BF16_STEP


@triton.jit
def attempt(block, walk, converted, Frame, rule, C: tl.constexpr):
    max_limit = LARGEST_FIXED_MAX - 1
    if C.int8_scores:
        centred = True
        if has_offsets(Frame):
            scorer, safe = int8_scorer(block, converted, Frame, C)
            softmax = _attend(scorer, block, converted, walk, rule, False, True, C)
        else:
            scorer, safe = int8_scorer(block, converted, Frame, C)
            softmax = _attend(scorer, block, converted, walk, rule, False, False, C)
    else:
        query, scales = load_query(block, C), tl.full([C.rows], LOG2_E, tl.float32) * rule.scale
        bound = (longest_row(query) + LEAST_LENGTH) * (largest_size(converted.key_sizes, block, C) + LEAST_LENGTH)
        safe, centred = True, bound <= LARGEST_FP16_SCORE
        if centred:
            halved = Scorer(in_registers(_to_fp16(query), C), converted_keys(converted, block, C), scales, 0, None)
            softmax = _attend(halved, block, converted, walk, rule, True, False, C)
            max_limit = LARGEST_FP16_SCORE  # only a mask's bias can pass it
        else:
            # Loaded anew, or its copy in shared memory would take room in the other branch too.
            given = Scorer(in_registers(load_query(block, C), C), block.key_rows, scales, 0, None)
            softmax = _attend(given, block, converted, walk, rule, False, False, C)
    safe &= stayed_in_range(softmax, block, max_limit, C)
    safe &= _lost_little(softmax, block, largest_size(converted.value_sizes, block, C) + 1, C)
    out = scale_parts(softmax.out, tl.load(Frame + VALUE + UNIT))  # the columns share it
    return Attempt(Softmax(out, softmax.row_sum, softmax.row_max), safe, centred)
