"""The two ways from a tile of scores to weights.

Softmax gives the same answer whatever is subtracted from a row's scores. The online softmax subtracts the running
maximum only to keep exp in range, and pays for a maximum and a rescale on every tile. The fixed-maximum softmax
leaves `row_max` as it is, and the row sums that it needs anyway show if a weight grew too large. The online one
then redoes that one tile. `row_max` is never above the row's log-sum-exp, so nothing that matters underflows.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LOG2_E = gl.constexpr(1.4426950408889634)
NEG_INF = gl.constexpr(float("-inf"))
LARGEST_SUM = gl.constexpr(2.0**100)
LOWEST_MAX = gl.constexpr(-(2.0**100))  # under a bias, since -inf less a maximum of -inf would be NaN


@gluon.constexpr_function
def weight_limit(dtype: gl.dtype, trains: bool) -> float:
    """fp16 ends at 65504. bf16 has fp32's range, and leaves the rest of it to the values.

    Gradients need a row that one key fills to come out as exactly that key's value, so there such a weight must be 1.
    """
    if trains:
        return 2.0**11 if dtype == gl.float16 else 2.0**8
    return 65000.0 if dtype == gl.float16 else 2.0**48


@gluon.jit
def lane_sums(weights):
    """Row sums that stay apart in the four lanes that share a row, so a tile needs no shuffle."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def per_row(values, like):
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def pack(weights, DTYPE: gl.constexpr):
    """Round to 16 bits, a pair to each even element. The odd ones are dead, and take no register.

    Carried round a loop as fp16, each pair would be split and joined again on every tile.
    """
    PTX: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2;" if gl.float16 == DTYPE else "cvt.rn.bf16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(PTX + " mov.b32 $1, 0;", "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpack(pairs, like, LAYOUT: gl.constexpr):
    halves = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], like.dtype, is_pure=True, pack=2)
    return gl.convert_layout(halves, LAYOUT, assert_trivial=True)


@gluon.jit
def fixed_max_weights(products, scale, row_max, bias=None):
    exponents = gl.fma(products, scale * LOG2_E, (row_max * -LOG2_E)[:, None])
    return gl.exp2(exponents if bias is None else gl.fma(bias[None, :], LOG2_E, exponents))


@gluon.jit
def online_weights(scores, old_max):
    """The weights, the new maximum, and the factor for all that was summed before.

    In natural units, since a mask of `finfo.min` times log2(e) would overflow.
    """
    row_max = gl.maximum(old_max, gl.max(scores, 1))
    finite_max = gl.where(row_max == NEG_INF, 0.0, row_max)
    return gl.exp2((scores - finite_max[:, None]) * LOG2_E), row_max, gl.exp2((old_max - finite_max) * LOG2_E)


@gluon.jit
def too_coarse(row_max):
    """Infinite where a maximum is so large that adding a logarithm to it would be lost in rounding."""
    return gl.where(gl.abs(row_max) < 65536.0, 0.0, -NEG_INF)


@gluon.jit
def raise_max(sums, old_max):
    """The new maximum, and the factor, that bring a row's sum for this tile down to 1."""
    tile_sum = gl.convert_layout(gl.sum(sums, 1), old_max.type.layout, assert_trivial=True)
    row_max = old_max + gl.log(gl.maximum(tile_sum, 1.0))
    return row_max, gl.exp2((old_max - row_max) * LOG2_E)
