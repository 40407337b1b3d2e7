"""The pass that rewrites keys and values in fp16 or int8.

Softmax ignores a vector that is taken from every key, and what is left is smaller, so it rounds less. Any vector
near the mean serves, so it comes from a small sample of the head. So does the unit that brings the values into
range. Every thread block takes the same sample, which costs less than a launch of its own would.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.block import load_keys, load_values
from aule_kernels.backends.triton.blocks.numbers import SMALLEST_UNIT, int8_step, larger, largest, to_int8
from aule_kernels.backends.triton.blocks.parts import largest_of_parts
from aule_kernels.backends.triton.blocks.tiles import Matrix, Sequence, per_key

PASS_KEYS = tl.constexpr(128)  # for one thread block
# The sample's largest value becomes 2 to 4, which leaves fp16 room for larger values and for their sums.
FP16_UNIT = tl.constexpr(0.5)
# No column's unit is below this share of the largest, so that one that the sample found flat cannot swamp a tile.
SMALLEST_COLUMN = tl.constexpr(2.0**-4)


@triton.jit
def _sample(matrix, C: tl.constexpr):
    """The matrix whose first tile is evenly spaced rows of this one."""
    return Matrix(matrix.base, matrix.row_stride * (matrix.rows // C.keys), matrix.column_stride, C.keys)


@triton.jit
def _means(parts):
    means = ()
    for i in tl.static_range(len(parts)):
        means = means + (tl.sum(parts[i].to(tl.float32), 0) / parts[i].shape[0],)
    return means


@triton.jit
def _reframed(parts, centres, factors):
    moved = ()
    for i in tl.static_range(len(parts)):
        moved = moved + ((parts[i].to(tl.float32) - centres[i][None, :]) * factors[i],)
    return moved


@triton.jit
def longest_row(parts):
    squares = tl.zeros([parts[0].shape[0]], tl.float32)
    for i in tl.static_range(len(parts)):
        squares += tl.sum(parts[i].to(tl.float32) * parts[i].to(tl.float32), 1)
    return tl.sqrt(largest(squares))


@triton.jit
def _store_vectors(Target, parts):
    for i in tl.static_range(len(parts)):
        tl.store(Target + i * parts[0].shape[0] + tl.arange(0, parts[i].shape[0]), parts[i])


@triton.jit
def _store_tile(Target, parts, rows, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, Scale):
    """In fp16, or in int8 with one scale. Returns the largest magnitude."""
    peak = largest_of_parts(parts)
    for i in tl.static_range(len(parts)):
        columns = tl.arange(0, parts[i].shape[1]) + i * parts[0].shape[1]
        if Target.dtype.element_ty == tl.int8:
            narrowed = to_int8(parts[i], peak)
        else:
            narrowed = parts[i].to(tl.float16)
        tl.store(Target + rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE, narrowed)
    if Target.dtype.element_ty == tl.int8:
        tl.store(Scale, int8_step(peak))
    return peak


@triton.jit
def operand_position(keys):
    """Where each key's weight goes, if a lane is to keep its own weights for the next product.

    Of each 16 columns, a lane gets 2t, 2t + 1, 2t + 8 and 2t + 9 from one product, and an int8 operand wants 4t to
    4t + 3. The sum over keys does not mind their order, so the values are stored in that one.
    """
    return keys & ~14 | (keys & 6) << 1 | (keys & 8) >> 2


@triton.jit
def _value_frame(sample, C: tl.constexpr):
    """Each column's centre and unit. In fp16 they are 0 and a power of two, so that no value is rounded."""
    centres, units = _means(sample), ()
    if C.int8_values:
        spreads = _reframed(sample, centres, (1.0, 1.0))
        least = tl.maximum(largest_of_parts(spreads) * SMALLEST_COLUMN, SMALLEST_UNIT)
        for i in tl.static_range(len(sample)):
            units = units + (tl.maximum(largest(spreads[i], 0), least),)
        return centres, units
    else:
        zeros = ()
        for i in tl.static_range(len(sample)):
            zeros = zeros + (tl.zeros_like(centres[i]),)
        peak = tl.maximum(largest_of_parts(_reframed(sample, zeros, (1.0, 1.0))), SMALLEST_UNIT)
        unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * FP16_UNIT
        for i in tl.static_range(len(sample)):
            units = units + (zeros[i] + unit,)
        return zeros, units


@triton.jit
def convert(inputs, converted, layouts, shape, scale, C: tl.constexpr):
    """`scale` gives scores in base 2."""
    tiles, kv_heads = shape.keys // C.keys, shape.heads // shape.group
    blocks = tl.cdiv(tiles * C.keys, PASS_KEYS)
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sequence = Sequence(head // kv_heads, 0, shape.queries, 0, shape.keys)
    key_rows = per_key(inputs.key, layouts.key, sequence, head % kv_heads)
    value_rows = per_key(inputs.value, layouts.value, sequence, head % kv_heads)

    key_centres = _means(load_keys(_sample(key_rows, C), 0, False, C))
    value_centres, value_units = _value_frame(load_values(_sample(value_rows, C), 0, 0, False, C), C)
    if block == 0:
        Frame = converted.frames + head * C.frame_pitch
        _store_vectors(Frame, key_centres)
        _store_vectors(Frame + C.key_pitch, value_centres)
        _store_vectors(Frame + C.key_pitch + C.value_pitch, value_units)
    value_factors = ()
    for i in tl.static_range(len(value_units)):
        value_factors = value_factors + (
            tl.div_rn(tl.full(value_units[i].shape, 1.0, tl.float32), value_units[i])[None, :],
        )

    key_peak, value_peak, rows = tl.zeros([], tl.float32), tl.zeros([], tl.float32), tl.arange(0, C.keys)
    for tile in range(block * (PASS_KEYS // C.keys), tl.minimum((block + 1) * (PASS_KEYS // C.keys), tiles)):
        place = tl.cast(head, tl.int64) * tiles + tile
        key = _reframed(load_keys(key_rows, tile, False, C), key_centres, (scale, scale))
        value = _reframed(load_values(value_rows, tile, 0, False, C), value_centres, value_factors)
        Keys = converted.keys + place * (C.keys * C.key_pitch)
        Values, ValueScale = converted.value_tiles + place * (C.keys * C.value_pitch), converted.value_scales + place
        peak = _store_tile(Keys, key, rows, C.key_pitch, 1, converted.key_scales + place)
        key_peak = larger(key_peak, int8_step(peak) if C.int8_scores else longest_row(key))
        if C.int8_values:
            peak = _store_tile(Values, value, operand_position(rows) if C.ptx else rows, 1, C.keys, ValueScale)
        else:
            peak = _store_tile(Values, value, rows, C.value_pitch, 1, ValueScale)
        value_peak = larger(value_peak, peak)
    tl.store(converted.key_peaks + tl.program_id(0), key_peak)
    tl.store(converted.value_peaks + tl.program_id(0), value_peak)
