"""Our kernels inside diffusers' own Ulysses and ring attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from aule_kernels.api.sdpa import autocast
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors, needs_grad
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch.graph.ops import attend
from aule_kernels.integrations.diffusers import diffusers_private


def can_run(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The template is private to diffusers, and its backward pass is diffusers' own."""
    return diffusers_private.context_parallel_template() is not None and not needs_grad(Tensors(query, key, value))


def _shard_attention(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    # Collectives return wrappers whose data has yet to arrive.
    arrived = (tensor.wait() if hasattr(tensor, "wait") else tensor for tensor in (query, key, value))
    tensors = Tensors(*autocast(*(tensor.transpose(1, 2) for tensor in arrived), attn_mask))
    out, lse = attend(tensors, Options(is_causal, scale, return_lse=return_lse), layer)
    if not return_lse or lse is None:
        return out.transpose(1, 2)
    # diffusers 0.37 expects a trailing dimension from torch 2.9 on. Later versions take either shape.
    return out.transpose(1, 2), lse.mT[..., None] if torch.__version__ >= "2.9" else lse.mT


def attention(
    layer: Layer,
    config: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    if dropout_p:
        raise UnsupportedError("Attention dropout is not supported under context parallelism.")
    if mask is not None and config.context_parallel_config.ring_degree > 1:
        # Every rank must reach the same verdict, or the others would wait for it for ever.
        hides = (~mask if mask.dtype == torch.bool else mask != 0).any().int()
        torch.distributed.all_reduce(hides, group=diffusers_private.context_parallel_group(config))
        if hides:
            raise UnsupportedError(
                "diffusers' ring attention does not pass the mask round with the keys, so a padded prompt would "
                "give a wrong result. Use ulysses_degree instead, or prompts without padding."
            )
        mask = None
    options = (dropout_p, is_causal, scale, enable_gqa)
    attend_shard = functools.partial(_shard_attention, layer)
    return diffusers_private.attend_in_parallel(attend_shard, config, query, key, value, mask, *options)
