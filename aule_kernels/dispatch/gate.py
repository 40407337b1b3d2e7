"""The calls that no kernel may take, because it would drop what torch has attached to their tensors.

Every entry point asks here. Such a call goes to the code that Aule replaced, or else to plain torch operations.
"""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from aule_kernels.backends.base import Result
from aule_kernels.core.problem import Options, Tensors, check_call
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.report import Call
from aule_kernels.core.scope import count
from aule_kernels.platform.torch_private import (
    has_no_memory,
    is_tracing,
    is_transformed,
    may_have_tangents,
    may_transform,
)

_ORDINARY = (Tensor, torch.nn.Parameter)
_TRANSFORMED = "a kernel cannot run under vmap, grad or another transform"
_ONNX = "ONNX has no operator for Aule's kernels"


def _special(tensor: Tensor) -> str | None:
    if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        return "a kernel cannot read nested, sparse or meta tensors"
    if is_transformed(tensor):
        return _TRANSFORMED
    if unpack_dual(tensor).tangent is not None:
        return "a kernel has no forward-mode derivative"
    if not (tensor.is_cuda or tensor.is_cpu) and has_no_memory(tensor):
        return "a kernel cannot read a tensor that has no data pointer"
    return None


def _is_exporting_onnx() -> bool:
    """Dynamo is asked first: it would guard on `sys.modules`, and ONNX export does not go through it."""
    return not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def objection(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """Why no kernel may take these, or None."""
    if is_compiling():
        if may_transform() or may_have_tangents():
            return _TRANSFORMED
        return _ONNX if _is_exporting_onnx() else None
    if (
        type(query) is type(key) is type(value) is Tensor
        and mask is None
        and (query.is_cuda or query.is_cpu)
        and not (query.is_nested or key.is_nested or query.is_sparse)
        and not (may_transform() or may_have_tangents() or is_tracing())
    ):
        return None
    if _is_exporting_onnx():
        return _ONNX
    for tensor in (query, key, value) if mask is None else (query, key, value, mask):
        if type(tensor) not in _ORDINARY:
            return f"a kernel cannot read a {type(tensor).__name__}"
        if reason := _special(tensor):
            return reason
    return None


def objection_to_any(tensors: Iterable[Tensor | None]) -> str | None:
    """For a kernel that never runs in a graph."""
    is_wrapped = may_transform() or may_have_tangents()
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _ORDINARY:
            return f"a kernel cannot read a {type(tensor).__name__}"
        if tensor is not None and (is_wrapped or tensor.is_nested or tensor.is_sparse) and (reason := _special(tensor)):
            return reason
    return None


def count_passed_on(backend: str, kernel: str, reason: str) -> None:
    if not is_compiling():
        count(Call(backend, kernel, "a call that Aule's kernels do not take", (reason,)))


def in_plain_torch(tensors: Tensors, options: Options, reason: str) -> Result:
    """For an entry point that replaced nothing. It builds the whole score matrix."""
    check_call(tensors, options)
    out, lse = reference_attention(tensors, options, torch.promote_types(tensors.query.dtype, torch.float32))
    count_passed_on("torch", "plain", reason)
    return out.to(tensors.query.dtype), lse.float()
