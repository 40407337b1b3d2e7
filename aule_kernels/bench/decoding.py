"""Decoding one token from a paged KV cache, against torch's SDPA on the same keys laid out densely."""

import functools
from collections.abc import Callable

import torch

from aule_kernels.bench.training import Comparison, check_agreement, compare
from aule_kernels.flash_attn import flash_attn_with_kvcache
from aule_kernels.platform.torch_private import stock_sdpa

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
CASES = ((8, 8192, 256), (8, 8192, 16), (1, 32768, 256), (64, 1024, 256))  # batch, keys and page size


def _decoding(name: str, batch: int, keys: int, page_size: int, device: torch.device) -> Comparison:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    query = torch.randn(batch, 1, HEADS, HEAD_DIM, dtype=dtype, device=device)
    caches = torch.randn(2, batch * keys // page_size, page_size, KV_HEADS, HEAD_DIM, dtype=dtype, device=device)
    table = torch.randperm(caches.shape[1], dtype=torch.int32, device=device).view(batch, -1)
    lengths = table.new_full((batch,), keys)
    key, value = (cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches)
    ours = functools.partial(
        flash_attn_with_kvcache, query, caches[0], caches[1], cache_seqlens=lengths, block_table=table
    )
    theirs = functools.partial(stock_sdpa, query.transpose(1, 2), key, value, enable_gqa=True)
    check_agreement(ours(), theirs().transpose(1, 2))
    return compare(name, "torch, dense", ours, theirs, device)


def cases(device: torch.device) -> dict[str, Callable[[], Comparison]]:
    names = [f"batch {batch}, {keys} keys, pages of {page_size}" for batch, keys, page_size in CASES]
    return {name: functools.partial(_decoding, name, *case, device) for name, case in zip(names, CASES, strict=True)}
