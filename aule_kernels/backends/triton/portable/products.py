"""Products of tiles. fp32 keeps all its bits: Triton's default for it, tf32, keeps only 11."""

import triton
import triton.language as tl


@triton.jit
def narrow(tile, DTYPE: tl.constexpr, C: tl.constexpr):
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
def _add(left, right):
    """Triton would fold a plain sum into the product that it follows."""
    return left if right is None else tl.fma(left, 1.0, right)


@triton.jit
def _thirds(tile, C: tl.constexpr):
    """Three bf16 tiles that sum to an fp32 one exactly. The first is cut off, since rounding it could overflow."""
    high = (tile.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    middle = narrow(tile - high, tl.bfloat16, C)
    return narrow(high, tl.bfloat16, C), middle, narrow(tile - high - middle.to(tl.float32), tl.bfloat16, C)


@triton.jit
def _product_of_thirds(lefts, rights, total, MIRRORED: tl.constexpr, C: tl.constexpr):
    """Six of the nine products, smallest first. The other three are below fp32's last bit.

    Matrix units truncate their sums, which would make a long `total` drift, so it is added outside them.
    """
    result = _dot(lefts[1], rights[1], None, C)
    for low in tl.static_range(2, 0, -1):
        result = _dot(lefts[0 if MIRRORED else low], rights[low if MIRRORED else 0], result, C)
        result = _dot(lefts[low if MIRRORED else 0], rights[0 if MIRRORED else low], result, C)
    return _add(_dot(lefts[0], rights[0], result, C), total)


@triton.jit
def product(left, right, total, C: tl.constexpr):
    if C.thirds:
        return _product_of_thirds(_thirds(left, C), _thirds(right, C), total, False, C)
    else:
        return _dot(left, right, total, C)


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()


@triton.jit
def _two_sums(left, right, C: tl.constexpr):
    lefts, rights = _halves(left), _halves(right)
    return _add(_dot(lefts[0], rights[0].T, None, C), _dot(lefts[1], rights[1].T, None, C))


@triton.jit
def _lone_products(queries, keys):
    """The rows past the first are 0. One row is so little work that even a slow fp64 unit keeps up."""
    return tl.sum(keys.to(tl.float64) * tl.sum(queries, 0).to(tl.float64)[None, :], 1).to(tl.float32)


@triton.jit
def row_products(left, right, total, C: tl.constexpr, MIRRORED: tl.constexpr = False):
    """`left` times `right` transposed. With the two swapped and `MIRRORED`, it gives the same bits, transposed."""
    if C.lone_query:
        lone = _lone_products(right, left)[:, None] if MIRRORED else _lone_products(left, right)[None, :]
        return _add(lone.broadcast_to(left.shape[0], right.shape[0]), total)
    elif C.thirds:
        high, middle, low = _thirds(right, C)
        return _product_of_thirds(_thirds(left, C), (high.T, middle.T, low.T), total, MIRRORED, C)
    elif left.dtype == tl.float32 and left.shape[1] >= 64:  # the rounding of one long sum shows, so take four
        lefts, rights = _halves(left), _halves(right)
        return _add(_two_sums(lefts[0], rights[0], C) + _two_sums(lefts[1], rights[1], C), total)
    else:
        return _dot(left, right.T, total, C)
