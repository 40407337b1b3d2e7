"""Arithmetic on fp16 pairs, and between integers and floats, in the fewest instructions."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import in_lanes

# Beside 1.5 * 2^23, a float's low bits are an integer. So adding it rounds, and an integer sum that starts from its
# bits can be read as a float. Either is much faster than a conversion.
INTEGER_ZERO = tl.constexpr(12582912.0)
INTEGER_ZERO_BITS = tl.constexpr(0x4B400000)
SMALLEST_UNIT = tl.constexpr(2.0**-100)


@triton.jit
def rounded_bits(values):
    """INTEGER_ZERO_BITS plus the nearest integer."""
    return (values + INTEGER_ZERO).to(tl.int32, bitcast=True)


@triton.jit
def magnitude_bits(values):
    """Integers in the order of the magnitudes, with NaN above all. A maximum of floats would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest(values, AXIS: tl.constexpr = None):
    return tl.max(magnitude_bits(values), AXIS).to(tl.float32, bitcast=True)


@triton.jit
def larger(left, right):
    return tl.maximum(magnitude_bits(left), magnitude_bits(right)).to(tl.float32, bitcast=True)


@triton.jit
def to_int8(values, peak):
    """In steps of `int8_step(peak)`. int8 cannot hold a NaN, so `peak` must come from `largest`, and carry it."""
    return tl.fma(values, 127 / tl.maximum(peak, SMALLEST_UNIT), INTEGER_ZERO).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def int8_step(peak):
    return peak / 127


@triton.jit
def exp2_fp16(values, C: tl.constexpr):
    if C.ptx:
        return tl.inline_asm_elementwise("ex2.approx.f16x2 $0, $1;", "=r,r", [values], tl.float16, True, 2)
    else:
        return tl.exp2(values.to(tl.float32)).to(tl.float16)


@triton.jit
def _max(left, right):
    return tl.maximum(left, right)


@triton.jit
def row_max_fp16(tile, C: tl.constexpr):
    if C.ptx:  # tl.max would convert each element to fp32
        tile = tl.reduce(in_lanes(tile), 1, _max)
    return tl.max(tile.to(tl.float32), 1)
