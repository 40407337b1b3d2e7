"""The public functions, and the two halves of a call that diffusers and HunyuanVideo use for context parallelism."""

import math

import torch
from torch import Tensor

from aule_kernels.api.arguments import make_options, make_tensors
from aule_kernels.flash_attn import *  # noqa: F403


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, None, Tensor | None]:
    """The output, the LSE, no dropout record, and the dropout seed as the `rng_state`."""
    window = (window_size_left, window_size_right)
    options = make_options(causal, softmax_scale, window, softcap, dropout_p, False, True, bottom_right=True)
    tensors = make_tensors(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, alibi_slopes, options)
    with torch.no_grad():
        out, lse = torch.ops.aule.attention(*tensors, *options, "{}", False)
    return out.transpose(1, 2).contiguous(), lse.masked_fill(lse == -math.inf, math.inf), None, tensors.seed


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Writes the gradients to `dq`, `dk` and `dv`."""
    window = (window_size_left, window_size_right)
    options = make_options(causal, softmax_scale, window, softcap, dropout_p, deterministic, True, bottom_right=True)
    query, key, value, out, dout = (tensor.transpose(1, 2) for tensor in (q, k, v, out, dout))
    tensors = make_tensors(query, key, value, None, alibi_slopes, options._replace(dropout_p=0.0))
    tensors = tensors._replace(seed=rng_state if dropout_p else None)
    lse = softmax_lse.masked_fill(softmax_lse == math.inf, -math.inf).contiguous()
    with torch.no_grad():
        gradients = torch.ops.aule.attention_backward(out, lse, dout, None, False, *tensors, *options, "{}", True)
        for target, gradient in zip((dq, dk, dv), gradients, strict=False):
            target.copy_(gradient.transpose(1, 2))


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
