"""State that belongs to a `with` block, and so to one thread or task."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aule_kernels.core.report import Call, Report
from aule_kernels.core.settings import NO_LAYER, Layer, Settings, make_layer, resolve

_EXACT = make_layer({"precision": "exact", "sparsity": 0, "max_error": 0})


class Scope(NamedTuple):
    hosted: Layer = NO_LAYER
    configured: Layer = NO_LAYER
    reports: tuple[Report, ...] = ()
    cancel: Callable[[], object] | None = None
    exact: bool = False  # this denoising step lies outside approximate_range
    traced: bool = False  # a tracer is watching this call

    def settings(self, layer: Layer = NO_LAYER) -> Settings:
        return resolve(self.hosted, layer, self.configured, _EXACT if self.exact else NO_LAYER)

    def is_exact_at(self, progress: float | None, layer: Layer = NO_LAYER) -> bool:
        """`progress` is the share of a denoising run that is done, if there is one."""
        start, end = self.settings(layer).approximate_range
        return progress is not None and not start <= round(progress, 6) <= end


class Cancelled(BaseException):
    """Carries a host's own exception past the handlers that catch a failing kernel."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Configured:
    """What the open `configure` blocks of all threads ask for. A compiled model cannot read its own thread's scope
    without breaking its graph, but it can guard on this."""

    def __init__(self) -> None:
        self.limits_approximations = False  # to a range of steps
        self._blocks: set[object] = set()

    @contextlib.contextmanager
    def noting(self, settings: Settings) -> Iterator[None]:
        block = object()
        try:
            if settings.approximations and settings.approximate_range != (0, 1):
                self._blocks.add(block)
                self.limits_approximations = True
            yield
        finally:
            self._blocks.discard(block)
            self.limits_approximations = bool(self._blocks)


configured = _Configured()
_OUTERMOST = Scope()
_scope = contextvars.ContextVar("aule_scope", default=_OUTERMOST)
current_scope = _scope.get


@contextlib.contextmanager
def entered(**changes: Any) -> Iterator[Scope]:
    token = _scope.set(_scope.get()._replace(**changes))
    try:
        yield _scope.get()
    finally:
        _scope.reset(token)


def count(call: Call) -> None:
    for report in current_scope().reports:
        report.add(call)


def count_fusion(fused: str, refusal: str) -> None:
    for report in current_scope().reports:
        report.add_fusion(fused, refusal)


def set_exact(exact: bool) -> None:
    """For a pair of hooks, which have no `with` block between them."""
    if _scope.get().exact != exact:
        _scope.set(_scope.get()._replace(exact=exact))


def check_cancel() -> None:
    """Long calls run this between pieces of work, on the caller's thread."""
    if (cancel := current_scope().cancel) is not None:
        try:
            cancel()
        except Exception as error:
            raise Cancelled(error) from None


@contextlib.contextmanager
def configure(**settings: object) -> Iterator[Settings]:
    """Override settings for this block, in this thread only. Yields the settings in force."""
    with (
        entered(configured=make_layer(settings, over=current_scope().configured)) as scope,
        configured.noting(in_force := scope.settings()),
    ):
        yield in_force


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Count this thread's attention calls in this block. Blocks may nest."""
    report = Report()
    with entered(reports=(*current_scope().reports, report)):
        yield report
