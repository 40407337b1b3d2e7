"""The kernels that quantise, label, sort and weigh a call's tokens."""

import triton
import triton.language as tl


@triton.jit
def _find_rows(Base, layout, heads, length, ROWS: tl.constexpr):
    """This thread block's head, counted over the batch, a pointer to that head, and its rows."""
    blocks = tl.cdiv(length, ROWS)
    head = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    return head.to(tl.int64), Base + head // heads * layout.batch + head % heads * layout.head, rows


@triton.jit
def load_rows(Head, layout, rows, inside, DIM: tl.constexpr, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)[None, :]
    return tl.load(Head + rows[:, None] * layout.row + columns * layout.column, inside[:, None] & (columns < DIM), 0.0)


@triton.jit
def dot(left, right, total, INTERPRETED: tl.constexpr):
    if INTERPRETED:  # the interpreter cannot multiply bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def quantise(
    Source, Means, Target, Scales, layout, target_layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Queries get a scale each. Keys come with their mean, which softmax ignores, and share a scale by the block."""
    head, Head, rows = _find_rows(Source, layout, heads, length, ROWS)
    inside, columns = rows < length, tl.arange(0, DEPTH)
    values = load_rows(Head, layout, rows, inside, DIM, DEPTH).to(tl.float32)
    if Means is not None:
        values = tl.where(
            inside[:, None], values - tl.load(Means + head * DIM + columns, columns < DIM, 0.0)[None, :], 0.0
        )
    # The maximum drops a NaN, and int8 cannot hold one, so the scale carries it.
    largest = tl.max(tl.abs(values), 1) + tl.sum(values * 0.0, 1)
    if Means is None:
        tl.store(Scales + head * length + rows, largest / 127, inside)
        largest = largest[:, None]
    else:
        largest = tl.max(largest) + tl.sum(largest * 0.0)
        tl.store(Scales + tl.program_id(0), largest / 127)
    steps = tl.floor(values * (127 / tl.maximum(largest, 1e-30)) + 0.5)
    _, TargetHead, _rows = _find_rows(Target, target_layout, heads, length, ROWS)
    tl.store(TargetHead + rows[:, None] * target_layout.row + columns[None, :], steps.to(tl.int8), inside[:, None])


@triton.jit
def nearest(
    Source, Axes, Offsets, Labels, layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, LEAVES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Label each token with the leaf for which token . axis + offset is largest."""
    head, Head, rows = _find_rows(Source, layout, heads, length, ROWS)
    leaves = head * LEAVES + tl.arange(0, LEAVES)
    axes = tl.load(Axes + leaves[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :])
    closeness = dot(load_rows(Head, layout, rows, rows < length, DIM, DEPTH), axes.T, None, INTERPRETED)
    closeness += tl.load(Offsets + leaves)[None, :]
    labels = tl.argmax(tl.where(closeness == closeness, closeness, 0.0), 1)  # NaN has no largest
    tl.store(Labels + head * length + rows, labels.to(tl.uint8), rows < length)


@triton.jit
def permute(
    Tokens, Sorted, Order, Means, layout, sorted_layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """Sorted[i] = Tokens[Order[i]], with the mean of each POOL sorted rows. Without Means, the way back."""
    head, Head, rows = _find_rows(Tokens, layout, heads, length, ROWS)
    _, SortedHead, _rows = _find_rows(Sorted, sorted_layout, heads, length, ROWS)
    inside, columns = rows < length, tl.arange(0, DEPTH)[None, :]
    origins = tl.load(Order + head * length + rows, inside, 0)
    stored = inside[:, None] & (columns < DIM)
    if Means is None:
        values = load_rows(SortedHead, sorted_layout, rows, inside, DIM, DEPTH)
        tl.store(Head + origins[:, None] * layout.row + columns * layout.column, values, stored)
    else:
        values = load_rows(Head, layout, origins, inside, DIM, DEPTH)
        tl.store(SortedHead + rows[:, None] * sorted_layout.row + columns, values, stored)
        pools = tl.min(rows) // POOL + tl.arange(0, ROWS // POOL)[:, None]
        sizes = tl.minimum(length - pools * POOL, POOL)
        means = tl.sum(values.to(tl.float32).reshape(ROWS // POOL, POOL, DEPTH), 1) / sizes
        tl.store(Means + (head * tl.cdiv(length, POOL) + pools) * DIM + columns, means, (sizes > 0) & (columns < DIM))


@triton.jit
def _pool_scores(queries, Keys, first, key_pools, DIM: tl.constexpr, POOLS: tl.constexpr, INTERPRETED: tl.constexpr):
    pools, columns = first + tl.arange(0, POOLS), tl.arange(0, queries.shape[1])[None, :]
    keys = tl.load(Keys + pools[:, None] * DIM + columns, (pools < key_pools)[:, None] & (columns < DIM), 0.0)
    return tl.where((pools < key_pools)[None, :], dot(queries, keys.T, None, INTERPRETED), -float("inf"))


@triton.jit
def weigh(
    QueryPools, KeyPools, Importance, group, query_pools, key_pools, blocks, scale,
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

    peak, total = tl.full([BLOCKS * SLOTS], -float("inf"), tl.float32), tl.zeros([BLOCKS * SLOTS], tl.float32)
    for first in range(0, key_pools, POOLS):
        scores = _pool_scores(queries, Keys, first, key_pools, DIM, POOLS, INTERPRETED)
        raised = tl.maximum(peak, tl.max(scores, 1))
        peak, total = raised, total * tl.exp2(peak - raised) + tl.sum(tl.exp2(scores - raised[:, None]), 1)

    factors, rows = tl.where(real, 1 / total, 0.0), first_block + tl.arange(0, BLOCKS)[:, None]
    for first in range(0, blocks * PER_KEY_BLOCK, POOLS):
        scores = _pool_scores(queries, Keys, first, key_pools, DIM, POOLS, INTERPRETED)
        shares = tl.exp2(scores - peak[:, None]) * factors[:, None]
        shares = tl.sum(shares.reshape(BLOCKS * SLOTS, POOLS // PER_KEY_BLOCK, PER_KEY_BLOCK), 2)
        shares = tl.sum(shares.reshape(BLOCKS, SLOTS, POOLS // PER_KEY_BLOCK), 1)
        own = first // PER_KEY_BLOCK + tl.arange(0, POOLS // PER_KEY_BLOCK)[None, :]
        tl.store(
            Importance + (head * query_blocks + rows) * blocks + own, shares, (rows < query_blocks) & (own < blocks)
        )
