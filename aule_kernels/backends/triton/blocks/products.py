"""Products of tiles. fp32 keeps all its bits: Triton's default for it, tf32, keeps only 11."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl


@triton.jit
def cast(tile, DTYPE: tl.constexpr, C: tl.constexpr):
    if C.emulate_bfloat16 and tl.bfloat16 == DTYPE:
        bits = tile.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return tile.to(DTYPE)


@triton.jit
def _dot(left, right, total, C: tl.constexpr):
    if left.dtype == tl.int8:
        return tl.dot(left, right, total, out_dtype=tl.int32)
    else:
        if C.emulate_bfloat16 and left.dtype == tl.bfloat16:
            left, right = left.to(tl.float32), right.to(tl.float32)
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _thirds(tile, C: tl.constexpr):
    """Three bf16 tiles that sum to an fp32 one exactly. The first is cut off, since rounding it could overflow."""
    high = (tile.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    middle = cast(tile - high, tl.bfloat16, C)
    return cast(high, tl.bfloat16, C), middle, cast(tile - high - middle.to(tl.float32), tl.bfloat16, C)


@triton.jit
def _product_of_thirds(lefts, rights, total, C: tl.constexpr):
    """Six of the nine products, smallest first. The other three are below fp32's last bit."""
    left_high, left_middle, left_low = lefts
    right_high, right_middle, right_low = rights
    result = _dot(left_middle, right_middle, None, C)
    result = _dot(left_high, right_low, _dot(left_low, right_high, result, C), C)
    result = _dot(left_high, right_middle, _dot(left_middle, right_high, result, C), C)
    result = _dot(left_high, right_high, result, C)
    # Matrix units truncate their sums, which would make a long total drift. Triton would fold a plain + into them.
    return result if total is None else tl.fma(result, 1.0, total)


@triton.jit
def product(left, right, total, C: tl.constexpr):
    """`left` times `right`, plus `total` unless that is None."""
    if C.thirds:
        return _product_of_thirds(_thirds(left, C), _thirds(right, C), total, C)
    else:
        return _dot(left, right, total, C)


@triton.jit
def row_products(left, right, total, C: tl.constexpr):
    """`product`, with `right` transposed."""
    if C.thirds:
        high, middle, low = _thirds(right, C)
        return _product_of_thirds(_thirds(left, C), (high.T, middle.T, low.T), total, C)
    else:
        return _dot(left, right.T, total, C)


@triton.jit
def in_lanes(tile):
    """A row of a product lies in four lanes, each with two of every eight columns. Axis 1 then stays in a lane."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@triton.jit
def lane_sums(tile):
    """Eight sums for each row, which take no exchange between lanes."""
    return tl.sum(in_lanes(tile), 1)
