"""For `max_error`: the kernel that attends for a sample of each head's sorted queries, at one density.

The sampled rows come from many blocks, so each has a ranking of its own. The kernel therefore takes every group and
every mean, and hides for each row the one of the two that it does not see.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.approximate.kernels import dot, find_head, load_rows
from aule_kernels.backends.triton.blocks.scores import NEG_INF
from aule_kernels.backends.triton.blocks.softmax import Softmax, empty_softmax, lse_of, output_of, weigh


class Sampled(NamedTuple):
    rows: Any
    ranks: Any
    kept: Any  # groups, for each head


@triton.jit
def attend_to_sample(
    Query, Key, Value, KeyBias, sampled, Parts, Lses, query_layout, key_layout, value_layout,
    heads, group, queries, groups, leftover, front, scale,
    DIM: tl.constexpr, DEPTH: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_DEPTH: tl.constexpr,
    SAMPLED: tl.constexpr, ROWS: tl.constexpr, KEY_GROUP: tl.constexpr, PARTS: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """A thread block takes `ROWS` of the sample, and one in `PARTS` of the groups of rows that the sorted keys have."""
    head = (tl.program_id(0) // (PARTS * SAMPLED // ROWS)).to(tl.int64)
    part, own = (
        tl.program_id(0) // (SAMPLED // ROWS) % PARTS,
        tl.program_id(0) % (SAMPLED // ROWS) * ROWS + tl.arange(0, ROWS),
    )
    rows, kept = tl.load(sampled.rows + head * SAMPLED + own), tl.load(sampled.kept + head)
    Ranks, keys = sampled.ranks + (head * SAMPLED + own[:, None]) * groups, front + groups * KEY_GROUP
    query = load_rows(find_head(Query, query_layout, head, heads), query_layout, rows, rows < queries, DIM, DEPTH)
    KeyHead = find_head(Key, key_layout, head // group, heads // group)
    ValueHead = find_head(Value, value_layout, head // group, heads // group)
    DTYPE: tl.constexpr = Value.dtype.element_ty

    softmax = empty_softmax(ROWS, VALUE_DEPTH)
    for tile in range(part, keys // KEY_GROUP, PARTS):
        places = tile * KEY_GROUP + tl.arange(0, KEY_GROUP)
        key = load_rows(KeyHead, key_layout, places, places < keys, DIM, DEPTH)
        scores = dot(query, key.T, None, INTERPRETED) * scale

        is_mean, is_grouped = places < groups, places >= front
        if KeyBias is None:
            is_filling = (places >= groups + leftover) & ~is_grouped
            bias = tl.where(is_mean, tl.log(KEY_GROUP * 1.0), tl.where(is_filling, NEG_INF, 0.0))
        else:
            bias = tl.load(KeyBias + head // group * keys + places)
        if tile * KEY_GROUP < front:
            is_hidden = tl.load(Ranks + places[None, :], is_mean[None, :], groups) < kept
        else:
            is_hidden = tl.broadcast_to(tl.load(Ranks + (tile - front // KEY_GROUP)) >= kept, [ROWS, KEY_GROUP])
        scores = tl.where(is_hidden, NEG_INF, scores + bias[None, :])

        weights, rescale, row_sum, row_max = weigh(softmax, scores, True)
        value = load_rows(ValueHead, value_layout, places, places < keys, VALUE_DIM, VALUE_DEPTH)
        softmax = Softmax(
            (dot(weights.to(DTYPE), value, softmax.out[0] * rescale[:, None], INTERPRETED),), row_sum, row_max
        )

    slots = (head * PARTS + part) * SAMPLED + own
    tl.store(Parts + slots[:, None] * VALUE_DEPTH + tl.arange(0, VALUE_DEPTH)[None, :], output_of(softmax)[0])
    tl.store(Lses + slots, lse_of(softmax, True))
