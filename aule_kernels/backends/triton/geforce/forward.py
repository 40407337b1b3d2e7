"""The GeForce kernel: a thread block tries its walk in narrow numbers, and checks what came of it.

fp32 sums then take any tiles that are left. If the check failed, they take every tile, so an input that
narrow numbers cannot hold costs time, and is still right.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, make_block, store_output
from aule_kernels.backends.triton.blocks.fp32_sums import attend_to_rest
from aule_kernels.backends.triton.blocks.frames import CENTRE, FRAME_FLOATS, KEY, products_with
from aule_kernels.backends.triton.blocks.numbers import largest
from aule_kernels.backends.triton.blocks.scorers import Scorer
from aule_kernels.backends.triton.blocks.scores import LN_2, LOG2_E, find_scoring
from aule_kernels.backends.triton.blocks.softmax import LARGEST_FIXED_MAX, Softmax, empty_softmax, kept_if
from aule_kernels.backends.triton.blocks.tiles import find_sequence, per_query
from aule_kernels.backends.triton.blocks.walks import find_walk
from aule_kernels.backends.triton.geforce.attempt import of_head


@triton.jit
def _handed_over(attempt, has_more, block, Frame, rule, C: tl.constexpr):
    """The attempt's softmax as fp32 sums go on from it, or an empty one; and whether it was safe."""
    row_max, safe = attempt.softmax.row_max, attempt.safe
    if C.converted and has_more:  # with no more tiles, the output does not depend on the maximum
        taken = products_with(load_query(block, C), Frame + KEY + CENTRE) * (rule.scale * LOG2_E)
        row_max += tl.where(attempt.centred, taken, 0.0)
        safe &= largest(taken) < LARGEST_FIXED_MAX
    softmax = Softmax(attempt.softmax.out, attempt.softmax.row_sum, row_max * LN_2 if C.natural_units else row_max)
    return kept_if(safe, softmax), safe


@triton.jit
def attention(
    inputs, Frames, converted, aids, Out, layouts, shape, rule, first_head, ATTEMPT: tl.constexpr, C: tl.constexpr
):
    """It starts at the key head `first_head`, counted over the batch."""
    blocks = tl.cdiv(shape.queries, C.rows)
    flat_head, index = first_head * shape.group + tl.program_id(0) // blocks, tl.program_id(0) % blocks
    entry, head, key_head = flat_head // shape.heads, flat_head % shape.heads, (flat_head // shape.group).to(tl.int64)
    if C.has_right:
        index = blocks - 1 - index  # the longest first
    sequence = find_sequence(inputs, entry, shape)
    scoring = find_scoring(inputs, rule, sequence, entry, head, shape.heads, C)
    block = make_block(inputs, layouts, sequence, head, shape.group, index * C.rows, 0, scoring)
    walk = find_walk(block, aids.lists, layouts.lists, entry, head, rule, C)

    steps, left = walk.stop - walk.start + walk.rest * C.takes_rest, walk.rest * (not C.takes_rest)
    softmax, safe = empty_softmax(C.rows, C.width, C.width_tail), steps <= 0
    if steps > 0:
        own, Frame = 0, 0
        if C.converted:
            own, Frame = of_head(converted, key_head - first_head, shape.keys, C), Frames + key_head * FRAME_FLOATS
        softmax, safe = _handed_over(ATTEMPT(block, walk, own, Frame, rule, C), left > 0, block, Frame, rule, C)

    if (left > 0) | (safe == 0):
        # The queries are loaded anew, so that they hold no registers above.
        scorer = Scorer(load_query(block, C), block.key_rows, rule.scale, 0, None)
        softmax = attend_to_rest(softmax, scorer, block, walk, aids.key_bias, key_head, rule, safe == 0, C)
    store_output(per_query(Out, layouts.out, sequence, head), softmax, block, aids, flat_head.to(tl.int64), C)
