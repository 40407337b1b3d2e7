"""The kernels that copy tokens into their groups, and describe each group. A thread block takes one."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.approximate.kernels import (
    find_head,
    find_rows,
    load_centre,
    load_rows,
    store_rows,
)
from aule_kernels.backends.triton.blocks.scores import LOG2_E
from aule_kernels.backends.triton.blocks.softmax import finite

LEAST_SPREAD = tl.constexpr(1e-30)
LOST_IN_ROUNDING = tl.constexpr(2.0**-20)


class OfKeys(NamedTuple):
    """What the pass over the keys has, and the one over the values does not."""

    centres: Any
    value_priors: Any
    means: Any  # of each group, less the centre
    groups: Any  # that each key went to


@triton.jit
def sort_queries(
    Tokens, Order, Sorted, Means, Keys, Centres, OwnScores, Distances,
    layout, sorted_layout, key_layout, heads, group, length, has_own_keys,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Sorted[i] = Tokens[Order[i]].

    OwnScores gets each query's product with its own key, and Distances its squared distance from its group's mean.
    """
    head, Head, block, rows = find_rows(Tokens, layout, heads, length, ROWS)
    SortedHead, inside = find_head(Sorted, sorted_layout, head, heads), rows < length
    sources, columns = tl.load(Order + head * length + rows, inside, 0), tl.arange(0, DEPTH)
    given = load_rows(Head, layout, sources, inside, DIM, DEPTH)
    KeyHead = find_head(Keys, key_layout, head // group, heads // group)
    keys = load_rows(KeyHead, key_layout, sources, inside & (has_own_keys != 0), DIM, DEPTH)
    queries = given.to(tl.float32)
    store_rows(SortedHead, sorted_layout, rows, inside, given, DIM)
    mean = tl.sum(queries, 0) * (1 / tl.minimum(length - block * ROWS, ROWS))
    tl.store(Means + tl.program_id(0).to(tl.int64) * DEPTH + columns, mean)
    own_scores = tl.sum(queries * (keys.to(tl.float32) - load_centre(Centres, head // group, DEPTH)), 1)
    tl.store(OwnScores + head * length + rows, own_scores, inside)
    if Distances is not None:
        deviations = queries - mean[None, :]
        tl.store(Distances + head * length + rows, tl.sum(deviations * deviations, 1), inside)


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
def _shares(bias):
    """Each token's share in its group's mean, and the log2 of their mean weight. If all are hidden, the mean is 0."""
    largest = tl.max(bias)
    weights = tl.exp(bias - finite(largest))
    total = tl.maximum(tl.sum(weights), 1.0)
    return weights / total, largest * LOG2_E + tl.log2(total / bias.shape[0])


@triton.jit
def sort_keys(
    Tokens, Order, Bias, Sorted, Priors, keys, layout, sorted_layout,
    heads, length, groups, front, DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The values, and in a later launch the `keys`. The first `groups` groups go into Sorted, behind `front` rows.

    Those get their means, then the other tokens, and then filling. A prior is the log2 of what a group's attention
    is weighed by in the ranking: a mean stands badly for tokens that are far apart.
    """
    head, Head, block, rows = find_rows(Tokens, layout, heads, length, ROWS)
    SortedHead = find_head(Sorted, sorted_layout, head, heads)
    inside, one = rows < length, tl.arange(0, 1)
    sources = tl.load(Order + head * length + rows, inside, 0)
    tokens, centre = load_rows(Head, layout, sources, inside, DIM, DEPTH), tl.zeros([1, DEPTH], tl.float32)
    if keys is not None:
        centre = load_centre(keys.centres, head, DEPTH)
        tl.store(keys.groups + head * length + sources, block, inside)

    if block < groups:
        shares, log_weight, Prior = None, 0.0, Priors + head * groups + block
        if Bias is not None:
            shares, log_weight = _shares(tl.load(Bias + head * length + rows))
        store_rows(SortedHead, sorted_layout, front + rows, inside, tokens, DIM)
        mean, spread = _mean_and_spread(tokens.to(tl.float32), shares)
        store_rows(SortedHead, sorted_layout, block + one, one == 0, mean, DIM)
        if keys is None:
            tl.store(Prior, 0.5 * tl.log2(spread))
        else:
            tl.store(keys.means + (head * groups + block) * DEPTH + tl.arange(0, DEPTH)[None, :], mean - centre)
            tl.store(Prior, tl.load(keys.value_priors + head * groups + block) + tl.log2(spread) + log_weight)
    else:
        store_rows(SortedHead, sorted_layout, rows - groups * (ROWS - 1), inside, tokens, DIM)
    if block < 2:  # the front is filled up to a pair of groups, with keys that are 0 in int8
        spare = length - groups * (ROWS - 1) + rows
        store_rows(SortedHead, sorted_layout, spare, spare < front, tl.broadcast_to(centre, tokens.shape), DIM)
