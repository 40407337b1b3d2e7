"""The checks of `core.kv_cache.find_spans`, on the GPU, for indices that the CPU could not read without waiting.

A failed one stops the GPU's work before anything is written, as a bad index does in torch.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.kv_cache.pages import find_places, find_span

CHUNK = tl.constexpr(128)


@triton.jit
def _check_lengths(call, shape, span, C: tl.constexpr):
    if call.cache_seqlens is not None:
        length = tl.load(call.cache_seqlens + span.entry)
        has_room = (length >= 0) & (length <= shape.capacity - shape.appended)
        tl.device_assert(has_room, "Aule: cache_seqlens is negative, or leaves the KV cache no room for the new keys")
    if call.cache_leftpad is not None:
        start = tl.load(call.cache_leftpad + span.entry)
        tl.device_assert((start >= 0) & (start <= span.first_new), "Aule: cache_leftpad lies outside its sequence")
    if C.rotary_pairs:
        positions = span.first_new + (shape.queries if C.queries_advance else 1)
        tl.device_assert(positions <= shape.rotary_positions, "Aule: rotary_cos and rotary_sin have too few positions")


@triton.jit
def _pages(shape, first, stop, C: tl.constexpr):
    """The first of the pages that hold these positions, how many they are, and their size."""
    size = C.page_size if C.page_size else shape.capacity
    return first // size, tl.where(first < stop, tl.cdiv(stop, size) - first // size, 0), size


@triton.jit
def _check_pages(call, shape, span, C: tl.constexpr):
    first_page, pages, size = _pages(shape, span.start, span.stop, C)
    for start in range(0, pages, CHUNK):
        index = start + tl.arange(0, CHUNK)
        places = find_places(call, shape, span, (first_page + tl.minimum(index, pages - 1)) * size, C)
        tl.device_assert(places.exists, "Aule: block_table or cache_batch_idx names a page that the KV cache lacks")


@triton.jit
def _new_rows(call, shape, span, nth, C: tl.constexpr):
    """The nth page that a sequence appends to, and the rows that it takes there. They may be none."""
    first_page, _, size = _pages(shape, span.first_new, span.stop, C)
    page_start = (first_page + nth) * size
    first, stop = tl.maximum(span.first_new, page_start), tl.minimum(span.stop, page_start + size)
    return find_places(call, shape, span, first, C).page, first - page_start, stop - page_start


@triton.jit
def _check_slots(call, shape, span, C: tl.constexpr):
    """Each page that this sequence appends to, against those of all sequences."""
    _, own_pages, size = _pages(shape, span.first_new, span.stop, C)
    most_pages = tl.cdiv(shape.appended - 1, size) + 1
    for nth in range(own_pages):
        page, first, stop = _new_rows(call, shape, span, nth, C)
        for start in range(0, shape.batch * most_pages, CHUNK):
            index = tl.minimum(start + tl.arange(0, CHUNK), shape.batch * most_pages - 1)
            others = find_span(call, shape, index // most_pages)
            pages, firsts, stops = _new_rows(call, shape, others, index % most_pages, C)
            is_shared = (pages == page) & (tl.maximum(first, firsts) < tl.minimum(stop, stops))
            is_own = index == span.entry * most_pages + nth
            tl.device_assert(is_own | ~is_shared, "Aule: two new keys would go to the same slot of the KV cache")


@triton.jit
def validate(call, shape, C: tl.constexpr):
    """A thread block takes one sequence."""
    span = find_span(call, shape, tl.program_id(0))
    _check_lengths(call, shape, span, C)
    _check_pages(call, shape, span, C)
    if call.k is not None and (call.block_table is not None or call.cache_batch_idx is not None):
        _check_slots(call, shape, span, C)
