"""The accumulator that weighs and sums each tile's values in int8, under a fixed maximum.

A tile's weights are brought into range on their own, and its int32 sums join the fp32 ones with a factor for each row.
fp32 has the range for the factor, so nothing is ever rescaled, and a tile of small weights keeps all its bits.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.frames import CENTRE, UNIT, VALUE, has_offsets, load_vector
from aule_kernels.backends.triton.blocks.numbers import rounded_bits
from aule_kernels.backends.triton.blocks.parts import zero_parts
from aule_kernels.backends.triton.blocks.scorers import tile_max, weights_of, wide_scores
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax, finite
from aule_kernels.backends.triton.blocks.tiles import Matrix, load_tile
from aule_kernels.backends.triton.blocks.walks import tile_among_all, tile_at
from aule_kernels.backends.triton.geforce.attempt import Attempt, int8_scorer, stayed_in_range

LOG2_TOP_WEIGHT = tl.constexpr(math.log2(126))  # one short of the limit, for the rounding in `weights_of`
# Read as a float, an integer n from 0 to 2^24 is n * 2^-149. So a tile's sums start from a bias that keeps them
# positive, and go into the multiply-add with no conversion. The bias comes off at the end.
BIAS_PER_KEY = tl.constexpr(2**14)
FACTOR_SHIFT = tl.constexpr(2.0**49)
REMAINING_SHIFT = tl.constexpr(2.0**100)

# Four floats to one word of int8, and their sum. ptxas makes three instructions of it.
ROUND_AND_SUM = tl.constexpr("""{
    .reg .b32 a, b, c, d;
    cvt.rni.s32.f32 a, $2; cvt.rni.s32.f32 b, $3; cvt.rni.s32.f32 c, $4; cvt.rni.s32.f32 d, $5;
    cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c;
    dp4a.s32.s32 $1, $0, 0x01010101, 0;
}""")


class Sums(NamedTuple):
    out: Any  # in parts
    biases: Any  # what the tiles' biases have added to each row of `out`
    row_sums: Any


@triton.jit
def _rounded(weights, C: tl.constexpr):
    """In int8, and partial sums of each row. On NVIDIA they are in `operand_position`, and none leaves its lane."""
    if C.ptx:
        even, odd = tl.split(weights.reshape(C.rows, C.keys // 16, 2, 4, 2).permute(0, 1, 3, 2, 4))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        words, sums = tl.inline_asm_elementwise(
            ROUND_AND_SUM, "=r,=r,r,r,r,r", [first, second, third, fourth], (tl.int32, tl.int32), True, 1
        )
        sums = tl.sum(sums, 1)
        even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
        odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
        steps = tl.join(even, odd).reshape(C.rows, C.keys)
        # If Triton sees a join before a product, it picks a layout that takes shuffles.
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [steps], tl.int8, False, 4), tl.join(
            sums, tl.zeros_like(sums)
        ).reshape(C.rows, 8)
    else:
        bits = rounded_bits(weights)
        return bits.to(tl.int8), tl.sum(bits, 1, keep_dims=True) & 0xFFFF


@triton.jit
def _step(sums, scores, row_max, converted, tile, MASKED: tl.constexpr, C: tl.constexpr):
    BIAS: tl.constexpr = BIAS_PER_KEY * C.keys
    own_max = tile_max(scores) - LOG2_TOP_WEIGHT
    factor = tl.exp2(own_max - row_max)[:, None]
    weights, tile_sums = _rounded(weights_of(scores, finite(own_max) if MASKED else own_max), C)
    row_sums = tl.fma(tile_sums.to(tl.float32), factor, sums.row_sums)

    factor, out = factor * (tl.load(converted.value_sizes + tile) * FACTOR_SHIFT), ()
    biases = tl.fma(factor, tl.full([], BIAS, tl.int32).to(tl.float32, bitcast=True), sums.biases)
    columns = Matrix(converted.value_tiles, C.keys, 1, 0)
    for i in tl.static_range(len(sums.out)):
        value = load_tile(
            columns, tile * C.value_pitch + i * C.width, 0, sums.out[i].shape[1], C.keys, C.keys, False, C
        )
        biased = tl.dot(weights, value.T, tl.full(sums.out[i].shape, BIAS, tl.int32), out_dtype=tl.int32)
        out = out + (tl.fma(biased.to(tl.float32, bitcast=True), factor, sums.out[i]),)
    return Sums(out, biases, row_sums)


@triton.jit
def _in_given_units(sums, row_max, Frame):
    row_sum, out = tl.sum(sums.row_sums, 1), ()
    for i in tl.static_range(len(sums.out)):
        part = (sums.out[i] - sums.biases) * REMAINING_SHIFT * load_vector(Frame + VALUE + UNIT, sums.out, i)
        out = out + (tl.fma(row_sum[:, None], load_vector(Frame + VALUE + CENTRE, sums.out, i), part),)
    return Softmax(out, row_sum, row_max)


@triton.jit
def attempt(block, walk, converted, Frame, rule, C: tl.constexpr):
    """A lean loop takes the walk. A general one takes the rest, and the walk too in a head whose keys have offsets."""
    rest, lean_stop = walk.rest * C.takes_rest, tl.where(has_offsets(Frame), walk.start, walk.stop)
    scorer, safe = int8_scorer(block, converted, Frame, C)
    # The first tile's maximum stands for the row's. It ignores the mask, which may hide a row's part of that tile.
    first = tile_among_all(walk, block, 0, rest * (walk.start >= walk.stop), rule, C)
    row_max = tile_max(wide_scores(scorer, block, first, rule, True, False, False, C))
    sums = Sums(
        zero_parts(C.rows, C.width, C.width_tail, tl.float32),
        tl.zeros([C.rows, 1], tl.float32),
        tl.zeros([C.rows, 8 if C.ptx else 1], tl.float32),
    )
    for step in range(walk.start, lean_stop):
        tile = tile_at(walk, step, C)
        scores = wide_scores(scorer, block, tile, rule, False, C.walk_masked, False, C)
        sums = _step(sums, scores, row_max, converted, tile, C.walk_masked, C)
    if rest + walk.stop - lean_stop > 0:
        again, _ = int8_scorer(block, converted, Frame, C)  # or its copy in shared memory would take room above
        for index in tl.range(rest + walk.stop - lean_stop, num_stages=2 if C.ptx else None):
            tile = tile_among_all(walk, block, index, rest, rule, C)
            scores = wide_scores(again, block, tile, rule, True, C.masked and C.takes_rest, C.takes_rest, C)
            sums = _step(sums, scores, row_max, converted, tile, True, C)
    softmax = _in_given_units(sums, row_max, Frame)
    return Attempt(softmax, safe & stayed_in_range(softmax, block, LARGEST_FIXED_MAX - 1, C), True)
