"""SageAttention 2.2's functions, with its signatures and layouts, on Aule's int8 mode.

A call that the mode does not take is exact, and the report says why. All the variants are one function here: the
arguments that tune SageAttention's own rounding are checked, and Aule rounds in its own way.
"""

from typing import Any

import torch
from torch import Tensor

from aule_kernels.api.arguments import check_rank, make_options, make_tensors, with_starts
from aule_kernels.core.errors import InputError, UnsupportedError
from aule_kernels.core.problem import UNBOUNDED, Options
from aule_kernels.core.settings import make_layer
from aule_kernels.dispatch.graph.ops import attend

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

API_VERSION = "2.2.0"

_INT8 = make_layer({"precision": "int8"})
_NO_WINDOW = (UNBOUNDED, UNBOUNDED)
_LAYOUTS = {"HND": ("batch", "heads", "length", "head_dim"), "NHD": ("batch", "length", "heads", "head_dim")}
_WITHOUT_EFFECT = {
    "quantization_backend": ("triton", "cuda"),
    "qk_quant_gran": ("per_warp", "per_thread"),
    "pv_accum_dtype": ("fp16", "fp32", "fp16+fp32", "fp32+fp16", "fp32+fp32"),
    "smooth_k": (False, True),
    "smooth_v": (False, True),
    "enable_gqa": (False, True),  # grouped heads always work
}


def _asks_for_nothing(given: object) -> bool:
    return given is None or (isinstance(given, (int, float, tuple, list)) and given in (0, _NO_WINDOW, [*_NO_WINDOW]))


def _options(is_causal: bool, sm_scale: float | None, return_lse: bool, keywords: dict[str, Any]) -> Options:
    """SageAttention takes any keyword, and ignores most. We honour SDPA's, and refuse to ignore one that matters."""
    dropout_p, scale = keywords.pop("dropout_p", None) or 0.0, keywords.pop("scale", None)
    for name, given in keywords.items():
        if name not in _WITHOUT_EFFECT and not _asks_for_nothing(given):
            raise UnsupportedError(f"Aule's sageattention does not support the argument {name}.")
        if name in _WITHOUT_EFFECT and given is not None and given not in _WITHOUT_EFFECT[name]:
            raise InputError(f"{name} must be one of {_WITHOUT_EFFECT[name]}, not {given!r}.")
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise InputError(f"sm_scale is {sm_scale} and scale is {scale}. Give one of them.")
    return make_options(is_causal, sm_scale if scale is None else scale, _NO_WINDOW, 0.0, dropout_p, False, return_lse)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Programs put this in SDPA's place, so it honours `attn_mask`, `dropout_p` and `scale` too."""
    if tensor_layout not in _LAYOUTS:
        raise InputError(f'tensor_layout must be "HND" or "NHD", not {tensor_layout!r}.')
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        check_rank(name, tensor, _LAYOUTS[tensor_layout])

    def swapped(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if tensor_layout == "NHD" else tensor

    options = _options(is_causal, sm_scale, return_lse, kwargs)
    out, lse = attend(make_tensors(swapped(q), swapped(k), swapped(v), attn_mask, None, options), options, _INT8)
    out = swapped(out).contiguous()
    return (out, lse) if return_lse else out


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(quantization_backend=quantization_backend, attn_mask=attn_mask, smooth_k=smooth_k)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k, smooth_v=smooth_v)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k, smooth_v=smooth_v)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k)
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """The result does not depend on the max_seqlen hints."""
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        check_rank(name, tensor, ("tokens", "heads", "head_dim"))
    options = _options(is_causal, sm_scale, False, {**kwargs, "smooth_k": smooth_k})
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    query_starts, key_starts = (
        starts.int() if getattr(starts, "dtype", None) == torch.int64 else starts
        for starts in (cu_seqlens_q, cu_seqlens_k)
    )
    tensors = with_starts(make_tensors(query, key, value, None, None, options), query_starts, key_starts)
    return attend(tensors, options, _INT8)[0][0].transpose(0, 1).contiguous()
