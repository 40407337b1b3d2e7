"""python wrong_indices.py CASE: one call with wrong indices on the GPU, whose failure ends the process's use of it."""

import functools
import sys

import torch

from aule_kernels import flash_attn


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def rows(*shape):
    return torch.ones(*shape, 1, 64, dtype=torch.float16, device="cuda")


def cached(appended=1, **changes):
    given = {"cache_seqlens": integers(3, 17), "block_table": integers([0, 1], [2, 3])} | changes
    new = rows(2, appended)
    return functools.partial(flash_attn.flash_attn_with_kvcache, new, rows(4, 16), rows(4, 16), new, new, **given)


def packed(query_starts, key_starts):
    tokens, starts = rows(9), (integers(*query_starts), integers(*key_starts))
    return lambda: flash_attn.flash_attn_varlen_func(tokens, tokens, tokens, *starts, 9, 9)


def unpaged(**changes):
    return cached(block_table=None, cache_seqlens=integers(3, 3), **changes)


# For each: a right call, a wrong one of the same kind, and what its failure says.
CASES = {
    "full": lambda: (cached(), cached(cache_seqlens=integers(3, 32)), "no room"),
    "missing page": lambda: (cached(), cached(block_table=integers([0, 1], [2, -1])), "names a page"),
    "shared slot": lambda: (
        cached(3, cache_seqlens=integers(14, 17), block_table=integers([0, 3], [2, 3])),
        cached(3, cache_seqlens=integers(15, 17), block_table=integers([0, 3], [2, 3])),
        "the same slot",
    ),
    "shared row": lambda: (
        unpaged(cache_batch_idx=integers(3, 1)),
        unpaged(cache_batch_idx=integers(1, 1)),
        "the same slot",
    ),
    "left pad": lambda: (unpaged(cache_leftpad=integers(0, 3)), unpaged(cache_leftpad=integers(0, 4)), "cache_leftpad"),
    "falling": lambda: (packed((0, 4, 9), (0, 4, 8)), packed((0, 6, 5), (0, 4, 8)), "cu_seqlens_q"),
    "too long": lambda: (packed((0, 4, 9), (0, 4, 9)), packed((0, 4, 9), (0, 4, 10)), "cu_seqlens_k"),
}

if __name__ == "__main__":
    right, wrong, words = CASES[sys.argv[1]]()
    assert right().isfinite().all()
    print(f"expecting {words}", flush=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wrong()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
