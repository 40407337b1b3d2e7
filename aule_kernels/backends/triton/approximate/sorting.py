"""The kernels that copy tokens into their groups, and describe each group. A thread block takes one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.approximate.kernels import (
    find_head,
    find_rows,
    load_centre,
    load_rows,
    store_rows,
    to_steps,
)

LEAST_SPREAD = tl.constexpr(1e-30)
LOST_IN_ROUNDING = tl.constexpr(2.0**-20)


class Places(NamedTuple):
    """Of the keys or of the values: pointers, or their layouts."""

    given: Any
    sorted: Any
    front: Any
    absent: None = None  # see `check_records`


@triton.jit
def sort_queries(
    Tokens, Order, Sorted, Scales, Means, Keys, Centres, OwnScores,
    layout, sorted_layout, key_layout, heads, group, length, has_own_keys,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Sorted[i] = Tokens[Order[i]]. With Scales, in int8. OwnScores gets each query's product with its own key."""
    head, Head, block, rows = find_rows(Tokens, layout, heads, length, ROWS)
    SortedHead, inside = find_head(Sorted, sorted_layout, head, heads), rows < length
    sources, columns = tl.load(Order + head * length + rows, inside, 0), tl.arange(0, DEPTH)
    given = load_rows(Head, layout, sources, inside, DIM, DEPTH)
    KeyHead = find_head(Keys, key_layout, head // group, heads // group)
    keys = load_rows(KeyHead, key_layout, sources, inside & (has_own_keys != 0), DIM, DEPTH)
    queries = given.to(tl.float32)
    if Scales is None:
        store_rows(SortedHead, sorted_layout, rows, inside, given, DIM)
    else:
        steps, scales = to_steps(queries, False)
        store_rows(SortedHead, sorted_layout, rows, inside, steps, DEPTH)
        tl.store(Scales + head * length + rows, scales, inside)
    mean = tl.sum(queries, 0) * (1 / tl.minimum(length - block * ROWS, ROWS))
    tl.store(Means + tl.program_id(0).to(tl.int64) * DEPTH + columns, mean)
    own_scores = tl.sum(queries * (keys.to(tl.float32) - load_centre(Centres, head // group, DEPTH)), 1)
    tl.store(OwnScores + head * length + rows, own_scores, inside)


@triton.jit
def _mean_and_spread(tokens, shares):
    """The spread is the mean squared distance from the mean. With no `shares`, the tokens count alike."""
    if shares is None:
        mean = tl.sum(tokens, 0, keep_dims=True) * (1 / tokens.shape[0])
        square = tl.sum(tl.sum(tokens * tokens, 0)) * (1 / tokens.shape[0])
    else:
        mean = tl.sum(tokens * shares[:, None], 0, keep_dims=True)
        square = tl.sum(tl.sum(tokens * shares[:, None] * tokens, 0))
    return mean, tl.maximum(square - tl.sum(mean * mean), tl.fma(square, LOST_IN_ROUNDING, LEAST_SPREAD))


@triton.jit
def _store_front(places, layouts, head, heads, rows, wanted, tokens, DIM: tl.constexpr):
    store_rows(find_head(places.front, layouts.front, head, heads), layouts.front, rows, wanted, tokens, DIM)


@triton.jit
def sort_keys(
    keys, values, Order, Bias, Centres, Scales, Means, Priors, Groups, key_layouts, value_layouts,
    heads, length, groups, front, DIM: tl.constexpr, DEPTH: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The first `groups` groups go behind the `front` rows, which get their means, the other tokens, and then filling.

    For the ranking, Means has each group's mean key less the centre, and Groups has the group that each key went to.
    A prior is the log2 of what a group's attention is weighed by: a mean stands badly for tokens that are far apart.
    """
    head, KeyHead, block, rows = find_rows(keys.given, key_layouts.given, heads, length, ROWS)
    inside, one, centre = rows < length, tl.arange(0, 1), load_centre(Centres, head, DEPTH)
    sources = tl.load(Order + head * length + rows, inside, 0)
    key = load_rows(KeyHead, key_layouts.given, sources, inside, DIM, DEPTH)
    ValueHead = find_head(values.given, value_layouts.given, head, heads)
    value = load_rows(ValueHead, value_layouts.given, sources, inside, VALUE_DIM, VALUE_DEPTH)
    tl.store(Groups + head * length + sources, block, inside)
    if block < groups:
        shares, prior = None, 0.0
        if Bias is not None:  # a group that is all hidden gets zeros
            bias = tl.load(Bias + head * length + rows)
            largest = tl.max(bias)
            weights = tl.exp(bias - tl.where(largest == -float("inf"), 0.0, largest))
            total = tl.maximum(tl.sum(weights), 1.0)
            shares, prior = weights / total, largest * 1.4426950408889634 + tl.log2(total / ROWS)

        SortedValues = find_head(values.sorted, value_layouts.sorted, head, heads)
        store_rows(SortedValues, value_layouts.sorted, front + rows, inside, value, VALUE_DIM)
        mean, value_spread = _mean_and_spread(value.to(tl.float32), shares)
        _store_front(values, value_layouts, head, heads, block + one, one == 0, mean, VALUE_DIM)

        SortedKeys = find_head(keys.sorted, key_layouts.sorted, head, heads)
        if Scales is None:
            store_rows(SortedKeys, key_layouts.sorted, front + rows, inside, key, DIM)
        else:
            steps, scale = to_steps(key.to(tl.float32) - centre, True)
            store_rows(SortedKeys, key_layouts.sorted, front + rows, inside, steps, DEPTH)
            tl.store(Scales + head * (front // ROWS + groups) + front // ROWS + block, scale)
        mean, key_spread = _mean_and_spread(key.to(tl.float32), shares)
        _store_front(keys, key_layouts, head, heads, block + one, one == 0, mean, DIM)
        tl.store(Means + (head * groups + block) * DEPTH + tl.arange(0, DEPTH)[None, :], mean - centre)
        tl.store(Priors + head * groups + block, prior + tl.log2(key_spread) + 0.5 * tl.log2(value_spread))
    else:
        _store_front(keys, key_layouts, head, heads, rows - groups * (ROWS - 1), inside, key, DIM)
        _store_front(values, value_layouts, head, heads, rows - groups * (ROWS - 1), inside, value, VALUE_DIM)
    if block < 2:  # the front is filled up to a pair of groups, with keys that are 0 in int8
        spare = length - groups * (ROWS - 1) + rows
        _store_front(keys, key_layouts, head, heads, spare, spare < front, tl.broadcast_to(centre, key.shape), DIM)
        _store_front(values, value_layouts, head, heads, spare, spare < front, tl.zeros_like(value), VALUE_DIM)
