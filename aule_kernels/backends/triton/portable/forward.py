"""The forward kernel: a thread block owns a block of queries, and keeps a softmax over tiles of keys."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_query, make_block, rows_of, store_output
from aule_kernels.backends.triton.blocks.fp32_sums import (
    attend_online,
    attend_to_rest,
    try_fixed_max,
)
from aule_kernels.backends.triton.blocks.frames import FRAME_FLOATS, has_offsets
from aule_kernels.backends.triton.blocks.parts import in_registers
from aule_kernels.backends.triton.blocks.scorers import Scorer
from aule_kernels.backends.triton.blocks.scores import find_scoring
from aule_kernels.backends.triton.blocks.softmax import empty_softmax, lse_of
from aule_kernels.backends.triton.blocks.tiles import find_block, find_sequence, per_query
from aule_kernels.backends.triton.blocks.walks import find_walk


@triton.jit
def _attend(block, walk, scale, KeyScales, KeyOffsets, KeyBias, key_head, rule, C: tl.constexpr):
    scorer = Scorer(in_registers(load_query(block, C), C), block.key_rows, scale, KeyScales, KeyOffsets)
    softmax, start = empty_softmax(C.rows, C.width, C.width_tail), walk.start
    if (C.fixed_max and KeyOffsets is None) and start < walk.stop:
        softmax, start = try_fixed_max(scorer, block, walk, C)
    softmax = attend_online(softmax, scorer, block, walk, start, rule, C)
    return attend_to_rest(softmax, scorer, block, walk, KeyBias, key_head, rule, None, C)


@triton.jit
def attention(inputs, aids, Out, Lse, layouts, shape, rule, C: tl.constexpr):
    SLICES: tl.constexpr = 1 if C.width_tail else (C.value_dim + C.width - 1) // C.width
    entry, head, index = find_block(inputs.query_starts, shape.queries, shape.heads * SLICES, shape.sequences, C.rows)
    head, first_column = head // SLICES, head % SLICES * C.width
    sequence = find_sequence(inputs, entry, shape)
    if index * C.rows >= sequence.queries:
        return
    if C.has_right:
        index = tl.cdiv(sequence.queries, C.rows) - 1 - index  # the longest first
    scoring = find_scoring(inputs, rule, sequence, entry, head, shape.heads, C)
    block = make_block(inputs, layouts, sequence, head, shape.group, index * C.rows, first_column, scoring)
    flat_head, rows = tl.cast(sequence.batch * shape.heads + head, tl.int64), rows_of(block, C)

    out_rows = per_query(Out, layouts.out, sequence, head)
    walk, key_head = find_walk(block, aids.lists, layouts.lists, entry, head, rule, C), flat_head // shape.group
    if C.int8:
        key_blocks = tl.cdiv(shape.keys, C.scaled_keys)
        scale = rule.scale * tl.load(aids.query_scales + flat_head * shape.queries + rows, rows < shape.queries, 0.0)
        KeyScales = aids.key_scales + key_head * key_blocks
        if has_offsets(aids.frames + key_head * FRAME_FLOATS):  # apart, or they would cost the other heads registers
            KeyOffsets = aids.key_offsets + key_head * key_blocks * C.scaled_keys
            softmax = _attend(block, walk, scale[:, None], KeyScales, KeyOffsets, aids.key_bias, key_head, rule, C)
        else:
            softmax = _attend(block, walk, scale[:, None], KeyScales, None, aids.key_bias, key_head, rule, C)
    else:
        softmax = _attend(block, walk, rule.scale, 0, None, aids.key_bias, key_head, rule, C)

    store_output(out_rows, softmax, block, aids, flat_head, C)
    if Lse is not None:
        lse = lse_of(softmax, C.natural_units)
        tl.store(Lse + flat_head * shape.queries + sequence.first_query + rows, lse, rows < sequence.queries)
