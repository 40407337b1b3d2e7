"""The state of a softmax that is taken tile by tile, and the arithmetic that every kernel does on it."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.parts import scale_parts, select_parts, zero_parts
from aule_kernels.backends.triton.blocks.scores import LN_2, NEG_INF, exp

# exp2 gives 0 below 2^-126, and a sum that a later tile scales by that must be negligible.
LARGEST_FIXED_SUM = tl.constexpr(2.0**110)
# Under a fixed maximum, scores are not rounded before the subtraction, and others are. Up to here, the weights agree.
LARGEST_FIXED_MAX = tl.constexpr(2.0**12)


class Softmax(NamedTuple):
    """The tiles so far: each row's weighted values and its sum of weights, both relative to `row_max`."""

    out: Any  # in parts
    row_sum: Any
    row_max: Any


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr = 0):
    zeros = tl.zeros([ROWS], tl.float32)
    return Softmax(zero_parts(ROWS, WIDTH, TAIL, tl.float32), zeros, zeros + NEG_INF)


@triton.jit
def kept_if(safe, softmax):
    """The softmax, or an empty one."""
    row_sum, row_max = tl.where(safe, softmax.row_sum, 0.0), tl.where(safe, softmax.row_max, NEG_INF)
    return Softmax(select_parts(safe, softmax.out), row_sum, row_max)


@triton.jit
def finite(row_max):
    """What to subtract from a row's scores. In a row that has seen no key, -inf less -inf would be NaN."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def weigh(softmax, scores, NATURAL: tl.constexpr):
    """A step of the online softmax: the tile's weights, the factor for the sums so far, and the new sum and maximum."""
    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    weights, rescale = exp(scores - finite(row_max)[:, None], NATURAL), exp(softmax.row_max - finite(row_max), NATURAL)
    return weights, rescale, softmax.row_sum * rescale + tl.sum(weights, 1), row_max


@triton.jit
def merged(first, second, NATURAL: tl.constexpr):
    """Of the same rows, over different keys."""
    row_max, out = tl.maximum(first.row_max, second.row_max), ()
    old, new = exp(first.row_max - finite(row_max), NATURAL), exp(second.row_max - finite(row_max), NATURAL)
    for i in tl.static_range(len(first.out)):
        out = out + (first.out[i] * old[:, None] + second.out[i] * new[:, None],)
    return Softmax(out, first.row_sum * old + second.row_sum * new, row_max)


@triton.jit
def reciprocal(row_sum):
    """A row with no keys gives zeros."""
    return tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def output_of(softmax):
    return scale_parts(softmax.out, reciprocal(softmax.row_sum)[:, None])


@triton.jit
def lse_of(softmax, NATURAL: tl.constexpr):
    return (softmax.row_max if NATURAL else softmax.row_max * LN_2) + tl.log(softmax.row_sum)
