"""The op for diffusion's calls in a compiled graph: no gradients, and no options but a mask and a scale.

A compiled UNet is bound by the host, and runs this code from a cold cache, where even reading the tensors' shapes
shows. So what is known at compile time is folded into one string, and short calls go straight to torch.
"""

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor

from aule_kernels.backends.torch import stock_sdpa
from aule_kernels.backends.torch.fused import needs_copy
from aule_kernels.backends.triton.card import card_of
from aule_kernels.dispatch import dispatch
from aule_kernels.problem import HALF_DTYPES, Options, Strides, Tensors, dense_like, describe, dtype_name, laid_out_like
from aule_kernels.report import Call
from aule_kernels.scope import Scope, current_scope
from aule_kernels.settings import Layer

# About 30 microseconds of an H100, where a faster kernel cannot win back the dispatcher's time.
SHORT_FLOPS_PER_PROCESSOR = 120e6
SHORT = "auto: in a compiled graph, a call this short goes to torch untimed"

_autocasting = torch._C._is_any_autocast_enabled
_CALL = "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, str layer"
_library = torch.library.Library("aule", "FRAGMENT")
_library.define(f"plain_attention({_CALL}) -> Tensor")
_library.define(f"attention_of_kind({_CALL}, str kind) -> Tensor")


def _short_flops(device: torch.device) -> float:
    """0 unless torch is sure to have a fused kernel."""
    if device.type != "cuda" or (card := card_of(device)).is_amd or card.unfit:
        return 0
    return SHORT_FLOPS_PER_PROCESSOR * card.processors


@functools.lru_cache(1024)
def _short_call(kind: str, layer: Layer, hosted: Layer, configured: Layer) -> tuple[Call, Strides] | None:
    """For a call that may go straight to torch: how to report it, and the strides of a model's usual query."""
    settings = Scope(hosted, configured).settings(layer)
    if not kind or settings.backend != "auto" or settings.check_finite or settings.approximations:
        return None
    *operands, aligned, device = json.loads(kind)
    stand_ins = (
        torch.empty_strided(*layout, dtype=getattr(torch, dtype), device="meta") for *layout, dtype in operands
    )
    problem = dataclasses.replace(describe(Tensors(*stand_ins), Options(), False), aligned=aligned)
    width = problem.head_dim
    fused = problem.dtype in HALF_DTYPES and problem.group == 1 and width == problem.value_dim <= 256 and width % 8 == 0
    flops = 4 * problem.batch * problem.heads * problem.queries * problem.keys * width
    short = 0 < flops < _short_flops(torch.device(device))
    usual = (problem.queries * problem.heads * width, width, problem.heads * width, 1)
    return (
        (Call("torch", "sdpa", str(problem), (SHORT,)), usual) if fused and short and not needs_copy(problem) else None
    )


def _with_kind(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, layer: Layer
) -> Any:
    """Runs while the graph is compiled. A masked call, or one whose sizes vary, has no kind."""
    tensors, kind = (query, key, value), ""
    numbers = [number for t in tensors for number in (*t.shape, *t.stride(), t.storage_offset())]
    if all(type(number) is int for number in numbers) and mask is None and (scale is None or scale > 0):
        operands = [(t.shape, t.stride(), dtype_name(t.dtype)) for t in tensors]
        aligned = all(t.storage_offset() * t.dtype.itemsize % 16 == 0 for t in tensors)
        kind = json.dumps([*operands, aligned, str(query.device)])
    return _of_kind(query, key, value, mask, scale, layer, kind)


def _dispatched(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, layer: Layer, kind: str
) -> Tensor:
    return laid_out_like(dispatch(Tensors(query, key, value, mask), Options(scale=scale), layer)[0], query)


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return dense_like(query, (*query.shape[:3], value.shape[3]))


def _run(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, layer: Layer, kind: str
) -> Any:
    """Stands before torch's dispatcher, which for plain tensors only goes from Python to C++ and back."""
    if type(query) is type(key) is type(value) is Tensor:
        scope = current_scope()
        if (short := _short_call(kind, layer, scope.hosted, scope.configured)) and not _autocasting():
            out = stock_sdpa(query, key, value) if scale is None else stock_sdpa(query, key, value, scale=scale)
            for report in scope.reports:
                report.add(short[0])
            return out if out.stride() == query.stride() == short[1] else laid_out_like(out, query)
        if mask is None and not (query.is_meta or _is_watched()):
            return _dispatched(query, key, value, mask, scale, layer, kind)
    return _torchs_dispatcher(query, key, value, mask, scale, layer, kind)


def _is_watched() -> bool:
    c = torch._C
    modes = c._len_torch_dispatch_stack() or c._len_torch_function_stack()
    return bool(modes or c._are_functorch_transforms_active() or c._is_tracing())


_library.impl("plain_attention", _with_kind, "CompositeImplicitAutograd")
_library.impl("attention_of_kind", _dispatched, "CompositeExplicitAutograd")
torch.library.register_fake("aule::attention_of_kind", _fake, lib=_library)
plain_attention, _of_kind = torch.ops.aule.plain_attention.default, torch.ops.aule.attention_of_kind.default
_torchs_dispatcher, _of_kind._op = _of_kind._op, _run
