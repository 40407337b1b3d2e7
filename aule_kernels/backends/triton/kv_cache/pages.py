"""Finding a sequence's keys in the cache, and appending to it.

Lengths and pages are clamped or masked here, since `validation` finds them in the same way before it checks them.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import cast

APPENDED_HEADS = tl.constexpr(8)  # by one thread block


class Span(NamedTuple):
    """One sequence's positions in the cache."""

    entry: Any
    page: Any  # its only one, where there is no table
    start: Any  # the first key that a query sees
    first_new: Any
    stop: Any


class Places(NamedTuple):
    page: Any
    row: Any
    exists: Any


@triton.jit
def find_span(call, shape, entry):
    page, start, first_new = entry, entry * 0, entry * 0 + shape.capacity
    if call.cache_batch_idx is not None:
        page = tl.load(call.cache_batch_idx + entry)
    if call.cache_seqlens is not None:
        first_new = tl.minimum(tl.maximum(tl.load(call.cache_seqlens + entry), 0), shape.capacity)
    if call.cache_leftpad is not None:
        start = tl.minimum(tl.maximum(tl.load(call.cache_leftpad + entry), 0), first_new)
    stop = tl.minimum(first_new + shape.appended, shape.capacity)
    # What lies before the window is never read: a weight of 0 would not hide a NaN.
    return Span(entry, page, tl.maximum(start, tl.minimum(stop - shape.reach, first_new)), first_new, stop)


@triton.jit
def find_places(call, shape, span, positions, C: tl.constexpr):
    inside = positions < span.stop
    if C.page_size:
        table = call.block_table + tl.cast(span.entry, tl.int64) * (shape.capacity // C.page_size)
        page, row = tl.load(table + positions // C.page_size, inside, other=0), positions % C.page_size
    else:
        page, row = span.page + positions * 0, positions
    return Places(page, row, inside & (page >= 0) & (page < shape.pages))


@triton.jit
def row_starts(Base, layout, batch, row, head):
    offset = tl.cast(batch, tl.int64) * layout.batch + tl.cast(row, tl.int64) * layout.row
    return Base + (offset + tl.cast(head, tl.int64) * layout.head)


@triton.jit
def in_head(wanted, C: tl.constexpr):
    """The mask of a tile with the `wanted` rows."""
    if C.head_dim == C.depth:
        return wanted[:, None]
    else:
        return wanted[:, None] & (tl.arange(0, C.depth) < C.head_dim)[None, :]


@triton.jit
def load_rows(starts, layout, wanted, C: tl.constexpr):
    return tl.load(starts[:, None] + tl.arange(0, C.depth)[None, :] * layout.column, in_head(wanted, C), other=0)


@triton.jit
def store_rows(starts, layout, tile, wanted, C: tl.constexpr):
    tl.store(starts[:, None] + tl.arange(0, C.depth)[None, :] * layout.column, tile, in_head(wanted, C))


@triton.jit
def load_rotated(starts, layout, wanted, call, shape, positions, C: tl.constexpr):
    """`load_rows`, with each row rotated for its position. Reading each column's partner is cheaper than a shuffle."""
    tile = load_rows(starts, layout, wanted, C)
    if C.rotary_pairs:
        columns = tl.arange(0, C.depth)[None, :]
        if C.interleaved:
            pair, is_second, partner = columns // 2, columns % 2 == 1, columns ^ 1
        else:
            pair, is_second = columns % C.rotary_pairs, columns >= C.rotary_pairs
            partner = tl.where(is_second, pair, pair + C.rotary_pairs)
        turns = wanted[:, None] & (columns < 2 * C.rotary_pairs)
        angle = tl.minimum(positions, shape.rotary_positions - 1).to(tl.int64)[:, None] * C.rotary_pairs + pair
        cos = tl.load(call.rotary_cos + angle, turns, other=0).to(tl.float32)
        sin = tl.load(call.rotary_sin + angle, turns, other=0).to(tl.float32)
        partners = tl.load(starts[:, None] + partner * layout.column, turns, other=0).to(tl.float32)
        turned = tile.to(tl.float32) * cos + partners * tl.where(is_second, sin, -sin)
        tile = tl.where(turns, cast(turned, tile.dtype, C), tile)
    return tile


@triton.jit
def append(call, k_layout, v_layout, k_cache_layout, v_cache_layout, shape, C: tl.constexpr):
    """A thread block takes a few heads of one new token."""
    head_blocks = tl.cdiv(shape.kv_heads, APPENDED_HEADS)
    heads = tl.program_id(0) % head_blocks * APPENDED_HEADS + tl.arange(0, APPENDED_HEADS)
    token, entry = tl.program_id(0) // head_blocks % shape.appended, tl.program_id(0) // head_blocks // shape.appended
    span = find_span(call, shape, entry)
    positions = span.first_new + token + heads * 0
    places = find_places(call, shape, span, positions, C)
    wanted = places.exists & (heads < shape.kv_heads)

    key = load_rotated(row_starts(call.k, k_layout, entry, token, heads), k_layout, wanted, call, shape, positions, C)
    value = load_rows(row_starts(call.v, v_layout, entry, token, heads), v_layout, wanted, C)
    store_rows(row_starts(call.k_cache, k_cache_layout, places.page, places.row, heads), k_cache_layout, key, wanted, C)
    store_rows(
        row_starts(call.v_cache, v_cache_layout, places.page, places.row, heads), v_cache_layout, value, wanted, C
    )
