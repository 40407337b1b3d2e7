"""The hot path: a cached decision and a launch. A kernel that fails hands its call to the next one."""

import logging
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from aule_kernels import routing
from aule_kernels.backends.base import Backward, Forward, Gradients, Result, Upstream, new_lse, new_output
from aule_kernels.backends.torch import TILES
from aule_kernels.errors import DeviceError, InputError, UnsupportedError, say_once, summarise
from aule_kernels.problem import Options, Problem, Tensors, describe, needs_grad
from aule_kernels.report import Call
from aule_kernels.scope import Cancelled, Scope, current_scope
from aule_kernels.settings import NO_LAYER, Layer, Settings

MAX_ROUTES = 1024

_routes: dict[Hashable, "Route"] = {}
_routes_lock = threading.Lock()


def _not_a_failure(error: Exception) -> bool:
    """Hosts act on running out of memory, and no other kernel can mend a wrong argument."""
    if isinstance(error, (InputError, MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )


class Route:
    """The decision for one exact kind of call. It holds no tensors."""

    def __init__(self, problem: Problem, settings: Settings, has_host: bool) -> None:
        self.problem = problem
        self.settings = settings
        self.choice = routing.choose(problem, settings)
        backend, kernel, fallbacks = self.choice
        self.to_host = has_host and backend == "torch" and settings.backend != "torch"
        self.own_backward = problem.needs_grad and (problem.empty or not kernel.uses_autograd)
        applied, declined = kernel.approximation(problem, settings)
        names = ("host", "replaced") if self.to_host else (backend, "+".join((kernel.name, *applied)))
        # No kernel runs for an empty call, so none is credited with it.
        self.call = None if problem.empty else Call(*names, str(problem), fallbacks + declined)
        self._forward: Forward | None = self._nothing if problem.empty else None
        self._backward: Backward | None = None
        for reason in fallbacks:
            say_once(logging.INFO, f"{reason}; using {names[0]} instead")
        for reason in declined:
            say_once(logging.INFO, reason)

    def _nothing(self, tensors: Tensors) -> Result:
        return new_output(self.problem).zero_(), new_lse(self.problem).fill_(-math.inf)

    def forward(self, tensors: Tensors) -> Result:
        if self._forward is None:
            self._forward = self.choice.kernel.prepare(self.problem, self.settings)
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
        """Switch this kernel off for this kind of call, or raise if nothing else may run."""
        backend, kernel, _ = self.choice
        if _not_a_failure(error) or kernel is TILES:
            raise error
        reason = f"the {kernel.name} kernel failed ({summarise(error)})"
        if not self.settings.fallback:
            raise UnsupportedError(f"{backend}: {reason}, and fallback=False.") from error
        say_once(logging.WARNING, f"{backend}: {reason}. It is off for this kind of call, and the next kernel runs.")
        routing.switch_off(
            self.choice, self.problem, self.settings, reason, every_kernel=isinstance(error, DeviceError)
        )
        forget_routes()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: Any) -> Result:
        out, lse = route.forward(Tensors(*tensors))
        ctx.route = route
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        upstream = Upstream(out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad)
        return None, *ctx.route.backward(Tensors(*tensors), upstream), None, None, None, None


def forget_routes() -> None:
    with _routes_lock:
        _routes.clear()


def _layout(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15, tensor.requires_grad


def find_route(tensors: Tensors, options: Options, training: bool, layer: Layer, scope: Scope, has_host: bool) -> Route:
    """Arguments are checked on a miss only: the key holds everything that the checks read."""
    q, k, v, mask, slopes, query_starts, _, _ = tensors
    key = (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
        mask is slopes is query_starts is None or tuple(map(_layout, tensors[3:7])),
        options, training, layer, scope.hosted, scope.configured, scope.exact, has_host,
    )  # fmt: skip
    if (route := _routes.get(key)) is None:
        route = Route(describe(tensors, options, training), scope.settings(layer), has_host)
        with _routes_lock:
            if len(_routes) >= MAX_ROUTES:
                del _routes[next(iter(_routes))]
            _routes[key] = route
    return route


def dispatch(
    tensors: Tensors,
    options: Options,
    layer: Layer = NO_LAYER,
    replaced: Callable[[], Tensor] | None = None,
    *,
    for_backward: bool = False,
) -> Result:
    """Run one call. `for_backward` picks a kernel that trains, and leaves autograd to the caller."""
    scope = current_scope()
    training = for_backward or needs_grad(tensors)
    while True:
        route = find_route(tensors, options, training, layer, scope, replaced is not None)
        if route.to_host and replaced is not None:
            result: Result = replaced(), None
            break
        try:
            if route.own_backward and not for_backward:
                result = _Differentiable.apply(route, *tensors)
            else:
                result = route.forward(tensors)
            break
        except Cancelled as cancelled:
            raise cancelled.error from None
        except Exception as error:
            route.fail(error)
    if route.call is not None:
        for report in scope.reports:
            report.add(route.call)
    return result
