"""torch's scaled_dot_product_attention, in terms of the dispatcher.

A compiled block checks every name on its way through here at each call, and in Python if it reaches one module twice.
So this file, the gate and the ops import the functions on that way by name.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aule_kernels.api.arguments import number
from aule_kernels.backends.torch.switches import may_train_on_cudnn, without_cudnn
from aule_kernels.core import dropout
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch.gate import count_passed_on, objection
from aule_kernels.dispatch.graph.ops import attend_past_gate
from aule_kernels.platform import forks
from aule_kernels.platform.torch_private import may_autocast, stock_sdpa

_PLAIN = Options()
_renaming = forks.lock(reentrant=True)


def has_subclass(*given: object) -> bool:
    return any(isinstance(each, Tensor) and type(each) not in (Tensor, torch.nn.Parameter) for each in given)


@contextlib.contextmanager
def stock_under_its_own_name() -> Iterator[None]:
    """A tensor subclass knows SDPA by identity. It may have kept torch's function, or may look the name up now."""
    with _renaming:
        named = functional.scaled_dot_product_attention
        try:
            functional.scaled_dot_product_attention = stock_sdpa
            yield
        finally:
            functional.scaled_dot_product_attention = named


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """What autocast would make of the arguments of torch's own function."""
    device = tensors[0].device.type
    # Before 2.10, torch cannot trace the first question. Every device that it compiles for has autocast.
    if not (
        (torch.compiler.is_compiling() or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    ):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        tensor.to(dtype) if tensor is not None and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        else tensor
        for tensor in tensors
    )  # fmt: skip


def _broadcast(tensors: Tensors, options: Options, layer: Layer, grouped: bool) -> Tensor:
    """torch takes any number of leading dimensions, and broadcasts them."""
    query, key, value, mask, *_ = tensors
    for name, tensor in zip(("query", "key", "value"), (query, key, value), strict=True):
        if tensor.ndim < 2:
            raise InputError(f"{name} must be (..., length, head_dim), but has shape {tuple(tensor.shape)}.")
    if 0 in (query.numel(), key.numel(), value.numel()):  # no work, and torch has its own rules for the shape
        return stock_sdpa(query, key, value, mask, 0.0, options.causal, scale=options.scale, enable_gqa=grouped)
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (tensor[(None,) * (max(rank, 4) - tensor.ndim)] for tensor in (query, key, value))
    heads = max(query.shape[-3], 1 if grouped else max(key.shape[-3], value.shape[-3]))
    kv_heads = max(key.shape[-3], value.shape[-3])
    if grouped and key.shape[-3] != value.shape[-3]:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[-3], -3) for tensor in (key, value))
        kv_heads = heads
    if not grouped and kv_heads not in (1, heads):
        raise InputError(f"query has {heads} heads and key has {kv_heads}. For grouped heads, pass enable_gqa=True.")
    outer: tuple[int, ...] = ()

    def fold(tensor: Tensor, count: int) -> Tensor:
        return tensor.expand(*outer, count, *tensor.shape[-2:]).flatten(0, -4)

    try:
        outer = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        if mask is not None and rank > 4 and mask.ndim > 3:
            mask = fold(mask, mask.shape[-3])
        folded = Tensors(fold(query, heads), fold(key, kv_heads), fold(value, kv_heads), mask, seed=tensors.seed)
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors[:4] if tensor is not None)
        raise InputError(f"The leading dimensions of query, key, value and mask must broadcast: {shapes}.") from None
    out = attend_past_gate(folded, options, layer)[0]
    return out.reshape((*outer, *out.shape[1:])[-rank:])


def sdpa(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if reason := objection(query, key, value, attn_mask):
        renames = not torch.compiler.is_compiling() and has_subclass(query, key, value, attn_mask)
        with (
            stock_under_its_own_name() if renames else contextlib.nullcontext(),
            without_cudnn() if may_train_on_cudnn(query, key, value, attn_mask) else contextlib.nullcontext(),
        ):
            out = stock_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        count_passed_on("torch", "sdpa", reason)
        return out
    if may_autocast() or query.is_mps:
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    options, seed = _PLAIN, None
    if is_causal or dropout_p or scale is not None:
        scale = None if scale is None else number("scale", scale)
        options = Options(bool(is_causal), scale, dropout_p=number("dropout_p", dropout_p))
        seed = dropout.draw_seed(query.device) if dropout_p else None
    tensors = Tensors(query, key, value, attn_mask, None, None, None, seed)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        return attend_past_gate(tensors, options, layer)[0]
    return _broadcast(tensors, options, layer, enable_gqa)
