"""The pass that finds each key head's frame. `backends.frames` is its definition."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aule_kernels.backends import frames
from aule_kernels.backends.triton.blocks.frames import (
    CENTRE,
    CHANNELS,
    FACTOR,
    FRAME_FLOATS,
    HAS_OFFSETS,
    KEY,
    QUERY,
    UNIT,
    VALUE,
)
from aule_kernels.backends.triton.blocks.numbers import SMALLEST_UNIT, largest
from aule_kernels.backends.triton.blocks.scores import NEG_INF
from aule_kernels.backends.triton.mode import Aids, Mode
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Pointer, constants, layout
from aule_kernels.backends.triton.runtime.program import Program
from aule_kernels.core.problem import Problem, Tensors

SAMPLE, STAGGER, OUTLIER = map(tl.constexpr, (frames.SAMPLE, frames.STAGGER, frames.OUTLIER))
FLATTEST, FEW_TOKENS = map(tl.constexpr, (frames.FLATTEST, frames.FEW_TOKENS))
CENTRED_SIZE, CENTRING_GAIN = map(tl.constexpr, (frames.CENTRED_SIZE, frames.CENTRING_GAIN))
SPREAD_PER_DEVIATION = tl.constexpr(math.sqrt(math.pi / 2))
# The sample's largest value becomes 2 to 4, which leaves fp16 room for larger values and for their sums.
FP16_UNIT = tl.constexpr(0.5)
# No value column's unit is below this share of the largest, so that one that the sample found flat cannot swamp a tile.
SMALLEST_COLUMN = tl.constexpr(2.0**-4)


class Sample(NamedTuple):
    centre: Any
    spread: Any
    peaks: Any  # each channel's largest distance from the centre


@triton.jit
def _places(length, Seen):
    """-1 for a stretch whose keys are all hidden."""
    stretch = tl.arange(0, SAMPLE)
    places = ((stretch * SAMPLE + stretch * STAGGER % SAMPLE).to(tl.int64) * length // (SAMPLE * SAMPLE)).to(tl.int32)
    if Seen is not None:
        size, last = tl.cdiv(length, SAMPLE), tl.full([SAMPLE, 64], -1, tl.int32)
        for first in range(0, size, 64):
            within = first + tl.arange(0, 64)[None, :]
            keys = stretch[:, None] * size + within
            last = tl.where(tl.load(Seen + keys, (within < size) & (keys < length), 0) != 0, keys, last)
        places = tl.where(tl.load(Seen + places) != 0, places, tl.max(last, 1))
    return places


@triton.jit
def _share(counted):
    return 1 / tl.maximum(tl.sum(counted.to(tl.float32)), 1.0)


@triton.jit
def _evened(sizes, fewness, DIM: tl.constexpr):
    return tl.where(tl.arange(0, CHANNELS) < DIM, sizes + tl.sum(sizes / DIM) * fewness * fewness, 0.0)


@triton.jit
def _sample(Tokens, layout, entry, heads, places, length, DIM: tl.constexpr, CENTRED: tl.constexpr = True):
    columns = tl.arange(0, CHANNELS)[None, :]
    Rows = Tokens + entry * layout.batch + heads * layout.head + places.to(tl.int64) * layout.row
    tokens = tl.load(Rows[:, None] + columns * layout.column, (places >= 0)[:, None] & (columns < DIM), 0.0)
    peaks = largest(tokens.to(tl.float32), 1)
    finite = (places >= 0) & (peaks < -NEG_INF)
    usable = finite & (peaks <= tl.sum(tl.where(finite, peaks, 0.0) * _share(finite)) * OUTLIER)
    tokens, share = tl.where(usable[:, None], tokens.to(tl.float32), 0.0), _share(usable)
    centre = tl.sum(tokens * share, 0) if CENTRED else tl.zeros([CHANNELS], tl.float32)
    deviations = tl.where(usable[:, None], tl.abs(tokens - centre[None, :]), 0.0)
    spread, fewness = tl.sum(deviations * share, 0) * SPREAD_PER_DEVIATION, tl.maximum(share, 1.0 / length) * FEW_TOKENS
    return Sample(centre, _evened(spread, fewness, DIM), _evened(tl.max(deviations, 0), fewness, DIM))


@triton.jit
def _store(Operand, centre, unit):
    columns, ones = tl.arange(0, CHANNELS), tl.full([CHANNELS], 1.0, tl.float32)
    tl.store(Operand + CENTRE + columns, centre)
    tl.store(Operand + FACTOR + columns, tl.div_rn(ones, ones * unit))
    tl.store(Operand + UNIT + columns, ones * unit)


@triton.jit
def _relative(sizes):
    return sizes / tl.maximum(tl.max(sizes), SMALLEST_UNIT) + FLATTEST


@triton.jit
def _size(sizes):
    return tl.sqrt(tl.sum(sizes) * tl.max(sizes))


@triton.jit
def find_frames(
    Query, Key, Value, Seen, Frames, query_layout, key_layout, value_layout, kv_heads, group, queries, keys, scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, INT8_VALUES: tl.constexpr,
):  # fmt: skip
    """Without `Query`, the keys are only centred. Values for fp16 get a power of two, so that none is rounded."""
    key_head = tl.program_id(0).to(tl.int64)
    entry, head, Frame = key_head // kv_heads, key_head % kv_heads, Frames + key_head * FRAME_FLOATS
    if Seen is not None:
        Seen += key_head * keys
    places = _places(keys, Seen)
    key = _sample(Key, key_layout, entry, head, places, keys, DIM)
    if Query is None:
        _store(Frame + KEY, key.centre, 1.0)
    else:
        members = head * group + tl.arange(0, SAMPLE) % group
        query = _sample(Query, query_layout, entry, members, _places(queries, None), queries, DIM)
        uncentred = tl.maximum(tl.abs(query.centre), query.spread)
        least = tl.maximum(_size(query.spread * key.spread * scale) * CENTRING_GAIN, CENTRED_SIZE)
        centred = _size(uncentred * key.spread * scale) > least
        balance = tl.sqrt(_relative(key.spread) / _relative(tl.where(centred, query.spread, uncentred)))
        _store(Frame + KEY, key.centre, balance)
        _store(Frame + QUERY, tl.where(centred, query.centre, 0.0), 1 / balance)
        tl.store(Frame + HAS_OFFSETS, centred.to(tl.float32))
    if Value is not None:
        value = _sample(Value, value_layout, entry, head, places, keys, VALUE_DIM, INT8_VALUES)
        peaks = tl.maximum(value.peaks, SMALLEST_UNIT)
        if INT8_VALUES:
            _store(Frame + VALUE, value.centre, tl.maximum(peaks, tl.max(peaks) * SMALLEST_COLUMN))
        else:
            power = (tl.max(peaks).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            _store(Frame + VALUE, value.centre, power * FP16_UNIT)


class Framing(NamedTuple):
    problem: Problem
    mode: Mode
    int8_scores: bool = True
    values: torch.dtype | None = None  # what they are converted to

    @property
    def floats(self) -> int:
        return int(self.problem.batch * self.problem.kv_heads * FRAME_FLOATS.value)

    @property
    def seen_argument(self) -> Pointer | None:
        """Exact attention rounds no hidden key into the others' scale, so it has no use for this."""
        hides = self.mode.key_bias if self.mode.listed else frames.hides_keys(self.problem)
        return Pointer(torch.bool, aligned=False) if hides and self.int8_scores else None

    def seen(self, tensors: Tensors, aids: Aids) -> Tensor | None:
        if self.seen_argument is None:
            return None
        return aids.key_bias > -frames.HIDDEN_BIAS if self.mode.listed else frames.seen_keys(self.problem, tensors.mask)

    @property
    def program(self) -> Program:
        problem, tokens = self.problem, Pointer(self.problem.dtype, self.problem.aligned)
        arguments = {
            "Query": tokens if self.int8_scores else None,
            "Key": tokens,
            "Value": tokens if self.values else None,
            "Seen": self.seen_argument,
            "Frames": FLOATS,
            **{
                f"{name}_layout": layout(getattr(problem, f"{name}_strides"), problem.dtype)
                for name in Tensors._fields[:3]
            },
            **{name: getattr(problem, name) for name in ("kv_heads", "group", "queries", "keys")},
            "scale": abs(float(problem.scale)),
            **constants(DIM=problem.head_dim, VALUE_DIM=problem.value_dim, INT8_VALUES=self.values == torch.int8),
        }
        return Program(find_frames, problem.batch * problem.kv_heads, arguments, {"num_warps": 8, "num_stages": 1})
