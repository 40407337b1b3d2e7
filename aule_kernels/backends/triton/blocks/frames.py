"""Reading a head's frame, and rounding its tokens in it. `backends.frames` says what a frame is."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.fast_modes import MAX_HEAD_DIM
from aule_kernels.backends.triton.blocks.numbers import int8_step, to_int8
from aule_kernels.backends.triton.blocks.parts import largest_of_parts, select_parts

# In memory, a frame has three vectors for each operand, and then a flag. A unit is the reciprocal of a factor.
CHANNELS = tl.constexpr(MAX_HEAD_DIM)
CENTRE, FACTOR, UNIT = (tl.constexpr(vector * MAX_HEAD_DIM) for vector in range(3))
QUERY, KEY, VALUE, HAS_OFFSETS = (tl.constexpr(operand * 3 * MAX_HEAD_DIM) for operand in range(4))
FRAME_FLOATS = tl.constexpr(HAS_OFFSETS.value + 16)


@triton.jit
def load_vector(Vector, parts, PART: tl.constexpr):
    """The piece of a frame's vector that goes with one of `parts`."""
    return tl.load(Vector + PART * parts[0].shape[1] + tl.arange(0, parts[PART].shape[1]))[None, :]


@triton.jit
def framed(parts, Operand):
    moved = ()
    for i in tl.static_range(len(parts)):
        centred = parts[i].to(tl.float32) - load_vector(Operand + CENTRE, parts, i)
        moved = moved + (centred * load_vector(Operand + FACTOR, parts, i),)
    return moved


@triton.jit
def only_seen(parts, Seen, rows, length):
    """Zeros for the rows past the end, and for those that `Seen` hides."""
    seen = rows < length
    if Seen is not None:
        seen = tl.load(Seen + rows, seen, 0) != 0
    return select_parts(seen[:, None], parts)


@triton.jit
def products_with(parts, Vector, Factors=None):
    """Of each row with a frame's vector."""
    sums = tl.zeros([parts[0].shape[0]], tl.float32)
    for i in tl.static_range(len(parts)):
        vector = load_vector(Vector, parts, i)
        if Factors is not None:
            vector *= load_vector(Factors, parts, i)
        sums += tl.sum(parts[i].to(tl.float32) * vector, 1)
    return sums


@triton.jit
def offsets_of(framed_keys, Frame):
    return products_with(framed_keys, Frame + QUERY + CENTRE, Frame + QUERY + FACTOR)


@triton.jit
def has_offsets(Frame):
    return tl.load(Frame + HAS_OFFSETS) != 0


@triton.jit
def in_steps(parts, SHARED: tl.constexpr):
    """In int8, and the scale of each row, or the one that they share."""
    peak, steps = largest_of_parts(parts, None if SHARED else 1), ()
    for i in tl.static_range(len(parts)):
        steps = steps + (to_int8(parts[i], peak if SHARED else peak[:, None]),)
    return steps, int8_step(peak)
