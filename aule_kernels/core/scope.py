"""State that belongs to a `with` block, and so to one thread or task."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aule_kernels.core.report import Call, Report
from aule_kernels.core.settings import NO_LAYER, Layer, Settings, make_layer, resolve, role_of
from aule_kernels.core.steps import Step, find_step

_EXACT = make_layer({"precision": "exact", "sparsity": 0, "max_error": 0})


class Scope(NamedTuple):
    hosted: Layer = NO_LAYER
    configured: Layer = NO_LAYER
    reports: tuple[Report, ...] = ()
    cancel: Callable[[], object] | None = None
    progress: float | None = None  # the share of the denoising run that is done, as its host says
    step: Step | None = None  # None until it has been found for a call
    traced: bool = False  # a tracer is watching this call

    def settings(self, layer: Layer = NO_LAYER) -> Settings:
        return resolve(self.hosted, layer, self.configured, _EXACT if self.step and self.step.exact else NO_LAYER)

    def with_step(self, layer: Layer = NO_LAYER, is_captured: bool = False) -> "Scope":
        """Itself, unless the step decides what a call gets."""
        if self.step or (role := role_of(layer) or role_of(self.hosted)) is None:
            return self
        if not (settings := self.settings(layer)).approximations:
            return self
        return self._replace(step=find_step(role, settings.approximate_range, self.progress, is_captured))


class Cancelled(BaseException):
    """Carries a host's own exception past the handlers that catch a failing kernel."""

    def __init__(self, error: Exception) -> None:
        self.error = error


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
    with entered(configured=make_layer(settings, over=current_scope().configured)) as scope:
        yield scope.settings()


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Count this thread's attention calls in this block. Blocks may nest."""
    report = Report()
    with entered(reports=(*current_scope().reports, report)):
        yield report
