"""Joins a kernel's own backward pass to torch's graph.

torch's decorators for this are avoided on the usual path: in a UNet's training step, the CPU is slower than the GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aule_kernels.backends.base import Backward, Forward, Result, Upstream
from aule_kernels.core.problem import Tensors
from aule_kernels.platform import torch_private


def unrecorded(forward: Forward) -> Forward:
    def run(tensors: Tensors) -> Result:
        recording = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            return forward(tensors)
        finally:
            torch_private.set_grad_enabled(recording)

    return run


def _differentiate(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    upstream = Upstream(out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad)
    return None, *ctx.kernel_backward(Tensors(*tensors), upstream)


_differentiate_once = once_differentiable(_differentiate)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Backward, Tensors, Result], *learned: Tensor | None) -> Result:
        ctx.kernel_backward, tensors, (out, lse) = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Recording is on only under create_graph."""
        return (_differentiate_once if torch.is_grad_enabled() else _differentiate)(ctx, out_grad, lse_grad)


def attach(backward: Backward, tensors: Tensors, result: Result) -> Result:
    """Takes a finished result, because saving runs the caller's hooks, whose errors are no kernel's:
    checkpointing ends its recomputation by raising from one."""
    return _Attention.apply((backward, tensors, result), *tensors[:4])  # type: ignore[no-any-return]
