"""The torch.library ops that stand for a call inside a compiled or traced graph.

Eager calls skip them: their overhead is as long as a small kernel.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from aule_kernels.backends.base import Backward, Result, Upstream
from aule_kernels.backends.torch import FUSED
from aule_kernels.core.problem import Options, Tensors, dense_like, laid_out_like, needs_grad
from aule_kernels.core.scope import current_scope, entered
from aule_kernels.core.settings import NO_LAYER, Layer
from aule_kernels.dispatch import gate
from aule_kernels.dispatch.graph import autograd, flops
from aule_kernels.dispatch.graph.inference_op import plain_attention
from aule_kernels.dispatch.hot_path import dispatch, find_route
from aule_kernels.platform import torch_private

OPTIONS_SCHEMA = (
    "bool causal, float? scale, int window_left, int window_right, float softcap, float dropout_p, "
    "bool deterministic, bool bottom_right, bool return_lse"
)
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? slopes, Tensor? query_starts, "
    f"Tensor? key_starts, Tensor? seed, {OPTIONS_SCHEMA}, str layer, bool training"
)
_TENSORS = len(Tensors._fields)

# Library, not custom_op, whose wrappers add tens of microseconds to every call.
_library = torch.library.Library("aule", "FRAGMENT")
_library.define(f"attention({_CALL}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad, bool mask_grad, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


# The training calls that torch's kernel has served. It leaves no LSE, so no other kernel's backward pass may follow it.
_without_lse: set[Hashable] = set()


def _kind(tensors: Tensors, options: Options) -> Hashable:
    return options, *(None if each is None else (each.shape, each.dtype, each.device) for each in tensors)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Tensors, Options, Layer, bool]:
    return Tensors(*arguments[:_TENSORS]), Options(*arguments[_TENSORS:-2]), arguments[-2], arguments[-1]


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options, layer, training = _unpack(arguments)
    out, lse = dispatch(tensors, options, layer, for_backward=training)
    if not (options.return_lse or training):
        lse = out.new_empty(0, dtype=torch.float32)
    elif lse is None:
        _without_lse.add(_kind(tensors, options))
        lse = out.new_full(out.shape[:3], math.nan, dtype=torch.float32)
    return laid_out_like(out, tensors.query), lse


def _attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (query, _, value, *_), options, _, training = _unpack(arguments)
    lse = query.new_empty(query.shape[:3] if options.return_lse or training else 0, dtype=torch.float32)
    return dense_like(query, (*query.shape[:3], value.shape[3])), lse


def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    upstream, wants_mask_grad = Upstream(*arguments[:4]), arguments[4]
    tensors, options, layer, _ = _unpack(arguments[5:])
    if tensors.mask is not None:
        tensors = tensors._replace(mask=tensors.mask.detach().requires_grad_(wants_mask_grad))
    route = find_route(tensors, options, True, layer, current_scope())
    backward: Backward = route.backward
    if _without_lse and _kind(tensors, options) in _without_lse:
        backward = FUSED.prepare_backward(route.problem, route.settings)
    with torch.no_grad():
        *gradients, mask_grad = backward(tensors, upstream)
    if mask_grad is None:
        mask_grad = _attention_backward_fake(*arguments)[3].zero_()
    return *map(laid_out_like, gradients, tensors[:3]), mask_grad.contiguous()


def _attention_backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    query, key, value, mask = arguments[5:9]
    mask_grad = mask.new_empty(mask.shape) if arguments[4] else query.new_empty(0)
    return *(dense_like(tensor, tensor.shape) for tensor in (query, key, value)), mask_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]


def _differentiate(ctx: Any, out_grad: Tensor, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    wants_mask_grad = ctx.needs_input_grad[3]
    with torch.no_grad():
        found = torch.ops.aule.attention_backward(out, lse, out_grad, lse_grad, wants_mask_grad, *tensors, *ctx.scalars)
    *gradients, mask_grad = autograd.first_order_only(found, (*tensors[:4], out_grad, lse_grad))
    return *gradients, mask_grad if wants_mask_grad else None, *[None] * (len(ctx.needs_input_grad) - 4)


_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake("aule::attention", _attention_fake, lib=_library)
torch.library.register_fake("aule::attention_backward", _attention_backward_fake, lib=_library)
torch.library.register_autograd("aule::attention", _differentiate, setup_context=_save, lib=_library)


def in_graph() -> bool:
    """Whether a compiler or a tracer is watching. Either would take a kernel's result for a constant."""
    return is_compiling() or torch_private.is_tracing() or torch_private.dispatch_mode_count() > 0


def _through_op(tensors: Tensors, options: Options, layer: Layer) -> Result:
    query, key, value, mask, slopes, query_starts, _, _ = tensors
    training = needs_grad(tensors)
    if not training and slopes is None and query_starts is None and options == Options(scale=options.scale):
        return plain_attention(query, key, value, mask, options.scale, layer), None
    return torch.ops.aule.attention(*tensors, *options, layer, training)  # type: ignore[no-any-return]


def attend(tensors: Tensors, options: Options, layer: Layer = NO_LAYER) -> Result:
    if reason := gate.objection(tensors.query, tensors.key, tensors.value, tensors.mask):
        return gate.in_plain_torch(tensors, options, reason)
    return attend_past_gate(tensors, options, layer)


def attend_past_gate(tensors: Tensors, options: Options, layer: Layer) -> Result:
    if not in_graph():
        return dispatch(tensors, options, layer)
    if is_compiling():
        return _through_op(tensors, options, layer)
    flops.teach_counters()
    with entered(traced=True):
        return _through_op(tensors, options, layer)
