"""The hot path: a cached decision and a launch. A kernel that fails hands its call to the next one."""

import functools
import logging
import math
from collections.abc import Hashable
from typing import TypeVar

import torch
from torch import Tensor

from aule_kernels.backends.base import Backward, Forward, Gradients, Result, Upstream, new_lse, new_output
from aule_kernels.backends.torch import TILES
from aule_kernels.core.errors import say_once
from aule_kernels.core.problem import Options, Problem, Tensors, describe, needs_grad
from aule_kernels.core.report import Call
from aule_kernels.core.scope import Cancelled, Scope, current_scope, entered
from aule_kernels.core.settings import NO_LAYER, Layer
from aule_kernels.core.steps import IN_RANGE, OUT_OF_RANGE
from aule_kernels.dispatch import finite, routing, sampled_error, trials
from aule_kernels.dispatch.decisions import Decision, class_of
from aule_kernels.dispatch.graph import autograd
from aule_kernels.dispatch.routing import HOST, Choice
from aule_kernels.dispatch.trials import Replaced
from aule_kernels.platform import forks

MAX_ROUTES = 1024

Kept = TypeVar("Kept")

_routes: dict[Hashable, "Route"] = {}
_decisions: dict[Hashable, Decision] = {}
_routes_lock = forks.lock()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Route:
    """A decision, planned for one exact kind of call. It holds no tensors."""

    def __init__(self, problem: Problem, decision: Decision, non_finite: str = "") -> None:
        self.problem, self._non_finite = problem, non_finite
        self.settings, self.choice, self._reasons = decision
        kernel, empty = self.choice.kernel, problem.empty
        self.to_host = self.choice.backend == HOST
        self.always_holds = kernel.capturable and self.choice.holds_while is None
        self.own_backward = problem.needs_grad and not self.to_host and (empty or not kernel.uses_autograd)
        self._forward: Forward | None = self._nothing if empty else None
        self._backward: Backward | None = None

    @functools.cached_property
    def call(self) -> Call | None:
        """No kernel runs for an empty call, so none is credited with it."""
        if self.problem.empty:
            return None
        return Call(self.choice.backend, self.choice.name, str(self.problem), self._reasons, self._non_finite)

    def holds_now(self) -> bool:
        return self.choice.holds() and (self.choice.kernel.capturable or not is_capturing(self.problem.device))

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


@forks.in_child  # where Vulkan is no longer there
def forget_routes() -> None:
    with _routes_lock:
        _routes.clear()
        _decisions.clear()


def keep(table: dict[Hashable, Kept], key: Hashable, kept: Kept) -> Kept:
    with _routes_lock:
        if len(table) >= MAX_ROUTES:
            del table[next(iter(table))]
        table[key] = kept
    return kept


def layout_of(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15, tensor.requires_grad


def find_route(
    tensors: Tensors, options: Options, training: bool, layer: Layer, scope: Scope, replaced: Replaced | None = None
) -> Route:
    """Arguments are checked on a miss only: the key holds everything that the checks read."""
    q, k, v, mask, slopes, query_starts, _, _ = tensors
    circumstances = (
        options, training, training and torch.are_deterministic_algorithms_enabled(),
        layer, scope.hosted, scope.configured, scope.step, scope.traced, replaced and replaced.name,
    )  # fmt: skip
    key = (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
        mask is slopes is query_starts is None or tuple(map(layout_of, tensors[3:7])), circumstances,
    )  # fmt: skip
    if (route := _routes.get(key)) is not None and (route.always_holds or route.holds_now()):
        return route
    in_capture = is_capturing(q.device)
    # Nothing is kept for a call whose step matters and is not known yet, so each such call comes here.
    if (in_step := scope.with_step(layer, in_capture)) is not scope:
        return find_route(tensors, options, training, layer, in_step, replaced)
    problem = describe(tensors, options, training)
    if in_capture:  # not kept: the next eager call runs the trials
        settings = scope.settings(layer)
        choice = trials.decide_in_capture(problem, settings, replaced)
        return Route(problem, Decision.announced(problem, settings, choice, scope.step))
    class_key = class_of(problem), circumstances
    if (decision := _decisions.get(class_key)) is None or not decision.takes(problem):
        settings = scope.settings(layer)
        if scope.step == OUT_OF_RANGE:
            trials.compile_ahead(problem, scope._replace(step=IN_RANGE).settings(layer))
        choice = trials.decide(problem, settings, tensors, replaced, may_time=not scope.traced)
        decision = keep(_decisions, class_key, Decision.announced(problem, settings, choice, scope.step))
    return keep(_routes, key, Route(problem, decision))


def _recomputed(route: Route, tensors: Tensors) -> tuple[Route, Result]:
    """`torch/tiles` works in fp32 with the plain softmax, and takes any call."""
    reason = f"{route.choice.backend}: its result was not finite"
    decision = Decision.announced(route.problem, route.settings, Choice("torch", TILES, (reason,)))
    result = Route(route.problem, decision).forward(tensors)
    finding = f"{route.choice.label} gave NaN or infinity ({route.problem}). {finite.diagnose(tensors, result[0])}"
    say_once(logging.WARNING, finding)
    return Route(route.problem, decision, finding), result


def _check_error(route: Route, call: Call, tensors: Tensors, out: Tensor, layer: Layer, scope: Scope) -> None:
    """The first call of its kind in the outermost report is checked, and then as many as time allows."""
    if scope.traced or is_capturing(route.problem.device):
        return
    chance = sampled_error.chance(route.problem, route.choice.approximations, route.settings.sparsity)
    if sampled_error.is_drawn(chance) or not scope.reports[0].has_error_of(call):
        with entered(step=OUT_OF_RANGE, reports=()):
            errors = sampled_error.measure(route.problem, tensors, out, functools.partial(dispatch, layer=layer))
        for report in scope.reports:
            report.add_errors(call, errors)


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
                    result: Result = replaced.run(tensors), None
                else:
                    result = route.forward(tensors)
                break
            except Exception as error:
                if training and not route.own_backward:  # torch's own autograd, and the caller's hooks
                    raise
                route.fail(error)
        if route.settings.check_finite and not is_capturing(route.problem.device) and not finite.is_finite(result[0]):
            route, result = _recomputed(route, tensors)
    except Cancelled as cancelled:
        raise cancelled.error from None
    if scope.reports and route.call is not None:
        for report in scope.reports:
            report.add(route.call)
        if route.choice.approximations and not route.to_host:
            _check_error(route, route.call, tensors, result[0], layer, scope)
    if route.own_backward and not for_backward:
        result = autograd.attach(route.backward, tensors, options, result)
    return result
