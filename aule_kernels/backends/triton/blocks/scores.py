"""From products to scores: softcap, ALiBi, masks and the band. And dropout.

Rows and keys come as broadcastable index tensors, so the same code serves a transposed tile.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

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


class Scoring(NamedTuple):
    """What the scores of one head of one sequence depend on. A field that the config does not use is 0."""

    queries: Any
    keys: Any
    shift: Any  # the position of query 0
    mask: Any
    slope: Any
    dropout_stream: Any


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * MIX_A
    bits = (bits ^ bits >> 15) * MIX_B
    return bits ^ bits >> 15


@triton.jit
def find_scoring(inputs, rule, sequence, entry, head, heads, C: tl.constexpr):
    mask, slope, stream = 0, 0.0, 0
    if C.masked:
        strides = rule.mask_layout
        mask = inputs.mask + (tl.cast(entry, tl.int64) * strides.batch + tl.cast(head, tl.int64) * strides.head)
    if C.alibi:
        slope = tl.load(inputs.slopes + entry * rule.slope_entry_stride + head * rule.slope_head_stride)
    if C.dropout:
        stream = _mix(_mix(tl.load(inputs.seed).to(tl.uint32)) + (entry * heads + head).to(tl.uint32))
    shift = sequence.keys - sequence.queries if C.bottom_right else 0
    return Scoring(sequence.queries, sequence.keys, shift, mask, slope, stream)


@triton.jit
def keep_factors(rows, keys, scoring, rule):
    """The hash of aule_kernels.core.dropout.kept."""
    draws = _mix(_mix(scoring.dropout_stream + rows.to(tl.uint32)) ^ keys.to(tl.uint32) * KEY_STEP) >> DRAW_SHIFT
    return tl.where(draws.to(tl.int32) >= rule.drop_below, rule.keep_scale, 0.0)


@triton.jit
def tanh(x):
    """Accurate near 0 too, where the form with exp loses its low bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def load_mask(rows, keys, scoring, rule, EDGE: tl.constexpr, C: tl.constexpr):
    entries = scoring.mask + keys.to(tl.int64) * rule.mask_layout.column
    if C.mask_rows:
        entries = entries + tl.minimum(rows, scoring.queries - 1).to(tl.int64) * rule.mask_layout.row
    return tl.load(entries, keys < scoring.keys, other=0) if EDGE else tl.load(entries)


@triton.jit
def in_band(rows, keys, scoring, rule, C: tl.constexpr):
    """Whether each key exists, and lies in each row's window."""
    visible, ahead = keys < scoring.keys, keys - (rows + scoring.shift)
    if C.has_left:
        visible = visible & (ahead >= -rule.left)
    if C.has_right:
        visible = visible & (ahead <= rule.right)
    return visible


@triton.jit
def to_scores(products, scale, rows, keys, scoring, rule, MASKED: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    """In natural units or in base 2, as the config says; -inf for what a row does not see."""
    if C.softcap:
        scores = rule.softcap * tanh(products * (scale / rule.softcap))
    else:
        scores = products * (scale if C.natural_units else scale * LOG2_E)
    if C.alibi:
        scores -= scoring.slope * tl.abs(keys - (rows + scoring.shift)).to(tl.float32)
    if MASKED:
        mask = load_mask(rows, keys, scoring, rule, EDGE, C)
        if C.additive:
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, NEG_INF)
    if EDGE:
        scores = tl.where(in_band(rows, keys, scoring, rule, C), scores, NEG_INF)
    return scores


@triton.jit
def exp(difference, NATURAL: tl.constexpr):
    """Of a difference of scores, in natural units or in base 2."""
    return tl.exp2(difference * LOG2_E if NATURAL else difference)
