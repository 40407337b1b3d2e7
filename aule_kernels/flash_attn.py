"""FlashAttention 2.8's functions, with its signatures and meaning, on every device.

The layout is (batch, length, heads, head_dim), or (tokens, heads, head_dim) for the varlen forms. Causality,
windows and ALiBi align bottom-right. With `return_attn_probs` the result is (output, LSE, None): the LSE is
+inf for a row with no keys, and the last item stands for a dropout record that only FlashAttention's own
tests read.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aule_kernels.api.arguments import make_options, make_tensors
from aule_kernels.backends.tiling import spans
from aule_kernels.core.errors import InputError, UnsupportedError
from aule_kernels.dispatch.ops import attend

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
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


def _check_rank(name: str, tensor: Tensor, dimensions: Sequence[str]) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != len(dimensions):
        given = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise InputError(f"{name} must be a tensor of ({', '.join(dimensions)}), but {given}.")


def _unpacked(name: str, packed: Tensor, dimensions: Sequence[str]) -> tuple[Tensor, ...]:
    _check_rank(name, packed, (*dimensions[:-2], str(len(name)), *dimensions[-2:]))
    if packed.shape[-3] != len(name):
        raise InputError(f"{name} must have size {len(name)} before its heads, but has shape {tuple(packed.shape)}.")
    return packed.unbind(-3)


def _starts(name: str, starts: Tensor, tokens: Tensor) -> Tensor:
    _check_rank(name, starts, ("sequences + 1",))
    if starts.dtype != torch.int32 or not len(starts):
        raise InputError(f"{name} must be int32 and start with 0, but is {starts.dtype} with {len(starts)} items.")
    if starts.device.type == "cpu" and not torch.compiler.is_compiling():  # on a GPU this would synchronise
        spans(name, starts, len(tokens))
    return starts.to(tokens.device).contiguous()


def _attention(q: Tensor, k: Tensor, v: Tensor, given: _Options, starts: tuple[Tensor, Tensor] | None = None) -> Any:
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        _check_rank(name, tensor, _VARLEN if starts else _BATCHED)
    dropout_p, scale, causal, window_size, softcap, slopes, deterministic, return_lse = given
    options = make_options(causal, scale, window_size, softcap, dropout_p, deterministic, return_lse, bottom_right=True)
    query, key, value = ((tensor[None] if starts else tensor).transpose(1, 2) for tensor in (q, k, v))
    tensors = make_tensors(query, key, value, None, slopes, options)
    if starts:
        query_starts, key_starts = _starts("cu_seqlens_q", starts[0], q), _starts("cu_seqlens_k", starts[1], k)
        if len(query_starts) != len(key_starts):
            raise InputError(f"cu_seqlens_q has {len(query_starts)} items, and cu_seqlens_k must have as many.")
        tensors = tensors._replace(query_starts=query_starts, key_starts=key_starts)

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
        raise UnsupportedError("block_table is not supported: Aule has no paged attention.")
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
