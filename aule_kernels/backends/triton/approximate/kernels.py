"""The kernels that walk over all of a call's tokens: they quantise, label and sort them."""

import triton
import triton.language as tl

POOL_ROWS = tl.constexpr(16)  # the fewest that a product takes


@triton.jit
def find_head(Base, layout, head, heads):
    """`head` is counted over the batch."""
    return Base + head // heads * layout.batch + head % heads * layout.head


@triton.jit
def _find_rows(Base, layout, heads, length, ROWS: tl.constexpr):
    """This thread block's head, a pointer to it, and its block of rows."""
    blocks = tl.cdiv(length, ROWS)
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return head.to(tl.int64), find_head(Base, layout, head, heads), block, block * ROWS + tl.arange(0, ROWS)


@triton.jit
def load_rows(Head, layout, rows, inside, DIM: tl.constexpr, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)[None, :]
    return tl.load(Head + rows[:, None] * layout.row + columns * layout.column, inside[:, None] & (columns < DIM), 0.0)


@triton.jit
def _store_rows(Head, layout, rows, inside, values, DIM: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(Head + rows[:, None] * layout.row + columns * layout.column, values, inside[:, None] & (columns < DIM))


@triton.jit
def dot(left, right, total, INTERPRETED: tl.constexpr):
    if INTERPRETED:  # the interpreter cannot multiply bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def _centre(Centres, head, DEPTH: tl.constexpr):
    """Softmax ignores a vector that is taken from every key, and what is left fits in fewer bits."""
    return tl.load(Centres + head * DEPTH + tl.arange(0, DEPTH))[None, :]


@triton.jit
def _to_steps(values, SHARED: tl.constexpr):
    """int8 values, and the scale of each row, or the one that they share."""
    # int8 cannot hold a NaN, so the scale carries it. A maximum of floats would drop it.
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = (tl.max(magnitudes) if SHARED else tl.max(magnitudes, 1)).to(tl.float32, bitcast=True)
    factor = 127 / tl.maximum(largest, 1e-30)
    # Beside 1.5 * 2^23 a float rounds to an integer in its low bits, much faster than it converts to one.
    steps = tl.fma(values, factor if SHARED else factor[:, None], 12582912.0).to(tl.int32, bitcast=True)
    return steps.to(tl.int8), largest / 127


@triton.jit
def quantise(
    Tokens, Centres, Target, Scales, layout, target_layout, scale_stride, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Queries get a scale each. Keys come with a centre, and share a scale by the block."""
    head, Head, block, rows = _find_rows(Tokens, layout, heads, length, ROWS)
    inside = rows < length
    values = load_rows(Head, layout, rows, inside, DIM, DEPTH).to(tl.float32)
    if Centres is not None:
        values = tl.where(inside[:, None], values - _centre(Centres, head, DEPTH), 0.0)
    steps, scales = _to_steps(values, Centres is not None)
    _store_rows(find_head(Target, target_layout, head, heads), target_layout, rows, inside, steps, DEPTH)
    if Centres is None:
        tl.store(Scales + head * scale_stride + rows, scales, inside)
    else:
        tl.store(Scales + head * scale_stride + block, scales)


@triton.jit
def nearest(
    Tokens, Axes, Offsets, Labels, layout, label_stride, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, LEAVES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Label each token with the leaf for which token . axis + offset is largest."""
    STEP: tl.constexpr = 64
    head, Head, block, _ = _find_rows(Tokens, layout, heads, length, ROWS)
    leaves = tl.arange(0, LEAVES)
    axes = tl.load(Axes + (head * LEAVES + leaves[:, None]) * DEPTH + tl.arange(0, DEPTH)[None, :])
    offsets = tl.load(Offsets + head * LEAVES + leaves)
    for start in range(block * ROWS, tl.minimum(block * ROWS + ROWS, length), STEP):
        rows = start + tl.arange(0, STEP)
        tokens = load_rows(Head, layout, rows, rows < length, DIM, DEPTH)
        closeness = dot(tokens, axes.T, None, INTERPRETED) + offsets[None, :]
        # The leaf rides in the low bits, so that a plain maximum finds it, and any input gives a valid one.
        tagged = (closeness.to(tl.int32, bitcast=True) & -LEAVES | leaves[None, :]).to(tl.float32, bitcast=True)
        labels = tl.max(tagged, 1).to(tl.int32, bitcast=True) & LEAVES - 1
        tl.store(Labels + head * label_stride + rows, labels.to(tl.uint8), rows < length)


@triton.jit
def _members(ROWS: tl.constexpr, POOL: tl.constexpr):
    """Pool i has the block's i-th POOL rows, and the last has them all."""
    pools, rows = tl.arange(0, POOL_ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    return (rows // POOL == pools) | (pools == POOL_ROWS - 1)


@triton.jit
def _pool(values, block, length, POOL: tl.constexpr, INTERPRETED: tl.constexpr):
    """Each pool's mean. A sum down the rows would cross warps, and cost more than the copy that it goes with."""
    pools = tl.arange(0, POOL_ROWS)[:, None]
    members = tl.where(_members(values.shape[0], POOL), 1.0, 0.0).to(values.dtype)
    sizes = tl.minimum(tl.maximum(length - block * values.shape[0] - pools * POOL, 1), POOL)
    return dot(members, values, None, INTERPRETED) * (1 / tl.where(pools == POOL_ROWS - 1, values.shape[0], sizes))


@triton.jit
def _pool_under_bias(values, bias, POOL: tl.constexpr, INTERPRETED: tl.constexpr):
    """Each pool's mean, with the exp of `bias` as weights. One that is all hidden gets zeros."""
    bias = tl.where(_members(values.shape[0], POOL), bias[None, :], -float("inf"))
    largest = tl.max(bias, 1)[:, None]
    weights = tl.exp(bias - tl.where(largest == -float("inf"), 0.0, largest)).to(values.dtype)
    return dot(weights, values, None, INTERPRETED) / tl.maximum(tl.sum(weights.to(tl.float32), 1), 1.0)[:, None]


@triton.jit
def _store_pools(Pools, means, head, block, length, DIM: tl.constexpr, ROWS: tl.constexpr, POOL: tl.constexpr):
    own, columns = tl.arange(0, POOL_ROWS)[:, None], tl.arange(0, means.shape[1])[None, :]
    pools, count = block * (ROWS // POOL) + own, tl.cdiv(length, POOL)
    tl.store(
        Pools + (head * count + pools) * DIM + columns, means, (own < ROWS // POOL) & (pools < count) & (columns < DIM)
    )


@triton.jit
def sort_queries(
    Tokens, Order, Sorted, Scales, Pools, layout, sorted_layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, POOL: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Sorted[i] = Tokens[Order[i]]. With Scales, in int8."""
    head, Head, block, rows = _find_rows(Tokens, layout, heads, length, ROWS)
    SortedHead, inside = find_head(Sorted, sorted_layout, head, heads), rows < length
    values = load_rows(Head, layout, tl.load(Order + head * length + rows, inside, 0), inside, DIM, DEPTH)
    if Scales is None:
        _store_rows(SortedHead, sorted_layout, rows, inside, values, DIM)
    else:
        steps, scales = _to_steps(values.to(tl.float32), False)
        _store_rows(SortedHead, sorted_layout, rows, inside, steps, DEPTH)
        tl.store(Scales + head * length + rows, scales, inside)
    _store_pools(Pools, _pool(values, block, length, POOL, INTERPRETED), head, block, length, DIM, ROWS, POOL)


@triton.jit
def sort_keys(
    Tokens, Order, Bias, Sorted, Front, Centres, Scales, Pools, layout, sorted_layout, front_layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, POOL: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Keys or values. Whole blocks go into Sorted, behind the room for the front.

    Front gets the mean of each whole block, then the tokens that are left over, then zeros to fill a block.
    """
    head, Head, block, rows = _find_rows(Tokens, layout, heads, length, ROWS)
    SortedHead, FrontHead = find_head(Sorted, sorted_layout, head, heads), find_head(Front, front_layout, head, heads)
    inside, slots, blocks = rows < length, tl.arange(0, ROWS), length // ROWS
    filled = blocks + length % ROWS
    front_blocks = tl.cdiv(filled, ROWS)
    values = load_rows(Head, layout, tl.load(Order + head * length + rows, inside, 0), inside, DIM, DEPTH)
    if Bias is None:
        means = _pool(values, block, length, POOL, INTERPRETED)
    else:
        means = _pool_under_bias(values, tl.load(Bias + head * tl.cdiv(length, ROWS) * ROWS + rows), POOL, INTERPRETED)
    own = tl.arange(0, POOL_ROWS)
    if Pools is not None:
        _store_pools(Pools, means - _centre(Centres, head, DEPTH), head, block, length, DIM, ROWS, POOL)
    if block < blocks:
        _store_rows(FrontHead, front_layout, block + own * 0, own == POOL_ROWS - 1, means, DIM)
        if Scales is None:
            _store_rows(SortedHead, sorted_layout, front_blocks * ROWS + rows, inside, values, DIM)
        else:
            steps, scale = _to_steps(values.to(tl.float32) - _centre(Centres, head, DEPTH), True)
            _store_rows(SortedHead, sorted_layout, front_blocks * ROWS + rows, inside, steps, DEPTH)
            tl.store(Scales + head * (front_blocks + blocks) + front_blocks + block, scale)
    else:
        _store_rows(FrontHead, front_layout, blocks + slots, inside, values, DIM)
    if block == 0:
        spare = filled + slots
        _store_rows(FrontHead, front_layout, spare, spare < front_blocks * ROWS, tl.zeros_like(values), DIM)


@triton.jit
def put_back(
    Tokens, Order, Sorted, layout, sorted_layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Tokens[Order[i]] = Sorted[i]."""
    head, Head, _, rows = _find_rows(Tokens, layout, heads, length, ROWS)
    inside = rows < length
    values = load_rows(find_head(Sorted, sorted_layout, head, heads), sorted_layout, rows, inside, DIM, DEPTH)
    _store_rows(Head, layout, tl.load(Order + head * length + rows, inside, 0), inside, values, DIM)
