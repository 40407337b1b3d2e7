"""The kernels that find, for each block of queries, the key blocks that it attends to exactly."""

import math

import triton
import triton.language as tl

from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.approximate.kernels import dot
from aule_kernels.backends.triton.portable.scores import LOG2_E

KEY_BLOCK = tl.constexpr(mode.KEY_BLOCK)
LOG_BLOCK = tl.constexpr(math.log(mode.KEY_BLOCK))
CLEAR_BLOCK = tl.constexpr(math.log(mode.KEY_BLOCK) - 1e-5)  # the least, after rounding, if no key has a bias
CHUNK = tl.constexpr(512)


@triton.jit
def _pool_scores(
    queries, Keys, Bias, first, key_pools, DIM: tl.constexpr, POOLS: tl.constexpr, INTERPRETED: tl.constexpr
):
    pools, columns = first + tl.arange(0, POOLS), tl.arange(0, queries.shape[1])[None, :]
    keys = tl.load(Keys + pools[:, None] * DIM + columns, (pools < key_pools)[:, None] & (columns < DIM), 0.0)
    scores = dot(queries, keys.T, None, INTERPRETED)
    if Bias is not None:
        scores += tl.load(Bias + pools, pools < key_pools, 0.0)[None, :] * LOG2_E
    return tl.where((pools < key_pools)[None, :], scores, -float("inf"))


@triton.jit
def weigh(
    QueryPools, KeyPools, PoolBias, Importance, group, query_pools, key_pools, blocks, scale,
    DIM: tl.constexpr, DEPTH: tl.constexpr, BLOCKS: tl.constexpr,
    PER_QUERY_BLOCK: tl.constexpr, PER_KEY_BLOCK: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """For `BLOCKS` blocks of queries, the attention that their pools pay to each key block's. `scale` is in base 2."""
    SLOTS: tl.constexpr = 8  # rows for each block of queries: its pools, padded to a power of two
    POOLS: tl.constexpr = 64  # of keys, at a time
    tl.static_assert(PER_QUERY_BLOCK <= SLOTS)
    query_blocks = tl.cdiv(query_pools, PER_QUERY_BLOCK)
    head = (tl.program_id(0) // tl.cdiv(query_blocks, BLOCKS)).to(tl.int64)
    first_block = tl.program_id(0) % tl.cdiv(query_blocks, BLOCKS) * BLOCKS
    slots, columns = tl.arange(0, BLOCKS * SLOTS), tl.arange(0, DEPTH)[None, :]
    pools = (first_block + slots // SLOTS) * PER_QUERY_BLOCK + slots % SLOTS
    real = (slots % SLOTS < PER_QUERY_BLOCK) & (pools < query_pools)
    Queries = QueryPools + (head * query_pools + pools[:, None]) * DIM + columns
    queries = (tl.load(Queries, real[:, None] & (columns < DIM), 0.0) * scale).to(tl.bfloat16)
    Keys = KeyPools + head // group * key_pools * DIM
    if PoolBias is not None:
        PoolBias += head // group * key_pools

    row_max, row_sum = tl.full([BLOCKS * SLOTS], -float("inf"), tl.float32), tl.zeros([BLOCKS * SLOTS], tl.float32)
    for first in range(0, key_pools, POOLS):
        scores = _pool_scores(queries, Keys, PoolBias, first, key_pools, DIM, POOLS, INTERPRETED)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(scores - new_max[:, None]), 1)
        row_max = new_max

    factors, rows = tl.where(real, 1 / row_sum, 0.0), first_block + tl.arange(0, BLOCKS)[:, None]
    for first in range(0, blocks * PER_KEY_BLOCK, POOLS):
        scores = _pool_scores(queries, Keys, PoolBias, first, key_pools, DIM, POOLS, INTERPRETED)
        shares = tl.exp2(scores - row_max[:, None]) * factors[:, None]
        shares = tl.sum(shares.reshape(BLOCKS * SLOTS, POOLS // PER_KEY_BLOCK, PER_KEY_BLOCK), 2)
        shares = tl.sum(shares.reshape(BLOCKS, SLOTS, POOLS // PER_KEY_BLOCK), 1)
        own = first // PER_KEY_BLOCK + tl.arange(0, POOLS // PER_KEY_BLOCK)[None, :]
        tl.store(
            Importance + (head * query_blocks + rows) * blocks + own, shares, (rows < query_blocks) & (own < blocks)
        )


@triton.jit
def _ranks(Importance, start, blocks):
    """The bits of a float that is not negative are in its order. So is a NaN's, less its sign."""
    own = start + tl.arange(0, CHUNK)
    bits = tl.load(Importance + own, own < blocks, 0.0).to(tl.int32, bitcast=True)
    return tl.where(own < blocks, bits & 0x7FFFFFFF, -1)


@triton.jit
def choose(
    Importance, KeyBias, Bias, Lists, Needed, group, query_blocks, listed, blocks, leftover, kept, front, front_blocks
):
    """For one block of queries, its list of key blocks and the bias of the front's tokens."""
    row = tl.program_id(0).to(tl.int64)
    Importance, Bias, Lists = Importance + row * blocks, Bias + row * front, Lists + row * (2 + listed)
    if Needed is not None:
        kept = tl.maximum(tl.load(Needed + row // query_blocks), kept)
    # The least importance that is kept, a bit at a time: much less work than a sort.
    least, above, resident = blocks * 0, blocks * 0, _ranks(Importance, 0, blocks)
    for place in range(31):
        guess = least | 2**30 >> place
        count = tl.sum((resident >= guess).to(tl.int32))
        for start in range(CHUNK, blocks, CHUNK):
            count += tl.sum((_ranks(Importance, start, blocks) >= guess).to(tl.int32))
        least, above = tl.where(count >= kept, guess, least), tl.where(count >= kept, above, count)

    masked_count, clear_count, ties_left = front_blocks, front_blocks * 0, kept - above
    for start in range(0, front, CHUNK):
        own, ranks = start + tl.arange(0, CHUNK), _ranks(Importance, start, blocks)
        ties = (ranks == least).to(tl.int32)
        chosen = (ranks > least) | ((ties != 0) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(Lists + 2 + own, own, own < front_blocks)
        if KeyBias is None:
            bias = tl.where(own >= blocks + leftover, -float("inf"), tl.where(own < blocks, LOG_BLOCK, 0.0))
            clear = chosen
        else:
            bias = tl.load(KeyBias + row // query_blocks // group * (front + blocks * KEY_BLOCK) + own, own < front)
            clear = chosen & (bias >= CLEAR_BLOCK)
            masked = chosen & ~clear
            tl.store(Lists + 1 + masked_count + tl.cumsum(masked.to(tl.int32), 0), front_blocks + own, masked)
            masked_count += tl.sum(masked.to(tl.int32))
        tl.store(Lists + 2 + listed - clear_count - tl.cumsum(clear.to(tl.int32), 0), front_blocks + own, clear)
        tl.store(Bias + own, tl.where(chosen, -float("inf"), bias), own < front)
        clear_count, ties_left = clear_count + tl.sum(clear.to(tl.int32)), ties_left - tl.sum(ties)
    tl.store(Lists + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, masked_count, clear_count))
