"""The kernels that walk over all of a call's tokens: they quantise and label them."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.numbers import int8_step, largest, to_int8


@triton.jit
def find_head(Base, layout, head, heads):
    """`head` is counted over the batch."""
    return Base + head // heads * layout.batch + head % heads * layout.head


@triton.jit
def find_rows(Base, layout, heads, length, ROWS: tl.constexpr):
    """This thread block's head, a pointer to it, and its block of rows."""
    blocks = tl.cdiv(length, ROWS)
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return head.to(tl.int64), find_head(Base, layout, head, heads), block, block * ROWS + tl.arange(0, ROWS)


@triton.jit
def load_rows(Head, layout, rows, inside, DIM: tl.constexpr, DEPTH: tl.constexpr):
    columns = tl.arange(0, DEPTH)[None, :]
    return tl.load(Head + rows[:, None] * layout.row + columns * layout.column, inside[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_rows(Head, layout, rows, inside, values, DIM: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(Head + rows[:, None] * layout.row + columns * layout.column, values, inside[:, None] & (columns < DIM))


@triton.jit
def dot(left, right, total, INTERPRETED: tl.constexpr):
    if INTERPRETED:  # the interpreter cannot multiply bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def load_centre(Centres, head, DEPTH: tl.constexpr):
    """Softmax ignores a vector that is taken from every key, and what is left fits in fewer bits."""
    return tl.load(Centres + head * DEPTH + tl.arange(0, DEPTH))[None, :]


@triton.jit
def to_steps(values, SHARED: tl.constexpr):
    """int8 values, and the scale of each row, or the one that they share."""
    peak = largest(values) if SHARED else largest(values, 1)
    return to_int8(values, peak if SHARED else peak[:, None]), int8_step(peak)


@triton.jit
def quantise(
    Tokens, Centres, Target, Scales, layout, target_layout, scale_stride, heads, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Queries get a scale each. Keys come with a centre, and share a scale by the block."""
    head, Head, block, rows = find_rows(Tokens, layout, heads, length, ROWS)
    inside = rows < length
    values = load_rows(Head, layout, rows, inside, DIM, DEPTH).to(tl.float32)
    if Centres is not None:
        values = tl.where(inside[:, None], values - load_centre(Centres, head, DEPTH), 0.0)
    steps, scales = to_steps(values, Centres is not None)
    store_rows(find_head(Target, target_layout, head, heads), target_layout, rows, inside, steps, DEPTH)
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
    head, Head, block, _ = find_rows(Tokens, layout, heads, length, ROWS)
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
