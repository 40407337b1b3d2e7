"""Attention to a KV cache. Triton reads it in place; any other back end gets one sequence's keys at a time."""

import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton import kv_cache
from aule_kernels.core.errors import UnsupportedError, raise_if_blameless, say_once, summarise
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors, attend_by_sequence, describe_cached, find_spans
from aule_kernels.core.problem import Options, Problem
from aule_kernels.core.reasons import Cause
from aule_kernels.core.report import Call
from aule_kernels.core.scope import count, current_scope
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import gate, routing
from aule_kernels.dispatch.graph import autograd
from aule_kernels.dispatch.graph.ops import OPTIONS_SCHEMA, attend, in_graph
from aule_kernels.dispatch.hot_path import dispatch, is_capturing, keep, layout_of
from aule_kernels.dispatch.trials import kv_cache_check


class _InPlace(NamedTuple):
    forward: kv_cache.CachedForward
    call: Call


_routes: dict[Hashable, _InPlace | None] = {}


def _is_for_triton(problem: Problem, settings: Settings) -> bool:
    """Where it is not, the calls for each sequence report why."""
    if problem.empty or settings.check_finite or not routing.prefers_triton(problem.device, settings):
        return False
    if reason := kv_cache.refusal(problem):
        say_once(logging.INFO, f"the KV cache is read one sequence at a time: {reason}")
    return reason is None


def _plan(call: CacheTensors, options: CacheOptions, settings: Settings) -> _InPlace | None:
    problem = describe_cached(call, options)
    in_capture = is_capturing(problem.device)
    try:
        if _is_for_triton(problem, settings) and kv_cache_check.is_passed(
            call, options, problem, settings, may_run=not in_capture
        ):
            unused = tuple(f"{name} not used: the call reads a KV cache" for name in settings.approximations)
            reported = Call("triton", kv_cache.NAME, f"{problem}, in a KV cache", unused)
            return _InPlace(kv_cache.prepare(call, options, problem), reported)
    except Exception as error:
        raise_if_blameless(error)
        reason = f"triton: the {kv_cache.NAME} kernel failed ({summarise(error)})"
        if not settings.fallback:
            raise UnsupportedError(Cause.FALLBACK_OFF.text(refusal=reason)) from error
        say_once(logging.WARNING, f"the KV cache is read one sequence at a time. {reason}")
    if in_capture:
        raise UnsupportedError(
            "A CUDA graph can capture attention to a KV cache only on Triton, after its first-use check. "
            "Make the call once before."
        )
    return None


def _is_idle(device: torch.device) -> bool:
    """As it is after a compile. Its tensors can then be read without a wait."""
    return device.type == "cuda" and not is_capturing(device) and torch.cuda.current_stream(device).query()


def _run(call: CacheTensors, options: CacheOptions) -> Result:
    scope = current_scope()
    key = (*map(layout_of, call), options, scope.hosted, scope.configured)
    try:
        route = _routes[key]
    except KeyError:
        route = _plan(call, options, scope.settings())
        if route and _is_idle(call.q.device):  # an error can be caught, unlike the kernel's assertion
            find_spans(call, options)
        keep(_routes, key, route)
    if route is None:
        return attend_by_sequence(call, options, dispatch)
    if not call.q.is_cuda:  # here it takes no synchronisation
        find_spans(call, options)
    result = route.forward(call)
    count(route.call)
    return result


_library = torch.library.Library("aule", "FRAGMENT")
_library.define(
    "cached_attention(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    + "".join(f"Tensor? {name}, " for name in CacheTensors._fields[3:])
    + f"{OPTIONS_SCHEMA}, bool interleaved, int splits) -> (Tensor, Tensor)"
)


def _unpack(arguments: tuple[Any, ...]) -> tuple[CacheTensors, CacheOptions]:
    tensors = len(CacheTensors._fields)
    return CacheTensors(*arguments[:tensors]), CacheOptions(Options(*arguments[tensors:-2]), *arguments[-2:])


def _cached_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _run(*_unpack(arguments))
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse.contiguous()


def _cached_attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, *_), options = _unpack(arguments)
    lse_shape = q.transpose(1, 2).shape[:3] if options.attention.return_lse else (0,)
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32)


_library.impl("cached_attention", _cached_attention, "CompositeExplicitAutograd")
torch.library.register_fake("aule::cached_attention", _cached_attention_fake, lib=_library)


def attend_to_cache(call: CacheTensors, options: CacheOptions) -> Result:
    if torch.is_grad_enabled() and (learned := [each for each in call if each is not None and each.requires_grad]):
        with torch.no_grad():
            result = attend_to_cache(call, options)
        return autograd.refusing_backward(result, learned)
    if gate.objection(call.q, call.k_cache, call.v_cache, call.k):
        describe_cached(call, options)
        return attend_by_sequence(call, options, attend)
    if in_graph():
        attention, interleaved, splits = options
        return torch.ops.aule.cached_attention(*call, *attention, interleaved, splits)  # type: ignore[no-any-return]
    return _run(call, options)
