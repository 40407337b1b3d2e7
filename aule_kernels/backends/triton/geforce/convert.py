"""The pass that rewrites keys and values in fp16 or int8, in their frame. A thread block takes one tile."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_keys, load_values
from aule_kernels.backends.triton.blocks.frames import FRAME_FLOATS, KEY, VALUE, framed, in_steps, offsets_of, only_seen
from aule_kernels.backends.triton.blocks.parts import largest_of_parts, longest_row, scale_parts
from aule_kernels.backends.triton.blocks.scores import NEG_INF
from aule_kernels.backends.triton.blocks.tiles import Sequence, per_key


@triton.jit
def _store_tile(Target, parts, rows, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr):
    for i in tl.static_range(len(parts)):
        columns = tl.arange(0, parts[i].shape[1]) + i * parts[0].shape[1]
        tl.store(Target + rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE, parts[i])


@triton.jit
def operand_position(keys):
    """Where each key's weight goes, if a lane is to keep its own weights for the next product.

    Of each 16 columns, a lane gets 2t, 2t + 1, 2t + 8 and 2t + 9 from one product, and an int8 operand wants 4t to
    4t + 3. The sum over keys does not mind their order, so the values are stored in that one.
    """
    return keys & ~14 | (keys & 6) << 1 | (keys & 8) >> 2


@triton.jit
def convert(inputs, Seen, Frames, converted, layouts, shape, first_head, scale, C: tl.constexpr):
    """`scale` gives scores in base 2. Key heads are counted over the batch."""
    tiles, kv_heads, place = tl.cdiv(shape.keys, C.keys), shape.heads // shape.group, tl.program_id(0).to(tl.int64)
    head, tile, rows = first_head + tl.program_id(0) // tiles, tl.program_id(0) % tiles, tl.arange(0, C.keys)
    sequence = Sequence(head // kv_heads, 0, shape.queries, 0, shape.keys)
    Frame = Frames + tl.cast(head, tl.int64) * FRAME_FLOATS
    key = load_keys(per_key(inputs.key, layouts.key, sequence, head % kv_heads), tile, True, C)
    value = load_values(per_key(inputs.value, layouts.value, sequence, head % kv_heads), tile, 0, True, C)
    key, value = scale_parts(framed(key, Frame + KEY), scale), framed(value, Frame + VALUE)
    if Seen is not None:
        Seen += tl.cast(head, tl.int64) * shape.keys
    keys = tile * C.keys + rows
    key, value = only_seen(key, Seen, keys, shape.keys), only_seen(value, Seen, keys, shape.keys)

    if C.int8_scores:
        tl.store(
            converted.key_offsets + place * C.keys + rows, tl.where(keys < shape.keys, offsets_of(key, Frame), NEG_INF)
        )
        key, key_size = in_steps(key, True)
    else:
        key_size = longest_row(key)
    if C.int8_values:
        value, value_size = in_steps(value, True)
    else:
        value_size = largest_of_parts(value)
    tl.store(converted.key_sizes + place, key_size)
    tl.store(converted.value_sizes + place, value_size)
    _store_tile(converted.keys + place * (C.keys * C.key_pitch), key, rows, C.key_pitch, 1)
    Values = converted.value_tiles + place * (C.keys * C.value_pitch)
    if C.int8_values:
        _store_tile(Values, value, operand_position(rows) if C.ptx else rows, 1, C.keys)
    else:
        _store_tile(Values, value, rows, C.value_pitch, 1)
