"""The adapter between ComfyUI's attention contract and Aule."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import aule_kernels as aule

KEY = "optimized_attention_override"

Attention = Callable[..., Tensor]


def _by_head(tensor: Tensor, head_dim: int) -> Tensor:
    """SD3 passes its values already split into heads, beside flat queries."""
    return (tensor if tensor.ndim == 4 else tensor.unflatten(2, (-1, head_dim))).transpose(1, 2)


def name_of(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__.replace(chr(92), '/').rsplit('/', 1)[-1]}.{named.__qualname__}"


class Override:
    """What ComfyUI calls in place of its attention. `previous` is the override that was there before."""

    def __init__(self, previous: Attention | None = None) -> None:
        self.previous: Attention | None = previous.previous if isinstance(previous, Override) else previous
        self.previous_name = self.previous and name_of(self.previous)
        self.reached = False

    def __call__(
        self,
        func: Attention,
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
        compiling = torch.compiler.is_compiling()
        if not compiling:
            self.reached = True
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
            attend = func if self.previous is None else functools.partial(self.previous, func)
            count = heads if whole else some_query.shape[1]
            out = attend(*operands, count, mask=bias, attn_precision=attn_precision, **layout, **kwargs)
            return out if skip_output_reshape else _by_head(out, out.shape[-1] // count)

        # attn_precision asks for fp32 scores, which is what our kernels compute anyway.
        out = aule.Host.attention(
            query,
            key,
            value,
            mask=mask[:, None] if mask is not None and mask.ndim == 3 else mask,
            scale=kwargs.get("scale"),
            may_quantise=kwargs.get("low_precision_attention", True) is not False,
            replaced=None if compiling else replaced,
            replaced_name="" if compiling else self.previous_name or getattr(func, "__name__", "attention"),
        )
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)
