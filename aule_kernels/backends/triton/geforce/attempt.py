"""What the narrow accumulators share: a head's converted operands, and the checks on what came of a walk."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, rows_of
from aule_kernels.backends.triton.blocks.frames import QUERY, framed, in_steps
from aule_kernels.backends.triton.blocks.numbers import larger, largest
from aule_kernels.backends.triton.blocks.parts import as_product_rows, row_magnitudes
from aule_kernels.backends.triton.blocks.scorers import Scorer
from aule_kernels.backends.triton.blocks.scores import NEG_INF
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_SUM, Softmax
from aule_kernels.backends.triton.blocks.tiles import Matrix
from aule_kernels.backends.triton.geforce.config import Converted

# A row's sum is at least 1, unless a mask hides the key that a fixed maximum came from.
SMALLEST_SUM = tl.constexpr(2.0**-20)
# Of one step of an int8 product. Beyond it the top weight could pass 127, and int8 is too coarse in any case.
LARGEST_INT8_STEP = tl.constexpr(2.0**-6)


class Attempt(NamedTuple):
    softmax: Softmax
    safe: Any
    centred: Any  # its scores are those of the keys less their centre


@triton.jit
def of_head(converted, head, keys, C: tl.constexpr):
    """`head` is counted from the first that was converted."""
    tile = head * tl.cdiv(keys, C.keys)
    return Converted(
        converted.keys + tile * (C.keys * C.key_pitch),
        converted.value_tiles + tile * (C.keys * C.value_pitch),
        converted.key_offsets + tile * C.keys,
        converted.key_sizes + tile,
        converted.value_sizes + tile,
    )


@triton.jit
def largest_size(Sizes, block, C: tl.constexpr):
    tiles, sizes = tl.cdiv(block.key_rows.rows, C.keys), tl.zeros([256], tl.float32)
    for first in tl.range(0, tiles, 256, num_stages=1):
        own = first + tl.arange(0, 256)
        sizes = larger(sizes, tl.load(Sizes + own, own < tiles, 0.0))
    return largest(sizes)


@triton.jit
def converted_keys(converted, block, C: tl.constexpr):
    return Matrix(converted.keys, C.key_pitch, 1, block.key_rows.rows)


@triton.jit
def int8_scorer(block, converted, Frame, C: tl.constexpr):
    """And whether its steps are fine enough."""
    steps, scales = in_steps(framed(load_query(block, C), Frame + QUERY), False)
    if C.ptx:
        scales = as_product_rows(scales, C)
    safe = largest(scales) * largest_size(converted.key_sizes, block, C) < LARGEST_INT8_STEP
    return Scorer(steps, converted_keys(converted, block, C), scales, converted.key_sizes, converted.key_offsets), safe


@triton.jit
def real_rows(block, C: tl.constexpr):
    return rows_of(block, C) < block.query_rows.rows


@triton.jit
def stayed_in_range(softmax, block, max_limit, C: tl.constexpr):
    """Nothing overflowed, and every row found weight."""
    sums = (softmax.row_sum > SMALLEST_SUM) & (softmax.row_sum < LARGEST_FIXED_SUM)
    in_range = sums & (tl.abs(softmax.row_max) < max_limit) & (row_magnitudes(softmax.out) < -NEG_INF)
    return tl.min((in_range | ~real_rows(block, C)).to(tl.int32)) == 1
