"""The kernels that grow a tree on a sample of each head's tokens.

Heads are counted over the batch, the queries' first and then the keys'. Every split is at the median of the
principal axis, and is decided on integers, so that any input, NaN included, gives halves of equal size.
"""

import triton
import triton.language as tl

from aule_kernels.backends.triton.approximate.kernels import dot, load_rows

ROWS = tl.constexpr(64)
TWIG = tl.constexpr(128)  # samples in a node that one thread block finishes by itself
TWIG_LEVELS = tl.constexpr(3)
POWER_ITERATIONS = tl.constexpr(4)


@triton.jit
def _unit(values):
    return values / tl.maximum(tl.max(tl.abs(values)), 1e-30)


@triton.jit
def _square(Base, index, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)
    return Base + tl.cast(index, tl.int64) * DEPTH * DEPTH + (columns[:, None] * DEPTH + columns[None, :])


@triton.jit
def _metric(Moments, head, query_heads, group, DEPTH: tl.constexpr):
    """For queries, the covariance of their keys. For keys, the second moment of their queries."""
    of_keys = head >= query_heads
    first = tl.where(of_keys, (head - query_heads) * group, query_heads + head // group)
    metric = tl.load(_square(Moments, first, DEPTH))
    for other in tl.range(first + 1, first + tl.where(of_keys, group, 1), num_stages=1):
        metric += tl.load(_square(Moments, other, DEPTH))
    return _unit(metric)


@triton.jit
def _ordinals(values, SIZE: tl.constexpr):
    """Distinct integers from 0 to 2^30, in the order of the values."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = ((bits ^ (bits >> 31 & 0x7FFFFFFF)) >> 2) + 2**29
    return ordered & -SIZE | tl.arange(0, SIZE)


@triton.jit
def sample(
    Source, Samples, Means, Moments, Order, layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, SAMPLES: tl.constexpr, COVARIANCE: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Evenly spaced tokens of one head, less their mean, so that bfloat16 holds them well."""
    head, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    Head = Source + head // heads * layout.batch + head % heads * layout.head
    sums = tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(0, SAMPLES, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64) * length // SAMPLES
        sums += load_rows(Head, layout, rows, rows < length, DIM, DEPTH).to(tl.float32)
    mean = tl.sum(sums, 0) / SAMPLES
    tl.store(Means + head * DEPTH + columns, mean)

    moments = tl.zeros([DEPTH, DEPTH], tl.float32)
    for start in range(0, SAMPLES, ROWS):
        slots = start + tl.arange(0, ROWS)
        rows = slots.to(tl.int64) * length // SAMPLES
        tokens = load_rows(Head, layout, rows, rows < length, DIM, DEPTH).to(tl.float32)
        centred = (tokens - mean[None, :]).to(tl.bfloat16)
        tl.store(Samples + (head * SAMPLES + slots[:, None]) * DEPTH + columns[None, :], centred)
        tl.store(Order + head * SAMPLES + slots, slots)
        moments = dot(centred.T, centred, moments, INTERPRETED)
    if not COVARIANCE:
        moments += mean[:, None] * (mean * SAMPLES)[None, :]
    tl.store(_square(Moments, head, DEPTH), moments)


@triton.jit
def split(
    Samples, Moments, Order, Projections, query_heads, group, size,
    DEPTH: tl.constexpr, SAMPLES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """Reorder the `size` samples of one node, so that each half lies on one side of a plane."""
    head, columns = tl.program_id(0) // (SAMPLES // size), tl.arange(0, DEPTH)
    Samples += head.to(tl.int64) * SAMPLES * DEPTH + columns[None, :]
    Order += tl.program_id(0).to(tl.int64) * size
    Projections += tl.program_id(0).to(tl.int64) * size
    moments, sums = tl.zeros([DEPTH, DEPTH], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(0, size, ROWS):
        samples = tl.load(Samples + tl.load(Order + start + tl.arange(0, ROWS))[:, None] * DEPTH)
        moments = dot(samples.T, samples, moments, INTERPRETED)
        sums += samples.to(tl.float32)
    total = tl.sum(sums, 0)
    covariance = moments - total[:, None] * (total / size)[None, :]
    metric = _metric(Moments, head, query_heads, group, DEPTH)

    axis = tl.sum(tl.where(columns[:, None] == columns[None, :], covariance, 0.0), 0)
    for _ in tl.static_range(POWER_ITERATIONS):
        axis = tl.sum(metric * _unit(tl.sum(covariance * _unit(axis)[None, :], 1))[:, None], 0)
    for start in range(0, size, ROWS):
        samples = tl.load(Samples + tl.load(Order + start + tl.arange(0, ROWS))[:, None] * DEPTH)
        tl.store(Projections + start + tl.arange(0, ROWS), tl.sum(samples.to(tl.float32) * axis[None, :], 1))
    tl.debug_barrier()

    # The median, a bit at a time: much less work than a sort.
    slots = tl.arange(0, SAMPLES)
    inside = slots < size
    members = tl.load(Order + slots, inside)
    ordinals = tl.where(inside, _ordinals(tl.load(Projections + slots, inside, 0.0), SAMPLES), 2**30)
    median = size * 0
    for place in range(30):
        guess = median | 2**29 >> place
        median = tl.where(tl.sum((ordinals < guess).to(tl.int32)) <= size // 2, guess, median)
    low = ordinals < median
    lows = tl.cumsum(low.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(Order + tl.where(low, lows - 1, size // 2 + slots - lows), members, inside)


@triton.jit
def leaves(
    Samples, Moments, Order, Means, Axes, Offsets, query_heads, group,
    DEPTH: tl.constexpr, SAMPLES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """The last levels under one twig, and for each leaf what `nearest` needs.

    With so few samples, their products with one another fit in registers, and serve every node of every level.
    """
    twig, slots, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TWIG), tl.arange(0, DEPTH)
    head = tl.program_id(0) // (SAMPLES // TWIG)
    members = head.to(tl.int64) * SAMPLES + tl.load(Order + twig * TWIG + slots)
    samples = tl.load(Samples + members[:, None] * DEPTH + columns[None, :])
    metric = _metric(Moments, head, query_heads, group, DEPTH).to(tl.bfloat16)
    weighed = dot(samples, metric, None, INTERPRETED).to(tl.bfloat16)
    products = _unit(dot(weighed, samples.T, None, INTERPRETED))

    node = tl.zeros([TWIG], tl.int32)
    for level in range(TWIG_LEVELS):
        size, together = TWIG >> level, node[:, None] == node[None, :]
        products = tl.where(together, products, 0.0)
        products = tl.where(together, products - (tl.sum(products, 1) / size)[:, None], 0.0)
        products = tl.where(together, products - (tl.sum(products, 0) / size)[None, :], 0.0)
        projections = tl.sum(tl.where(slots[:, None] == slots[None, :], products, 0.0), 0)
        for _ in tl.static_range(POWER_ITERATIONS - 1):  # the matrix is symmetric, so either axis serves
            projections = _unit(tl.sum(products * tl.sum(products * projections[None, :], 1)[:, None], 0))
        ordinals = _ordinals(projections, TWIG)
        rank = tl.sum((together & (ordinals[None, :] < ordinals[:, None])).to(tl.int32), 1)
        node = 2 * node + (rank >= size // 2).to(tl.int32)

    LEAVES: tl.constexpr = 2**TWIG_LEVELS
    own = tl.arange(0, 16)  # the fewest rows that a product takes
    shares = tl.where(own[:, None] == node[None, :], LEAVES / TWIG, 0.0).to(tl.bfloat16)
    axes = dot(shares, weighed, None, INTERPRETED).to(Axes.dtype.element_ty)
    midpoints = dot(shares, samples, None, INTERPRETED) / 2 + tl.load(Means + head * DEPTH + columns)[None, :]
    tl.store(Axes + (twig * LEAVES + own[:, None]) * DEPTH + columns[None, :], axes, (own < LEAVES)[:, None])
    tl.store(Offsets + twig * LEAVES + own, -tl.sum(axes.to(tl.float32) * midpoints, 1), own < LEAVES)
