"""The hot path: a cached decision and a launch. A kernel that fails hands its call to the next one."""

import logging
import math
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from aule_kernels.backends.base import Backward, Forward, Gradients, Result, Upstream, new_lse, new_output
from aule_kernels.backends.torch import TILES
from aule_kernels.core.errors import say_once
from aule_kernels.core.problem import Options, Problem, Tensors, describe, needs_grad
from aule_kernels.core.report import Call
from aule_kernels.core.scope import Cancelled, Scope, current_scope
from aule_kernels.core.settings import NO_LAYER, Layer, Settings
from aule_kernels.dispatch import autograd, finite, routing, trials
from aule_kernels.dispatch.routing import HOST, Choice
from aule_kernels.dispatch.trials import Replaced

MAX_ROUTES = 1024

_routes: dict[Hashable, "Route"] = {}
_routes_lock = threading.Lock()


def _capturing(problem: Problem) -> bool:
    return problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Route:
    """The decision for one exact kind of call. It holds no tensors."""

    def __init__(self, problem: Problem, settings: Settings, choice: Choice) -> None:
        self.problem, self.settings, self.choice = problem, settings, choice
        backend, kernel, fallbacks = choice.backend, choice.kernel, choice.fallbacks
        self.to_host = backend == HOST
        self.capturable = kernel.capturable
        self.own_backward = problem.needs_grad and not self.to_host and (problem.empty or not kernel.uses_autograd)
        declined = kernel.approximation(problem, settings).declined
        # No kernel runs for an empty call, so none is credited with it.
        self.call = None if problem.empty else Call(backend, choice.name, str(problem), fallbacks + declined)
        self._forward: Forward | None = self._nothing if problem.empty else None
        self._backward: Backward | None = None
        for reason in fallbacks:
            say_once(logging.INFO, f"{reason}; using another back end")
        for reason in declined:
            say_once(logging.INFO, reason)

    def _nothing(self, tensors: Tensors) -> Result:
        return new_output(self.problem).zero_(), new_lse(self.problem).fill_(-math.inf)

    def forward(self, tensors: Tensors) -> Result:
        if self._forward is None:
            planned = self.choice.kernel.prepare(self.problem, self.settings)
            self._forward = autograd.unrecorded(planned) if self.own_backward else planned
        return self._forward(tensors)

    def backward(self, tensors: Tensors, upstream: Upstream) -> Gradients:
        if self.problem.empty:
            query, key, value = (torch.zeros_like(tensor) for tensor in tensors[:3])
            return query, key, value, None
        try:
            if self._backward is None:
                self._backward = self.choice.kernel.prepare_backward(self.problem, self.settings)
            return self._backward(tensors, upstream)
        except Exception as error:
            self.fail(error)
        # Any backward pass can follow any forward one: they share the LSE and the dropout hash.
        self._backward = TILES.prepare_backward(self.problem, self.settings)
        return self._backward(tensors, upstream)

    def fail(self, error: Exception) -> None:
        routing.fail(self.choice, self.problem, self.settings, error)
        forget_routes()


def forget_routes() -> None:
    with _routes_lock:
        _routes.clear()


def _layout(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15, tensor.requires_grad


def find_route(
    tensors: Tensors, options: Options, training: bool, layer: Layer, scope: Scope, replaced: Replaced | None = None
) -> Route:
    """Arguments are checked on a miss only: the key holds everything that the checks read."""
    q, k, v, mask, slopes, query_starts, _, _ = tensors
    key = (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
        mask is slopes is query_starts is None or tuple(map(_layout, tensors[3:7])),
        training and torch.are_deterministic_algorithms_enabled(),
        options, training, layer, scope.hosted, scope.configured, scope.exact, scope.traced, replaced and replaced.name,
    )  # fmt: skip
    if (route := _routes.get(key)) is not None and (route.capturable or not _capturing(route.problem)):
        return route
    problem, settings = describe(tensors, options, training), scope.settings(layer)
    if _capturing(problem):  # not kept: the next eager call runs the trials
        return Route(problem, settings, trials.decide_in_capture(problem, settings, replaced))
    route = Route(problem, settings, trials.decide(problem, settings, tensors, replaced, may_time=not scope.traced))
    if route.choice.provisional:
        return route
    with _routes_lock:
        if len(_routes) >= MAX_ROUTES:
            del _routes[next(iter(_routes))]
        _routes[key] = route
    return route


def _recomputed(route: Route, tensors: Tensors) -> tuple[Route, Result]:
    """`torch/tiles` works in fp32 with the plain softmax, and takes any call."""
    reason = f"{route.choice.backend}: its result was not finite"
    safe = Route(route.problem, route.settings, Choice("torch", TILES, (reason,)))
    result = safe.forward(tensors)
    finding = f"{route.choice.label} gave NaN or infinity ({route.problem}). {finite.diagnose(tensors, result[0])}"
    say_once(logging.WARNING, finding)
    safe.call = safe.call and safe.call._replace(non_finite=finding)
    return safe, result


def dispatch(
    tensors: Tensors,
    options: Options,
    layer: Layer = NO_LAYER,
    replaced: Replaced | None = None,
    *,
    for_backward: bool = False,
) -> Result:
    """Run one call. `for_backward` picks a kernel that trains, and leaves autograd to the caller."""
    scope = current_scope()
    training = for_backward or needs_grad(tensors)
    try:
        while True:
            route = find_route(tensors, options, training, layer, scope, replaced)
            try:
                if route.to_host and replaced is not None:
                    result: Result = replaced.attend(*tensors[:4]), None
                else:
                    result = route.forward(tensors)
                break
            except Exception as error:
                if training and not route.own_backward:  # torch's own autograd, and the caller's hooks
                    raise
                route.fail(error)
        if route.settings.check_finite and not _capturing(route.problem) and not finite.is_finite(result[0]):
            route, result = _recomputed(route, tensors)
    except Cancelled as cancelled:
        raise cancelled.error from None
    if route.call is not None:
        for report in scope.reports:
            report.add(route.call)
    if route.own_backward and not for_backward:
        result = autograd.attach(route.backward, tensors, result)
    return result
