"""The two ways from a tile of scores to weights.

Softmax gives the same answer for any reference subtracted from the scores. A running maximum only keeps
exp in range, and it costs a maximum and a rescale on every tile. `quick` keeps the reference as it is, and
the row sums that it needs anyway show if a weight grew too large. Then `careful` redoes that one tile.
The reference is always a score that the row has seen, so nothing that matters underflows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LOG2_E = gl.constexpr(1.4426950408889634)
NEG_INF = gl.constexpr(float("-inf"))
LARGEST_SUM = gl.constexpr(2.0**100)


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
def quick(products, scale, peak):
    return gl.exp2(gl.fma(products, scale * LOG2_E, (peak * -LOG2_E)[:, None]))


@gluon.jit
def careful(scores, peak):
    """The weights, the raised peak, and the factor for all that was summed before.

    In natural units, since a mask of `finfo.min` times log2(e) would overflow.
    """
    raised = gl.maximum(peak, gl.max(scores, 1))
    reference = gl.where(raised == NEG_INF, 0.0, raised)
    return gl.exp2((scores - reference[:, None]) * LOG2_E), raised, gl.exp2((peak - reference) * LOG2_E)


@gluon.jit
def too_coarse(peak):
    """Infinite where a peak is so large that adding a logarithm to it would be lost in rounding."""
    return gl.where(gl.abs(peak) < 65536.0, 0.0, -NEG_INF)


@gluon.jit
def lowered(sums, peak):
    """The raised peak, and the factor, that bring a row's sum for this tile down to 1."""
    tile_total = gl.convert_layout(gl.sum(sums, 1), peak.type.layout, assert_trivial=True)
    raised = peak + gl.log(gl.maximum(tile_total, 1.0))
    return raised, gl.exp2((peak - raised) * LOG2_E)


@gluon.jit
def _hide(scores, first_row, first_key, mask, shape, C: gl.constexpr):
    """`mask` is a pointer to this head's mask and its row stride, or empty."""
    layout: gl.constexpr = scores.type.layout
    rows = first_row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, layout))[:, None]
    keys = gl.arange(0, C.keys, gl.SliceLayout(0, layout))[None, :]
    visible = keys < shape.keys - first_key
    if len(mask) > 0:
        entries = mask[0] + first_key
        if C.mask_rows:
            entries = entries + gl.minimum(rows, shape.queries - 1) * mask[1]
        values = gl.load(entries + keys, mask=visible, other=0)
        if values.dtype.is_floating():
            scores += values.to(gl.float32)
        else:
            visible = values != 0
    if C.causal:
        visible = keys <= gl.minimum(rows + shape.shift, shape.keys - 1) - first_key
    return gl.where(visible, scores, NEG_INF)


@gluon.jit
def masked(scores, edge, shape, C: gl.constexpr):
    """`edge` is the tile's bias alone, or its place and the mask."""
    if C.mask_blocks:
        return scores + edge[0][None, :]
    else:
        return _hide(scores, *edge, shape, C)
