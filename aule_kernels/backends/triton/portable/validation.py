"""The check of a packed call's `cu_seqlens`, on the GPU. It fails as a bad index does in torch."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

CHUNK = tl.constexpr(256)


@triton.jit
def _rises(Starts, sequences, total):
    entries = tl.minimum(tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), sequences - 1)
    first, stop = tl.load(Starts + entries), tl.load(Starts + entries + 1)
    return ((entries > 0) | (first == 0)) & (first <= stop) & (stop <= total)


@triton.jit
def validate(QueryStarts, KeyStarts, sequences, queries, keys):
    tl.device_assert(_rises(QueryStarts, sequences, queries), "Aule: cu_seqlens_q must rise from 0 to at most len(q)")
    tl.device_assert(_rises(KeyStarts, sequences, keys), "Aule: cu_seqlens_k must rise from 0 to at most len(k)")
