"""From ComfyUI's attention contract, and from torch's, to Aule's."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.attention import get_attn_precision
from torch import Tensor

import aule_kernels as aule

Attention = Callable[..., Tensor]


def _by_head(tensor: Tensor, head_dim: int) -> Tensor:
    """SD3 passes its values already split into heads, beside flat queries."""
    return (tensor if tensor.ndim == 4 else tensor.unflatten(2, (-1, head_dim))).transpose(1, 2)


def _wants_fp32_scores(query: Tensor, attn_precision: torch.dtype | None = None) -> bool:
    """By the layer's choice, by --force-upcast-attention, or because this is a recent Mac."""
    return bool(get_attn_precision(attn_precision, query.dtype) == torch.float32)


def leads_back_to_aule(stock_name: str) -> bool:
    """Under the alias, a race with SageAttention would credit the host with Aule's own work."""
    if stock_name.partition(" ")[0] not in ("attention_sage", "attention_override_sage"):
        return False
    return getattr(sys.modules.get("sageattention"), "sageattn", None) is aule.sageattention.sageattn


def comfyui_attention(
    stock: Attention,
    stock_name: str,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Tensor:
    may_quantise = kwargs.get("low_precision_attention", True) is not False
    if may_quantise and leads_back_to_aule(stock_name):  # and it alone knows which calls it keeps from int8
        layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
        return stock(q, k, v, heads, mask=mask, attn_precision=attn_precision, **layout, **kwargs)

    query, key, value = q, k, v
    if not skip_reshape:
        head_dim = q.shape[-1] // heads
        query, key = _by_head(q, head_dim), _by_head(k, head_dim)
        value = _by_head(v, v.shape[-1] // key.shape[1])
    if key.shape[0] != query.shape[0]:  # one prompt for the whole batch
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))

    def replaced(some_query: Tensor, some_key: Tensor, some_value: Tensor, some_mask: Tensor | None) -> Tensor:
        """The whole call goes on just as it came. A slice, which is only timed, goes split into heads."""
        whole = some_query.shape == query.shape and some_key.shape == key.shape
        *operands, bias = (q, k, v, mask) if whole else (some_query, some_key, some_value, some_mask)
        # ComfyUI's own functions disagree about bool masks, and agree about additive ones.
        if bias is not None and bias.dtype == torch.bool:
            bias = torch.zeros_like(bias, dtype=q.dtype).masked_fill_(~bias, -math.inf)
        layout = {"skip_reshape": skip_reshape or not whole, "skip_output_reshape": skip_output_reshape}
        count = heads if whole else some_query.shape[1]
        out = stock(*operands, count, mask=bias, attn_precision=attn_precision, **layout, **kwargs)
        return out if skip_output_reshape else _by_head(out, out.shape[-1] // count)

    out = aule.Host.attention(
        query,
        key,
        value,
        mask=mask[:, None] if mask is not None and mask.ndim == 3 else mask,
        scale=kwargs.get("scale"),
        may_quantise=may_quantise,
        replaced=None if torch.compiler.is_compiling() else replaced,
        replaced_name=stock_name,
        fp32_scores=_wants_fp32_scores(q, attn_precision),
    )
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def torch_attention(
    stock: Attention,
    stock_name: str,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    if dropout_p or is_causal or query.ndim != 4 or torch.compiler.is_compiling():  # beyond a host's calls
        out: Tensor = aule.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
        return out

    def replaced(*operands: Tensor | None) -> Tensor:
        return stock(*operands, **kwargs)

    scale, upcast = kwargs.get("scale"), _wants_fp32_scores(query)
    return aule.Host.attention(
        query, key, value, mask=attn_mask, scale=scale, replaced=replaced, replaced_name=stock_name, fp32_scores=upcast
    )


def vae_attention(stock: Attention, stock_name: str, /, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head over (batch, channels, ...)."""
    # One copy into rows, since every key is then read many times.
    query, key, value = (tensor.flatten(2).mT.contiguous()[:, None] for tensor in (q, k, v))

    def replaced(some_query: Tensor, some_key: Tensor, some_value: Tensor, _: Tensor | None) -> Tensor:
        whole = some_query.shape == query.shape and some_key.shape == key.shape
        operands = (q, k, v) if whole else (rows[:, 0].mT.contiguous() for rows in (some_query, some_key, some_value))
        return stock(*operands).flatten(2).mT[:, None]

    out = aule.Host.attention(
        query, key, value, replaced=replaced, replaced_name=stock_name, fp32_scores=_wants_fp32_scores(q)
    )
    return out[:, 0].mT.reshape(q.shape)
