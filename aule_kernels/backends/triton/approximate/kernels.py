"""The passes' kernels."""

import triton
import triton.language as tl

POWER_ITERATIONS = tl.constexpr(4)


@triton.jit
def _find_rows(Base, layout, heads, length, ROWS: tl.constexpr):
    """This thread block's head, counted over the batch, a pointer to that head, and its rows."""
    blocks = tl.cdiv(length, ROWS)
    head = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    return head.to(tl.int64), Base + head // heads * layout.batch + head % heads * layout.head, rows


@triton.jit
def _load_rows(Head, layout, rows, inside, DIM: tl.constexpr, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)[None, :]
    return tl.load(Head + rows[:, None] * layout.row + columns * layout.column, inside[:, None] & (columns < DIM), 0.0)


@triton.jit
def _dot(left, right, total, INTERPRETED: tl.constexpr):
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
    values = _load_rows(Head, layout, rows, inside, DIM, DEPTH).to(tl.float32)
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
def project(
    Samples, Metrics, Order, Projections, nodes, size,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Project the `size` samples of one node of a tree on their principal axis, under their head's metric."""
    head, first = tl.program_id(0) // nodes, tl.program_id(0).to(tl.int64) * size
    Samples += head.to(tl.int64) * nodes * size * DEPTH
    columns = tl.arange(0, DEPTH)
    moments, sums = tl.zeros([DEPTH, DEPTH], tl.float32), tl.zeros([DEPTH], tl.float32)
    for start in range(0, size, ROWS):
        slots = start + tl.arange(0, ROWS)
        rows = tl.load(Order + first + slots, slots < size, 0)
        samples = tl.load(Samples + rows[:, None] * DEPTH + columns[None, :], (slots < size)[:, None], 0.0)
        moments = _dot(samples.T, samples, moments, INTERPRETED)
        sums += tl.sum(samples.to(tl.float32), 0)
    covariance = moments - sums[:, None] * (sums / size)[None, :]
    metric = tl.load(Metrics + (head.to(tl.int64) * DEPTH + columns[:, None]) * DEPTH + columns[None, :])

    axis = tl.sum(tl.where(columns[:, None] == columns[None, :], covariance, 0.0), 0)
    for _ in tl.static_range(POWER_ITERATIONS):
        axis = tl.sum(covariance * (axis / tl.maximum(tl.max(tl.abs(axis)), 1e-30))[None, :], 1)
        axis = tl.sum(metric * (axis / tl.maximum(tl.max(tl.abs(axis)), 1e-30))[:, None], 0)
    axis /= tl.maximum(tl.max(tl.abs(axis)), 1e-30)

    for start in range(0, size, ROWS):
        slots = start + tl.arange(0, ROWS)
        rows = tl.load(Order + first + slots, slots < size, 0)
        samples = tl.load(Samples + rows[:, None] * DEPTH + columns[None, :])
        tl.store(Projections + first + slots, tl.sum(samples.to(tl.float32) * axis[None, :], 1), slots < size)


@triton.jit
def nearest(
    Source, Axes, Offsets, Labels, layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, LEAVES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Label each token with the leaf for which token . axis + offset is largest."""
    head, Head, rows = _find_rows(Source, layout, heads, length, ROWS)
    leaves = head * LEAVES + tl.arange(0, LEAVES)
    axes = tl.load(Axes + leaves[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :])
    closeness = _dot(_load_rows(Head, layout, rows, rows < length, DIM, DEPTH), axes.T, None, INTERPRETED)
    labels = tl.argmax(closeness + tl.load(Offsets + leaves)[None, :], 1)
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
        values = _load_rows(SortedHead, sorted_layout, rows, inside, DIM, DEPTH)
        tl.store(Head + origins[:, None] * layout.row + columns * layout.column, values, stored)
    else:
        values = _load_rows(Head, layout, origins, inside, DIM, DEPTH)
        tl.store(SortedHead + rows[:, None] * sorted_layout.row + columns, values, stored)
        pools = tl.min(rows) // POOL + tl.arange(0, ROWS // POOL)[:, None]
        sizes = tl.minimum(length - pools * POOL, POOL)
        means = tl.sum(values.to(tl.float32).reshape(ROWS // POOL, POOL, DEPTH), 1) / sizes
        tl.store(Means + (head * tl.cdiv(length, POOL) + pools) * DIM + columns, means, (sizes > 0) & (columns < DIM))
