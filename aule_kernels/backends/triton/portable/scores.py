"""From products to scores: softcap, ALiBi, masks and the band. And dropout.

Rows and keys come as broadcastable index tensors, so the same code serves a transposed tile.
"""

import triton
import triton.language as tl

from aule_kernels.core import dropout

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NEG_INF = tl.constexpr(float("-inf"))

MIX_A = tl.constexpr(dropout.MIX_A)
MIX_B = tl.constexpr(dropout.MIX_B)
KEY_STEP = tl.constexpr(dropout.KEY_STEP)
DRAW_SHIFT = tl.constexpr(32 - dropout.DRAW_BITS)


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * MIX_A
    bits = (bits ^ bits >> 15) * MIX_B
    return bits ^ bits >> 15


@triton.jit
def find_place(extras, rule, entry, head, heads, queries, keys, C: tl.constexpr):
    """What the scores of one head of one sequence depend on."""
    Mask, Slopes, Seed = extras
    mask_offset, slope, stream = 0, 0.0, 0
    if Mask is not None:
        mask_offset = (
            tl.cast(entry, tl.int64) * rule.mask_layout.batch + tl.cast(head, tl.int64) * rule.mask_layout.head
        )
    if Slopes is not None:
        slope = tl.load(Slopes + entry * rule.slope_strides[0] + head * rule.slope_strides[1])
    if Seed is not None:
        stream = _mix(_mix(tl.load(Seed).to(tl.uint32)) + (entry * heads + head).to(tl.uint32))
    return queries, keys, keys - queries if C.bottom_right else 0, mask_offset, slope, stream


@triton.jit
def keep_factors(rows, keys, place, rule):
    """The hash of aule_kernels.core.dropout.kept."""
    draws = _mix(_mix(place[5] + rows.to(tl.uint32)) ^ keys.to(tl.uint32) * KEY_STEP) >> DRAW_SHIFT
    return tl.where(draws.to(tl.int32) >= rule.drop_below, rule.keep_scale, 0.0)


@triton.jit
def tanh(x):
    """Accurate near 0 too, where the form with exp loses its low bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def to_scores(products, scale, rows, keys, extras, place, rule, EDGE: tl.constexpr, C: tl.constexpr):
    """In natural units or in base 2, as the config says; -inf for what a row does not see."""
    Mask, Slopes, _ = extras
    query_count, key_count, shift, mask_offset, slope, _stream = place
    if C.softcap:
        scores = rule.softcap * tanh(products * (scale / rule.softcap))
    else:
        scores = products * (scale if C.natural_units else scale * LOG2_E)
    ahead = keys - (rows + shift)
    if Slopes is not None:
        scores -= slope * tl.abs(ahead).to(tl.float32)
    if Mask is not None:
        entries = Mask + mask_offset + keys.to(tl.int64) * rule.mask_layout.column
        if C.mask_rows:
            entries = entries + tl.minimum(rows, query_count - 1).to(tl.int64) * rule.mask_layout.row
        mask = tl.load(entries, keys < key_count, other=0) if EDGE else tl.load(entries)
        if C.additive:
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, NEG_INF)
    if EDGE:
        visible = keys < key_count
        if C.has_left:
            visible = visible & (ahead >= -rule.left)
        if C.has_right:
            visible = visible & (ahead <= rule.right)
        scores = tl.where(visible, scores, NEG_INF)
    return scores


@triton.jit
def exp(difference, C: tl.constexpr):
    """Of a difference of scores."""
    return tl.exp2(difference * LOG2_E if C.natural_units else difference)
