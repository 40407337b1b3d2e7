"""The GeForce kernel: a thread block tries its walk in narrow numbers, and checks what came of it.

fp32 sums then take what the walk leaves out. If the check failed, they take every tile, so an input that
narrow numbers cannot hold costs time, and is still right.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, make_block, rows_of, store_output
from aule_kernels.backends.triton.blocks.fp32_sums import attend_to_rest
from aule_kernels.backends.triton.blocks.numbers import int8_step, larger, largest, to_int8
from aule_kernels.backends.triton.blocks.parts import in_registers, largest_of_parts, row_magnitudes
from aule_kernels.backends.triton.blocks.scorers import Scorer
from aule_kernels.backends.triton.blocks.scores import LN_2, LOG2_E, NEG_INF, find_scoring
from aule_kernels.backends.triton.blocks.softmax import (
    LARGEST_FIXED_MAX,
    LARGEST_FIXED_SUM,
    Softmax,
    empty_softmax,
    kept_if,
)
from aule_kernels.backends.triton.blocks.tiles import Matrix, find_block, find_sequence, per_query
from aule_kernels.backends.triton.blocks.walks import find_walk
from aule_kernels.backends.triton.geforce.convert import PASS_KEYS, longest_row
from aule_kernels.backends.triton.geforce.spans import attend_in_spans
from aule_kernels.backends.triton.geforce.tile_sums import attend_in_fp16, attend_in_int8

# No partial sum of a score exceeds |query| |key|. Up to this, in base 2, its rounding in fp16 stays under that of a
# bf16 output. Real video heads reach 61.
LARGEST_FP16_SCORE = tl.constexpr(64.0)
# Added to both lengths, so that neither can be so large that the other's underflow shows.
LEAST_LENGTH = tl.constexpr(2.0**-4)
# A row's sum is at least 1, unless a mask hides the key that a fixed maximum came from.
SMALLEST_SUM = tl.constexpr(2.0**-20)
# Of one step of an int8 product. Beyond it the top weight could pass 127, and int8 is too coarse in any case.
LARGEST_INT8_STEP = tl.constexpr(2.0**-6)
FP16_UNDERFLOW = tl.constexpr(2.0**-25)
BF16_STEP = tl.constexpr(2.0**-7)


class Attempt(NamedTuple):
    softmax: Softmax
    safe: Any
    centred: Any  # its scores are those of the keys less their centre


@triton.jit
def _peak(Peaks, head, keys, C: tl.constexpr):
    count, peaks = tl.cdiv(keys // C.keys * C.keys, PASS_KEYS), tl.zeros([128], tl.float32)
    for first in tl.range(0, count, 128, num_stages=1):
        own = first + tl.arange(0, 128)
        peaks = larger(peaks, tl.load(Peaks + head * count + own, own < count, 0.0))
    return largest(peaks)


@triton.jit
def _load_vector(Vector, parts, PART: tl.constexpr):
    """The piece of a frame's vector that goes with one of `parts`."""
    return tl.load(Vector + PART * parts[0].shape[1] + tl.arange(0, parts[PART].shape[1]))[None, :]


@triton.jit
def _centre_scores(query, Frame, C: tl.constexpr):
    """What taking the centre from every key took from each row's products."""
    sums = tl.zeros([C.rows], tl.float32)
    for i in tl.static_range(len(query)):
        sums += tl.sum(query[i].to(tl.float32) * _load_vector(Frame, query, i), 1)
    return sums


@triton.jit
def _to_fp16(query):
    halves = ()
    for i in tl.static_range(len(query)):
        halves = halves + (query[i].to(tl.float32).to(tl.float16),)
    return halves


@triton.jit
def _to_int8(query):
    """With each row's scale."""
    peaks, steps = largest_of_parts(query, 1), ()
    for i in tl.static_range(len(query)):
        steps = steps + (to_int8(query[i].to(tl.float32), peaks[:, None]),)
    return steps, int8_step(peaks)


@triton.jit
def _real_rows(block, C: tl.constexpr):
    return rows_of(block, C) < block.query_rows.rows


@triton.jit
def _stayed_in_range(softmax, block, max_limit, C: tl.constexpr):
    """Nothing overflowed, and every row found weight."""
    sums = (softmax.row_sum > SMALLEST_SUM) & (softmax.row_sum < LARGEST_FIXED_SUM)
    in_range = sums & (tl.abs(softmax.row_max) < max_limit) & (row_magnitudes(softmax.out) < -NEG_INF)
    return tl.min((in_range | ~_real_rows(block, C)).to(tl.int32)) == 1


@triton.jit
def _lost_little(softmax, block, value_peak, C: tl.constexpr):
    """What underflowed in a span's fp16 is below the rounding of the block's output. A huge value can break that."""
    row_sum = tl.where(_real_rows(block, C), softmax.row_sum, -NEG_INF)
    lost = tl.sqrt(tl.cast(block.key_rows.rows, tl.float32)) * value_peak * FP16_UNDERFLOW / tl.min(row_sum)
    return lost < tl.max(row_magnitudes(softmax.out) / row_sum) / C.value_dim * BF16_STEP


@triton.jit
def _try_as_given(query, block, walk, rule, C: tl.constexpr):
    """For exact attention in fp16."""
    scorer = Scorer(in_registers(query, C), block.key_rows, tl.full([C.rows], LOG2_E, tl.float32) * rule.scale, 0)
    softmax = attend_in_fp16(scorer, block, walk, rule, C)
    return Attempt(softmax, _stayed_in_range(softmax, block, LARGEST_FIXED_MAX, C), False)


@triton.jit
def _in_given_units(softmax, Frame, C: tl.constexpr):
    out, Centres, Units = (), Frame + C.key_pitch, Frame + C.key_pitch + C.value_pitch
    for i in tl.static_range(len(softmax.out)):
        if C.int8_values:
            part = softmax.out[i] * _load_vector(Units, softmax.out, i)
            out = out + (part + softmax.row_sum[:, None] * _load_vector(Centres, softmax.out, i),)
        else:  # the columns share their unit
            out = out + (softmax.out[i] * tl.load(Units),)
    return Softmax(out, softmax.row_sum, softmax.row_max)


@triton.jit
def _try_converted(query, block, walk, converted, head, rule, C: tl.constexpr):
    """`head` is the key head, counted over the batch."""
    keys = block.scoring.keys
    first_tile = head * (keys // C.keys)
    key_rows = Matrix(converted.keys + first_tile * (C.keys * C.key_pitch), C.key_pitch, 1, keys)
    value_rows = Matrix(converted.value_tiles + first_tile * (C.keys * C.value_pitch), C.value_pitch, 1, keys)
    key_peak, max_limit = _peak(converted.key_peaks, head, keys, C), LARGEST_FIXED_MAX - 1
    if C.int8_scores:
        steps, scales = _to_int8(query)
        safe, centred = largest(scales) * key_peak < LARGEST_INT8_STEP, True
        scorer = Scorer(steps, key_rows, scales, converted.key_scales + first_tile)
        if C.int8_values:
            softmax = attend_in_int8(scorer, block, value_rows.base, converted.value_scales + first_tile, walk, rule, C)
        else:
            softmax = attend_in_spans(scorer, block, value_rows, walk, rule, False, C)
    else:
        scales = tl.full([C.rows], LOG2_E, tl.float32) * rule.scale
        safe, centred = True, (longest_row(query) + LEAST_LENGTH) * (key_peak + LEAST_LENGTH) <= LARGEST_FP16_SCORE
        if centred:
            halved = Scorer(in_registers(_to_fp16(query), C), key_rows, scales, 0)
            softmax = attend_in_spans(halved, block, value_rows, walk, rule, True, C)
            max_limit = LARGEST_FP16_SCORE  # only a mask's bias can pass it
        else:
            # Loaded anew, or its copy in shared memory would take room in the other branch too.
            given = Scorer(in_registers(load_query(block, C), C), block.key_rows, scales, 0)
            softmax = attend_in_spans(given, block, value_rows, walk, rule, False, C)
    safe &= _stayed_in_range(softmax, block, max_limit, C)
    if not C.int8_values:
        safe &= _lost_little(softmax, block, _peak(converted.value_peaks, head, keys, C) + 1, C)
    return Attempt(_in_given_units(softmax, converted.frames + head * C.frame_pitch, C), safe, centred)


@triton.jit
def _handed_over(attempt, has_more, block, converted, head, rule, C: tl.constexpr):
    """The attempt's softmax as fp32 sums go on from it, or an empty one; and whether it was safe."""
    row_max, safe = attempt.softmax.row_max, attempt.safe
    if C.converted and has_more:  # with no more tiles, the output does not depend on the maximum
        taken = _centre_scores(load_query(block, C), converted.frames + head * C.frame_pitch, C) * (rule.scale * LOG2_E)
        row_max += tl.where(attempt.centred, taken, 0.0)
        safe &= largest(taken) < LARGEST_FIXED_MAX
    softmax = Softmax(attempt.softmax.out, attempt.softmax.row_sum, row_max * LN_2 if C.natural_units else row_max)
    return kept_if(safe, softmax), safe


@triton.jit
def attention(inputs, converted, aids, Out, layouts, shape, rule, C: tl.constexpr):
    entry, head, index = find_block(inputs.query_starts, shape.queries, shape.heads, shape.sequences, C.rows)
    sequence = find_sequence(inputs, entry, shape)
    if C.has_right:
        index = tl.cdiv(sequence.queries, C.rows) - 1 - index  # the longest first
    scoring = find_scoring(inputs, rule, sequence, entry, head, shape.heads, C)
    block = make_block(inputs, layouts, sequence, head, shape.group, index * C.rows, 0, scoring)
    query, walk = load_query(block, C), find_walk(block, aids.lists, layouts.lists, entry, head, rule, C)
    flat_head = tl.cast(entry * shape.heads + head, tl.int64)
    key_head = flat_head // shape.group

    softmax, safe = empty_softmax(C.rows, C.width, C.width_tail), walk.start >= walk.stop
    if walk.start < walk.stop:
        if C.converted:
            attempt = _try_converted(query, block, walk, converted, key_head, rule, C)
        else:
            attempt = _try_as_given(query, block, walk, rule, C)
        softmax, safe = _handed_over(attempt, walk.rest > 0, block, converted, key_head, rule, C)

    if (walk.rest > 0) | (safe == 0):
        # The queries are loaded anew, so that they hold no registers above.
        scorer = Scorer(load_query(block, C), block.key_rows, rule.scale, 0)
        softmax = attend_to_rest(softmax, scorer, block, walk, aids.key_bias, key_head, rule, safe == 0, C)
    store_output(per_query(Out, layouts.out, sequence, head), softmax, block, aids, flat_head, C)
