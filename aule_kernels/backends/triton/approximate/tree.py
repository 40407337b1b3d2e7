"""The kernels that grow a tree on a sample of each head's tokens.

Heads are counted over the batch, the queries' first and then the keys'. Every split is at the median of the
principal axis, and is decided on integers, so that any input, NaN included, gives halves of equal size.

There is little arithmetic here, and the time is in waiting. So a vector is held as the rows of a small matrix,
and its product with a square one is one trip through the tensor cores.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.sparse import grouping
from aule_kernels.backends.triton.approximate.kernels import dot, find_head, load_rows

ROWS = tl.constexpr(128)
VECTOR_ROWS = tl.constexpr(16)  # the fewest that a product takes
TWIG = tl.constexpr(128)  # samples in a node that one thread block finishes by itself
TWIG_LEVELS = tl.constexpr(4)
POWER_ITERATIONS = tl.constexpr(4)
TWIG_ITERATIONS = tl.constexpr(4)
MEDIAN_BITS = tl.constexpr(12)
GOLDEN_STEP = tl.constexpr(grouping.GOLDEN_STEP)


@triton.jit
def _diagonal(square):
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0.0), 1)


@triton.jit
def _normalised(products):
    """A matrix of inner products, scaled so that its powers stay in range; and its diagonal."""
    diagonal = _diagonal(products)
    factor = 1 / tl.maximum(tl.max(diagonal), 1e-30)
    return (products * factor).to(tl.bfloat16), diagonal * factor


@triton.jit
def _square(Base, index, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)
    return Base + tl.cast(index, tl.int64) * DEPTH * DEPTH + (columns[:, None] * DEPTH + columns[None, :])


@triton.jit
def _ordinals(values, BITS: tl.constexpr):
    """Integers below 2^BITS, in the order of the values. They are finest near 0."""
    bits = values.to(tl.int32, bitcast=True)
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)) >> 32 - BITS) + 2 ** (BITS - 1)


@triton.jit
def _spread_over(length, slots, COUNT: tl.constexpr):
    """An even step would fall in with the width of a picture, and find only a few of its columns."""
    return (slots * 2**16 + (slots * GOLDEN_STEP & 0xFFFF)).to(tl.int64) * length // (COUNT * 2**16)


@triton.jit
def sample(
    Tokens, Samples, Centres, Order, layout, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    """Tokens from all along the head, less the mean of a few, so that bfloat16 holds them well."""
    head, part = tl.program_id(0) // (SAMPLES // ROWS), tl.program_id(0) % (SAMPLES // ROWS)
    Head, columns = find_head(Tokens, layout, head, heads), tl.arange(0, DEPTH)
    few, slots = _spread_over(length, tl.arange(0, ROWS), ROWS), part * ROWS + tl.arange(0, ROWS)
    centre = tl.sum(load_rows(Head, layout, few, few < length, DIM, DEPTH).to(tl.float32), 0) / ROWS
    rows = _spread_over(length, slots, SAMPLES)
    centred = load_rows(Head, layout, rows, rows < length, DIM, DEPTH).to(tl.float32) - centre[None, :]
    first = head.to(tl.int64) * SAMPLES
    tl.store(Samples + (first + slots[:, None]) * DEPTH + columns[None, :], centred.to(tl.bfloat16))
    tl.store(Order + first + slots, slots)
    tl.store(Centres + head * DEPTH + columns, centre, part == 0)


@triton.jit
def metric(
    Samples, Centres, Metrics, query_heads, group, DEPTH: tl.constexpr, SAMPLES: tl.constexpr, INTERPRETED: tl.constexpr
):
    """For queries, the covariance of their keys. For keys, the second moment of their queries."""
    head, columns = tl.program_id(0), tl.arange(0, DEPTH)
    of_keys = head >= query_heads
    first = tl.where(of_keys, (head - query_heads) * group, query_heads + head // group)
    count = tl.where(of_keys, group, 1)
    Samples += first.to(tl.int64) * SAMPLES * DEPTH + (tl.arange(0, ROWS)[:, None] * DEPTH + columns[None, :])
    moments = tl.zeros([DEPTH, DEPTH], tl.float32)
    for start in range(0, count * SAMPLES, ROWS):
        samples = tl.load(Samples + start * DEPTH)
        moments = dot(samples.T, samples, moments, INTERPRETED)
    for other in tl.range(first, first + tl.where(of_keys, count, 0), num_stages=1):
        centre = tl.load(Centres + other * DEPTH + columns)
        moments += centre[:, None] * (centre * SAMPLES)[None, :]
    tl.store(_square(Metrics, head, DEPTH), _normalised(moments)[0])


@triton.jit
def split(
    Samples, Metrics, Order, Projections, size, DEPTH: tl.constexpr, SAMPLES: tl.constexpr, INTERPRETED: tl.constexpr
):
    """Reorder the `size` samples of one node, so that each half lies on one side of a plane."""
    head, columns = tl.program_id(0) // (SAMPLES // size), tl.arange(0, DEPTH)
    Samples += head.to(tl.int64) * SAMPLES * DEPTH + columns[None, :]
    Order += tl.program_id(0).to(tl.int64) * size
    Projections += tl.program_id(0).to(tl.int64) * size
    ones = tl.full([VECTOR_ROWS, ROWS], 1.0, tl.float32).to(tl.bfloat16)
    moments, sums = tl.zeros([DEPTH, DEPTH], tl.float32), tl.zeros([VECTOR_ROWS, DEPTH], tl.float32)
    for start in range(0, size, ROWS):
        samples = tl.load(Samples + tl.load(Order + start + tl.arange(0, ROWS))[:, None] * DEPTH)
        moments = dot(samples.T, samples, moments, INTERPRETED)
        sums = dot(ones, samples, sums, INTERPRETED)
    total = tl.max(sums, 0)
    covariance, variances = _normalised(moments - total[:, None] * (total / size)[None, :])
    weights = tl.load(_square(Metrics, head, DEPTH))

    axis = tl.broadcast_to(variances[None, :], [VECTOR_ROWS, DEPTH]).to(tl.bfloat16)
    for _ in range(POWER_ITERATIONS):
        axis = dot(axis, covariance, None, INTERPRETED).to(tl.bfloat16)
        axis = dot(axis, weights, None, INTERPRETED).to(tl.bfloat16)
    for start in range(0, size, ROWS):
        samples = tl.load(Samples + tl.load(Order + start + tl.arange(0, ROWS))[:, None] * DEPTH)
        tl.store(Projections + start + tl.arange(0, ROWS), tl.max(dot(axis, samples.T, None, INTERPRETED), 0))
    tl.debug_barrier()

    # The median, a bit at a time: much less work than a sort. It lies near the mean.
    slots = tl.arange(0, SAMPLES)
    inside = slots < size
    members, projections = tl.load(Order + slots, inside), tl.load(Projections + slots, inside, 0.0)
    ordinals = tl.where(inside, _ordinals(projections - tl.sum(projections) / size, MEDIAN_BITS), 2**MEDIAN_BITS)
    median, spare = size * 0, size // 2
    for place in range(MEDIAN_BITS):
        guess = median | 2 ** (MEDIAN_BITS - 1) >> place
        room = size // 2 - tl.sum((ordinals < guess).to(tl.int32))
        median, spare = tl.where(room >= 0, guess, median), tl.where(room >= 0, room, spare)
    # The first ties fill the low half. One scan counts both them and those below.
    counts = tl.cumsum(tl.where(ordinals < median, 1, tl.where(ordinals == median, 2**16, 0)), 0)
    low = (ordinals < median) | ((ordinals == median) & (counts >> 16 <= spare))
    lows = (counts & 0xFFFF) + tl.minimum(counts >> 16, spare)
    tl.debug_barrier()
    tl.store(Order + tl.where(low, lows - 1, size // 2 + slots - lows), members, inside)


@triton.jit
def _less_mean(values, members, size):
    values = tl.where(members, values, 0.0)
    return tl.where(members, values - (tl.sum(values, 1) / size)[:, None], 0.0)


@triton.jit
def leaves(
    Samples, Metrics, Order, Centres, Axes, Offsets,
    DEPTH: tl.constexpr, SAMPLES: tl.constexpr, INTERPRETED: tl.constexpr,
):  # fmt: skip
    """The last levels under one twig, and for each leaf what `nearest` needs.

    With so few samples, their products with one another fit in registers, and serve every node of every level.
    Each node has a row of its own in the vectors.
    """
    twig, slots, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TWIG), tl.arange(0, DEPTH)
    head, own = tl.program_id(0) // (SAMPLES // TWIG), tl.arange(0, VECTOR_ROWS)
    places = head.to(tl.int64) * SAMPLES + tl.load(Order + twig * TWIG + slots)
    samples = tl.load(Samples + places[:, None] * DEPTH + columns[None, :])
    weights = tl.load(_square(Metrics, head, DEPTH))
    weighed = dot(samples, weights, None, INTERPRETED).to(tl.bfloat16)
    products, norms = _normalised(dot(weighed, samples.T, None, INTERPRETED))

    node = tl.zeros([TWIG], tl.int32)
    for level in range(TWIG_LEVELS):
        size, members = TWIG >> level, own[:, None] == node[None, :]
        projections = _less_mean(norms[None, :], members, size)
        for _ in range(TWIG_ITERATIONS):
            projections = _less_mean(dot(projections.to(tl.bfloat16), products, None, INTERPRETED), members, size)
        ordinals = (node << 20 | _ordinals(tl.sum(projections, 0), 20)) * TWIG + slots
        node = tl.sum((ordinals[None, :] < ordinals[:, None]).to(tl.int32), 1) // (size // 2)

    LEAVES: tl.constexpr = 2**TWIG_LEVELS
    shares = tl.where(own[:, None] == node[None, :], LEAVES / TWIG, 0.0).to(tl.bfloat16)
    means = dot(shares, samples, None, INTERPRETED).to(tl.bfloat16)
    axes = dot(means, weights, None, INTERPRETED).to(Axes.dtype.element_ty)
    midpoints = means.to(tl.float32) / 2 + tl.load(Centres + head * DEPTH + columns)[None, :]
    tl.store(Axes + (twig * LEAVES + own[:, None]) * DEPTH + columns[None, :], axes, (own < LEAVES)[:, None])
    tl.store(Offsets + twig * LEAVES + own, -tl.sum(axes.to(tl.float32) * midpoints, 1), own < LEAVES)
