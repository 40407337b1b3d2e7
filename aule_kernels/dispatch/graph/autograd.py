"""Joins a kernel's own backward pass to torch's graph.

torch's decorators for this are avoided on the usual path: in a UNet's training step, the CPU is slower than the GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aule_kernels.backends.base import Backward, Forward, Result, Upstream
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention
from aule_kernels.platform import torch_private


def unrecorded(forward: Forward) -> Forward:
    def run(tensors: Tensors) -> Result:
        recording = torch.is_grad_enabled()
        try:
            torch_private.set_grad_enabled(False)
            return forward(tensors)
        finally:
            torch_private.set_grad_enabled(recording)

    return run


class _FirstOrderOnly(torch.autograd.Function):
    """Unlike `once_differentiable`, it leads to the call's own inputs, so autograd cannot prune it and go on."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor | None], *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> None:
        raise UnsupportedError(
            "Aule cannot differentiate twice: its kernels have no second derivative. "
            "For a gradient penalty, a Hessian or autograd's jvp, use torch's math SDPA kernel, or torch.func."
        )


def first_order_only(gradients: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """In a backward pass, recording is on only under create_graph."""
    return _FirstOrderOnly.apply(gradients, *sources) if torch.is_grad_enabled() else gradients


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Result, *sources: Tensor) -> Result:
        return result

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> None:
        raise UnsupportedError("Attention to a KV cache has no backward pass. To train, call flash_attn_func.")


def refusing_backward(result: Result, sources: Sequence[Tensor]) -> Result:
    """A result that was cut from its graph would make every gradient before it wrong, with no error."""
    return _InferenceOnly.apply(result, *sources)  # type: ignore[no-any-return]


def _plain_gradients(tensors: Tensors, options: Options, upstream: Upstream) -> list[Tensor | None]:
    with torch.enable_grad():
        leaves = [
            each.detach().requires_grad_() if each is not None and each.is_floating_point() else each
            for each in tensors[:4]
        ]
        exact = torch.promote_types(tensors.query.dtype, torch.float32)
        out, lse = reference_attention(Tensors._make([*leaves, *tensors[4:]]), options, exact)
        results = [out.to(upstream.out.dtype), lse.float()][: 1 + (upstream.lse_grad is not None)]
    learned = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    arrived = [each for each in (upstream.out_grad, upstream.lse_grad) if each is not None]
    return [*torch.autograd.grad(results, learned, arrived), None][:4]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Backward, Tensors, Options, Result], *learned: Tensor | None) -> Result:
        ctx.kernel_backward, tensors, ctx.options, (out, lse) = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *saved = ctx.saved_tensors
        tensors, upstream = (
            Tensors(*saved),
            Upstream(out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad),
        )
        # Batched gradients, as of a vectorised Jacobian, have no memory that a kernel could read.
        if torch_private.has_no_memory(upstream.out_grad) or (
            lse_grad is not None and torch_private.has_no_memory(lse_grad)
        ):
            gradients: Sequence[Tensor | None] = _plain_gradients(tensors, ctx.options, upstream)
        elif torch.is_grad_enabled():
            with torch.no_grad():
                gradients = ctx.kernel_backward(tensors, upstream)
        else:
            return None, *ctx.kernel_backward(tensors, upstream)
        return None, *first_order_only(gradients, (*tensors[:4], out_grad, lse_grad))


def attach(backward: Backward, tensors: Tensors, options: Options, result: Result) -> Result:
    """Takes a finished result, because saving runs the caller's hooks, whose errors are no kernel's:
    checkpointing ends its recomputation by raising from one."""
    return _Attention.apply((backward, tensors, options, result), *tensors[:4])  # type: ignore[no-any-return]
