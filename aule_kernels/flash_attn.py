"""FlashAttention 2.8's functions, with its signatures and meaning, on every device.

The layout is (batch, length, heads, head_dim), or (tokens, heads, head_dim) for the varlen forms. Causality,
windows and ALiBi align bottom-right. With `return_attn_probs` the result is (output, LSE, None): the LSE is
+inf for a row with no keys, and the last item stands for a dropout record that only FlashAttention's own
tests read.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aule_kernels.api.arguments import check_rank, make_options, make_tensors, with_starts
from aule_kernels.api.arrays import as_tensor
from aule_kernels.core.errors import InputError, UnsupportedError
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors, check_indices_on_cpu, check_length
from aule_kernels.dispatch.graph.ops import attend, in_graph
from aule_kernels.dispatch.kv_cache import attend_to_cache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

API_VERSION = "2.8.0"

_BATCHED = ("batch", "length", "heads", "head_dim")
_VARLEN = ("tokens", "heads", "head_dim")


class _Options(NamedTuple):
    dropout_p: float
    scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    slopes: Tensor | None
    deterministic: bool
    return_lse: bool


def _unpacked(name: str, packed: Tensor, dimensions: Sequence[str]) -> tuple[Tensor, ...]:
    check_rank(name, packed, (*dimensions[:-2], str(len(name)), *dimensions[-2:]))
    if packed.shape[-3] != len(name):
        raise InputError(f"{name} must have size {len(name)} before its heads, but has shape {tuple(packed.shape)}.")
    return packed.unbind(-3)


def _attention(q: Tensor, k: Tensor, v: Tensor, given: _Options, starts: tuple[Tensor, Tensor] | None = None) -> Any:
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        check_rank(name, tensor, _VARLEN if starts else _BATCHED)
    dropout_p, scale, causal, window_size, softcap, slopes, deterministic, return_lse = given
    options = make_options(causal, scale, window_size, softcap, dropout_p, deterministic, return_lse, bottom_right=True)
    query, key, value = ((tensor[None] if starts else tensor).transpose(1, 2) for tensor in (q, k, v))
    tensors = make_tensors(query, key, value, None, slopes, options)
    if starts:
        tensors = with_starts(tensors, *starts)

    out, lse = attend(tensors, options)
    out = out.transpose(1, 2).contiguous()
    out = out.squeeze(0) if starts else out
    if not return_lse or lse is None:
        return out
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    return out, lse.squeeze(0) if starts else lse, None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """k and v may have fewer heads than q."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _attention(q, k, v, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, head_dim)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    q, k, v = _unpacked("qkv", qkv, _BATCHED)
    return _attention(q, k, v, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, length, 2, heads, head_dim)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    k, v = _unpacked("kv", kv, _BATCHED)
    return _attention(q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Sequence i spans cu_seqlens[i] to cu_seqlens[i + 1]. The result does not depend on the max_seqlen hints."""
    if block_table is not None:
        raise UnsupportedError("block_table is not supported here. For a paged cache, call flash_attn_with_kvcache.")
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _attention(q, k, v, options, (cu_seqlens_q, cu_seqlens_k))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, head_dim)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    q, k, v = _unpacked("qkv", qkv, _VARLEN)
    return _attention(q, k, v, options, (cu_seqlens, cu_seqlens))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (tokens, 2, heads, head_dim)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    k, v = _unpacked("kv", kv, _VARLEN)
    return _attention(q, k, v, options, (cu_seqlens_q, cu_seqlens_k))


def _given_indices(**indices: Tensor | None) -> dict[str, Tensor]:
    for name, given in indices.items():
        if given is not None:
            check_rank(name, given, ("batch", "pages") if name == "block_table" else ("batch",))
    return {name: given for name, given in indices.items() if given is not None}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the cache at `cache_seqlens`, in place, and attend to all that it then holds.

    With a `block_table`, the caches are (pages, page_size, heads, head_dim). It has no backward pass.
    """
    for name, rows in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if rows is not None or name not in ("k", "v"):
            check_rank(name, rows, _BATCHED)
    if not isinstance(num_splits, numbers.Integral) or num_splits < 0:
        raise InputError(f"num_splits must be a whole number, 0 or more, not {num_splits!r}.")
    indices = _given_indices(cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table)
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        check_length("cache_seqlens", cache_seqlens, k_cache, k, block_table)
        beside = next(iter(indices.values()), q)  # so that indices on the CPU can be checked against it
        cache_seqlens = beside.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    indices |= _given_indices(cache_seqlens=cache_seqlens)
    call = CacheTensors(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos=None if rotary_cos is None else as_tensor("rotary_cos", rotary_cos).contiguous(),
        rotary_sin=None if rotary_sin is None else as_tensor("rotary_sin", rotary_sin).contiguous(),
        alibi_slopes=None if alibi_slopes is None else as_tensor("alibi_slopes", alibi_slopes).float(),
        **{name: given.to(q.device).contiguous() for name, given in indices.items()},
    )
    options = make_options(
        causal, softmax_scale, window_size, softcap, 0.0, False, return_softmax_lse, bottom_right=True
    )
    cache_options = CacheOptions(options, bool(rotary_interleaved), int(num_splits))
    on_cpu = {name: given for name, given in indices.items() if given.is_cpu}
    if on_cpu and not q.is_cpu and not in_graph():
        check_indices_on_cpu(call, cache_options, on_cpu)
    out, lse = attend_to_cache(call, cache_options)
    if not return_softmax_lse or lse is None:
        return out
    return out, lse.masked_fill(lse == -math.inf, math.inf).contiguous()
