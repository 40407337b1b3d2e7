"""The kernels that walk over all of a call's tokens: they quantise and label them."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.frames import FRAME_FLOATS, KEY, QUERY, framed, in_steps, offsets_of, only_seen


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
def quantise_queries(
    Tokens, Frames, Target, Scales, layout, target_layout, heads, group, length,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head, Head, _, rows = find_rows(Tokens, layout, heads, length, ROWS)
    queries = load_rows(Head, layout, rows, rows < length, DIM, DEPTH)
    steps, scales = in_steps(framed((queries,), Frames + head // group * FRAME_FLOATS + QUERY), False)
    store_rows(find_head(Target, target_layout, head, heads), target_layout, rows, rows < length, steps[0], DEPTH)
    tl.store(Scales + head * length + rows, scales, rows < length)


@triton.jit
def quantise_keys(
    Tokens, Seen, Frames, Target, Scales, Offsets, layout, target_layout, heads, length, scale,
    DIM: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A thread block's keys share a scale."""
    head, Head, _, rows = find_rows(Tokens, layout, heads, length, ROWS)
    Frame, keys = Frames + head * FRAME_FLOATS, load_rows(Head, layout, rows, rows < length, DIM, DEPTH)
    if Seen is not None:
        Seen += head * length
    keys = only_seen(framed((keys,), Frame + KEY), Seen, rows, length)
    steps, key_scale = in_steps(keys, True)
    store_rows(find_head(Target, target_layout, head, heads), target_layout, rows, rows < length, steps[0], DEPTH)
    tl.store(Scales + tl.program_id(0), key_scale)
    tl.store(Offsets + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), offsets_of(keys, Frame) * scale)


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
