"""Attention to a KV cache: the call, its checks, and its definition, one sequence at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import UNBOUNDED, Options, Problem, Tensors, describe
from aule_kernels.core.rotary import check_tables, rotate

Attend = Callable[[Tensors, Options], tuple[Tensor, Tensor | None]]


def _capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    """The keys that one sequence has room for."""
    return k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])


class CacheTensors(NamedTuple):
    """With FlashAttention's names and layout, (batch, length, heads, head_dim).

    A cache is a stack of pages. Without a `block_table`, each sequence has one page, which holds all its keys.
    """

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None = None  # to append
    v: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    cache_seqlens: Tensor | None = None  # where each sequence ends before the call. If None, the cache is full
    cache_batch_idx: Tensor | None = None  # each sequence's one page
    cache_leftpad: Tensor | None = None  # where each sequence starts
    block_table: Tensor | None = None  # each sequence's pages
    alibi_slopes: Tensor | None = None

    @property
    def appended(self) -> int:
        return 0 if self.k is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        return _capacity(self.k_cache, self.block_table)


class CacheOptions(NamedTuple):
    attention: Options
    interleaved: bool = True  # of the rotary pairs
    splits: int = 0  # of the keys, among thread blocks. 0 leaves it to the kernel

    @property
    def queries_advance(self) -> bool:
        """Whether each query is rotated for its own position. FlashAttention otherwise gives all the first one's."""
        given = self.attention
        return given.causal or (given.window_left, given.window_right) != (UNBOUNDED, UNBOUNDED)

    def reach(self, call: CacheTensors) -> int:
        """How many of a sequence's last keys its queries can see."""
        left = self.attention.window_left
        return call.capacity if left == UNBOUNDED else min(left + call.q.shape[1], call.capacity)


class Span(NamedTuple):
    """Where one sequence's keys lie, before any are appended."""

    pages: list[int]  # from the one that holds `start`: those before a window may have been given back
    start: int  # the first key that a query sees
    stop: int

    def slot(self, position: int, page_size: int) -> tuple[int, int]:
        return self.pages[position // page_size - self.start // page_size], position % page_size


INDICES = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table")
_NEEDS = {"k": ("v", "cache_seqlens"), "v": ("k",), "rotary_cos": ("rotary_sin", "k"), "rotary_sin": ("rotary_cos",)}


def _check_shapes(call: CacheTensors) -> None:
    given = {name: tensor for name, tensor in call._asdict().items() if tensor is not None}
    for name, tensor in given.items():
        if tensor.device != call.q.device:
            raise InputError(f"{name} is on {tensor.device}, but must be on q's device, {call.q.device}.")
        if missing := [other for other in _NEEDS.get(name, ()) if other not in given]:
            raise InputError(f"{name} needs {missing[0]} too.")
        if name in ("cache_batch_idx", "cache_leftpad") and "block_table" in given:
            raise InputError(f"{name} cannot be used with block_table.")

    (batch, _, _, head_dim), (pages, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    table_width = call.block_table.shape[-1:] if call.block_table is not None and call.block_table.ndim else (1,)
    expected = {
        **dict.fromkeys(("k_cache", "v_cache"), ((pages, page_size, kv_heads, head_dim), call.q.dtype)),
        **dict.fromkeys(("k", "v"), ((batch, call.appended, kv_heads, head_dim), call.q.dtype)),
        **dict.fromkeys(("cache_seqlens", "cache_batch_idx", "cache_leftpad"), ((batch,), torch.int32)),
        "block_table": ((batch, *table_width), torch.int32),
    }
    for name, (shape, dtype) in expected.items():
        if name in given and (given[name].shape, given[name].dtype) != (shape, dtype):
            found = f"{given[name].dtype} of shape {tuple(given[name].shape)}"
            raise InputError(f"{name} must be {dtype} of shape {shape}, but is {found}.")
    if pages < batch and call.block_table is None and call.cache_batch_idx is None:
        raise InputError(f"k_cache holds {pages} sequences, but q has {batch}.")
    if call.appended > call.capacity:
        raise InputError(f"k has {call.appended} keys, but the cache has room for {call.capacity}.")
    if call.rotary_cos is not None and call.rotary_sin is not None:
        check_tables("rotary_cos and rotary_sin", call.rotary_cos, call.rotary_sin, call.capacity, head_dim)


def describe_cached(call: CacheTensors, options: CacheOptions) -> Problem:
    """Check all but the tensors' values, and describe the attention as if the cache were full."""
    _check_shapes(call)
    batch, (_, _, kv_heads, head_dim) = call.q.shape[0], call.k_cache.shape
    full = call.q.new_empty(head_dim).expand(batch, kv_heads, call.capacity, head_dim)
    return describe(Tensors(call.q.transpose(1, 2), full, full, slopes=call.alibi_slopes), options.attention, False)


def check_length(name: str, length: object, k_cache: Tensor, k: Tensor | None, block_table: Tensor | None) -> None:
    if not isinstance(length, (int, np.integer)):
        raise InputError(f"{name} must be a whole number or an int32 tensor, not {length!r}.")
    capacity, appended = _capacity(k_cache, block_table), 0 if k is None else k.shape[1]
    if not 0 <= length <= capacity - appended:
        room = f"the cache has room for {capacity} keys, and {appended} are to be appended"
        raise InputError(f"{name} is {length}, but {room}.")


def find_spans(call: CacheTensors, options: CacheOptions) -> list[Span]:
    """Reads and checks the lengths and indices, which on a GPU synchronises."""
    batch, (page_count, page_size, *_) = call.q.shape[0], call.k_cache.shape
    stops = [call.capacity] * batch if call.cache_seqlens is None else call.cache_seqlens.tolist()
    starts = [0] * batch if call.cache_leftpad is None else call.cache_leftpad.tolist()
    if call.block_table is not None:
        table_name, tables = "block_table", call.block_table.tolist()
    else:
        slots = range(batch) if call.cache_batch_idx is None else call.cache_batch_idx.tolist()
        table_name, tables = "cache_batch_idx", [[slot] for slot in slots]

    spans = []
    for entry, (table, start, stop) in enumerate(zip(tables, starts, stops, strict=True)):
        check_length(f"cache_seqlens[{entry}]", stop, call.k_cache, call.k, call.block_table)
        if not 0 <= start <= stop:
            raise InputError(f"cache_leftpad[{entry}] is {start}, but must be between 0 and the length, {stop}.")
        end = stop + call.appended
        start = max(start, min(end - options.reach(call), stop))
        pages = table[start // page_size : -(-end // page_size)] if start < end else []
        if wrong := [page for page in pages if not 0 <= page < page_count]:
            raise InputError(f"{table_name}[{entry}] names {wrong[0]}, but the cache has 0 to {page_count - 1}.")
        if call.rotary_cos is not None and call.rotary_sin is not None:
            positions = stop + (call.q.shape[1] if options.queries_advance else 1)
            check_tables("rotary_cos and rotary_sin", call.rotary_cos, call.rotary_sin, positions, call.q.shape[3])
        spans.append(Span(pages, start, stop))
    _check_slots(call, spans)
    return spans


def _new_slots(call: CacheTensors, span: Span) -> list[tuple[int, int]]:
    return [span.slot(span.stop + index, call.k_cache.shape[1]) for index in range(call.appended)]


def _check_slots(call: CacheTensors, spans: list[Span]) -> None:
    owners: dict[tuple[int, int], int] = {}
    for entry, span in enumerate(spans):
        for slot in _new_slots(call, span):
            if slot in owners:
                raise InputError(
                    f"Sequences {owners[slot]} and {entry} both append to row {slot[1]} of page {slot[0]}, so one key "
                    "would be lost. Give each sequence its own copy of a page that it appends to."
                )
            owners[slot] = entry


def check_indices_on_cpu(call: CacheTensors, options: CacheOptions, on_cpu: dict[str, Tensor]) -> None:
    """For a call on a GPU: those of its indices that were given on the CPU can be read without waiting."""
    _check_shapes(call)
    if all(name in on_cpu or getattr(call, name) is None for name in INDICES):
        find_spans(call._replace(**on_cpu), options)
    elif "cache_seqlens" in on_cpu:
        for entry, length in enumerate(on_cpu["cache_seqlens"].tolist()):
            check_length(f"cache_seqlens[{entry}]", length, call.k_cache, call.k, call.block_table)


def _rotated(rows: Tensor, call: CacheTensors, options: CacheOptions, first: int, count: int) -> Tensor:
    if call.rotary_cos is None or call.rotary_sin is None:
        return rows
    cos, sin = (table[first : first + count, None] for table in (call.rotary_cos, call.rotary_sin))
    return rotate(rows, cos, sin, options.interleaved)


def _append(call: CacheTensors, options: CacheOptions, entry: int, span: Span) -> None:
    assert call.k is not None and call.v is not None
    pages, rows = map(list, zip(*_new_slots(call, span), strict=True))
    call.k_cache[pages, rows] = _rotated(call.k[entry], call, options, span.stop, call.appended)
    call.v_cache[pages, rows] = call.v[entry]


def _gathered(cache: Tensor, span: Span, appended: int) -> Tensor:
    rows = cache[span.pages[0]] if len(span.pages) == 1 else cache[span.pages].flatten(0, 1)
    skipped = span.start % max(cache.shape[1], 1)
    return rows[None, skipped : skipped + span.stop + appended - span.start].transpose(1, 2)


def attend_by_sequence(call: CacheTensors, options: CacheOptions, attend: Attend) -> tuple[Tensor, Tensor | None]:
    """Append to the cache, and give each sequence's keys to `attend`. The LSE is (batch, heads, queries)."""
    batch, queries, heads, _ = call.q.shape
    spans = find_spans(call, options)
    for entry, span in enumerate(spans if call.appended else ()):
        _append(call, options, entry, span)

    out = call.q.new_empty(call.q.shape)
    lse = call.q.new_empty(batch, heads, queries, dtype=torch.float32) if options.attention.return_lse else None
    for entry, span in enumerate(spans):
        query = _rotated(call.q[entry], call, options, span.stop, queries if options.queries_advance else 1)
        key, value = (_gathered(cache, span, call.appended) for cache in (call.k_cache, call.v_cache))
        slopes = None if call.alibi_slopes is None else call.alibi_slopes.expand(batch, heads)[entry]
        own_out, own_lse = attend(Tensors(query.transpose(0, 1)[None], key, value, slopes=slopes), options.attention)
        out[entry] = own_out[0].transpose(0, 1)
        if lse is not None and own_lse is not None:
            lse[entry] = own_lse[0]
    return out, lse
