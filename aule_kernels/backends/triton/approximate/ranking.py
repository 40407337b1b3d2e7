"""The kernels that find, for each block of queries, the groups of keys that it attends to exactly."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.sparse import ranking
from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.approximate.kernels import dot

GROUP = tl.constexpr(mode.GROUP)
ROUNDING = tl.constexpr(1e-5)  # of the log of a group's weight
OWN_KEY_VOTE = tl.constexpr(ranking.OWN_KEY_VOTE)
# Importance is a whole number, so that votes add up the same in any order. A group of queries has this much to give.
FULL_VOTE = tl.constexpr(2.0**22)
IMPORTANCE_BITS = tl.constexpr(28)
CHUNK = tl.constexpr(1024)


class OwnKeys(NamedTuple):
    """In self-attention, where query i has key i."""

    scores: Any  # by sorted query
    query_order: Any
    groups: Any  # by key


@triton.jit
def _load_groups(Means, Priors, first, groups, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    own = first + tl.arange(0, KEYS)
    means = tl.load(Means + own[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :], (own < groups)[:, None], 0.0)
    return means, tl.load(Priors + own, own < groups, -float("inf"))


@triton.jit
def _whole(shares):
    """NaN counts for nothing. The limit is for scores so large that two passes round them differently."""
    return tl.where(shares > 0, tl.minimum(shares, 8 * FULL_VOTE), 0.0).to(tl.int32)


@triton.jit
def weigh(
    QueryMeans, KeyMeans, Priors, own_keys, Importance, group, queries, groups, scale, has_own_keys,
    DEPTH: tl.constexpr, BLOCKS: tl.constexpr, PER_BLOCK: tl.constexpr, KEY_GROUP: tl.constexpr,
    INTERPRETED: tl.constexpr,
):  # fmt: skip
    """For `BLOCKS` blocks of queries, the attention that the means of their groups pay to those of the keys' groups.

    Means hide an unusual token that attends mostly to itself. So each query also votes for the group of its own key,
    with that key's likely share of its attention. `scale` gives scores in base 2.
    """
    SLOTS: tl.constexpr = 4 if PER_BLOCK <= 4 else 8  # rows for each block of queries: its groups, padded
    KEYS: tl.constexpr = 64  # groups at a time
    tl.static_assert(PER_BLOCK <= SLOTS)
    query_groups = tl.cdiv(queries, GROUP)
    blocks = tl.cdiv(query_groups, PER_BLOCK)
    head = (tl.program_id(0) // tl.cdiv(blocks, BLOCKS)).to(tl.int64)
    first_block, slots = tl.program_id(0) % tl.cdiv(blocks, BLOCKS) * BLOCKS, tl.arange(0, BLOCKS * SLOTS)
    slot_blocks = first_block + slots % BLOCKS
    slot_groups = slot_blocks * PER_BLOCK + slots // BLOCKS
    real = (slots // BLOCKS < PER_BLOCK) & (slot_groups < query_groups)
    QueryMeans += (head * query_groups + slot_groups[:, None]) * DEPTH + tl.arange(0, DEPTH)[None, :]
    means = (tl.load(QueryMeans, real[:, None], 0.0) * scale).to(tl.bfloat16)
    KeyMeans, Priors = KeyMeans + head // group * groups * DEPTH, Priors + head // group * groups
    Importance += head * blocks * groups

    row_max, row_sum = tl.full([BLOCKS * SLOTS], -1e30, tl.float32), tl.zeros([BLOCKS * SLOTS], tl.float32)
    for first in range(0, groups, KEYS):
        keys, priors = _load_groups(KeyMeans, Priors, first, groups, KEYS, DEPTH)
        scores = dot(means, keys.T, None, INTERPRETED) + priors[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(scores - new_max[:, None]), 1)
        row_max = new_max

    # Transposed, a block's slots lie in one thread, and their sum takes no exchange.
    factors, lists = tl.where(real, FULL_VOTE / row_sum, 0.0), first_block + tl.arange(0, BLOCKS)[None, :]
    for first in range(0, groups, KEYS):
        keys, priors = _load_groups(KeyMeans, Priors, first, groups, KEYS, DEPTH)
        scores = dot(keys, means.T, None, INTERPRETED) + priors[:, None]
        shares = tl.sum((tl.exp2(scores - row_max[None, :]) * factors[None, :]).reshape(KEYS, SLOTS, BLOCKS), 1)
        own = first + tl.arange(0, KEYS)[:, None]
        tl.store(Importance + lists * groups + own, _whole(shares), (lists < blocks) & (own < groups))

    if has_own_keys:
        tl.debug_barrier()
        voters = slot_groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        votes = real[:, None] & (voters < queries)
        tokens = tl.load(own_keys.query_order + head * queries + voters, votes, 0)
        own_groups = tl.load(own_keys.groups + head // group * queries + tokens)
        votes &= own_groups < groups  # the other keys are exact anyway
        own_scores = tl.load(own_keys.scores + head * queries + voters, votes, 0.0) * scale
        own_scores += tl.load(Priors + own_groups, votes, 0.0) - tl.log2(KEY_GROUP * 1.0)
        own_shares = OWN_KEY_VOTE * FULL_VOTE / (1 + row_sum[:, None] * tl.exp2(row_max[:, None] - own_scores))
        tl.atomic_add(Importance + slot_blocks[:, None] * groups + own_groups, _whole(own_shares), votes, sem="relaxed")


@triton.jit
def _load_chunk(Importance, start, groups):
    own = start + tl.arange(0, CHUNK)
    return tl.load(Importance + own, own < groups, -1)


@triton.jit
def choose(
    Importance, KeyBias, Bias, Lists, Needed, group, query_blocks, listed, groups, leftover, kept, front,
    KEY_GROUP: tl.constexpr,
):  # fmt: skip
    """For one block of queries, its list of groups and the bias of the front's tokens."""
    row, front_groups = tl.program_id(0).to(tl.int64), front // KEY_GROUP
    log_size = tl.log(KEY_GROUP * 1.0)
    Importance, Bias, Lists = Importance + row * groups, Bias + row * front, Lists + row * (2 + listed)
    if Needed is not None:
        kept = tl.minimum(tl.maximum(tl.load(Needed + row // query_blocks) + 1 & -2, kept), groups)
    # The least importance that is kept, a bit at a time: much less work than a sort.
    least, above, resident = groups * 0, groups * 0, _load_chunk(Importance, 0, groups)
    for place in range(IMPORTANCE_BITS):
        guess = least | 2 ** (IMPORTANCE_BITS - 1) >> place
        count = tl.sum((resident >= guess).to(tl.int32))
        for start in range(CHUNK, groups, CHUNK):
            count += tl.sum((_load_chunk(Importance, start, groups) >= guess).to(tl.int32))
        least, above = tl.where(count >= kept, guess, least), tl.where(count >= kept, above, count)

    # Masked groups fill the list from its start, and clear ones from its end.
    masked_count, first_clear, ties_left = front_groups, front_groups + kept, kept - above
    for start in range(0, front, CHUNK):
        own, importance = start + tl.arange(0, CHUNK), _load_chunk(Importance, start, groups)
        ties = (importance == least).to(tl.int32)
        chosen = (importance > least) | ((ties != 0) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(Lists + 2 + own, own, own < front_groups)
        if KeyBias is None:
            bias = tl.where(own >= groups + leftover, -float("inf"), tl.where(own < groups, log_size, 0.0))
            clear = chosen
        else:
            bias = tl.load(KeyBias + row // query_blocks // group * (front + groups * KEY_GROUP) + own, own < front)
            clear = chosen & (bias >= log_size - ROUNDING)
            masked = chosen & ~clear
            tl.store(Lists + 1 + masked_count + tl.cumsum(masked.to(tl.int32), 0), front_groups + own, masked)
            masked_count += tl.sum(masked.to(tl.int32))
        tl.store(Lists + 2 + first_clear - tl.cumsum(clear.to(tl.int32), 0), front_groups + own, clear)
        tl.store(Bias + own, tl.where(chosen, -float("inf"), bias), own < front)
        first_clear, ties_left = first_clear - tl.sum(clear.to(tl.int32)), ties_left - tl.sum(ties)
    tl.store(Lists + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, masked_count + 1 & -2, front_groups + kept))
