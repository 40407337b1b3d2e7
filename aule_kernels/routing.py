"""Problem + settings -> the kernel that runs, and the reasons that the others do not."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from aule_kernels.backends.base import Backend, Kernel
from aule_kernels.backends.cpu import CpuBackend
from aule_kernels.backends.torch import TorchBackend
from aule_kernels.backends.triton import TritonBackend
from aule_kernels.backends.vulkan import VulkanBackend
from aule_kernels.errors import UnsupportedError
from aule_kernels.problem import Problem
from aule_kernels.settings import Settings

# Best first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (TritonBackend(), VulkanBackend(), CpuBackend(), TorchBackend())
}

_failures: dict[Hashable, str] = {}


class Choice(NamedTuple):
    backend: str
    kernel: Kernel
    fallbacks: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Which back end and kernel would run a call, and every reason that each of the others would not."""

    backend: str | None
    kernel: str | None
    reasons: dict[str, list[str]]

    def __str__(self) -> str:
        verdict = f"{self.backend}/{self.kernel} would run." if self.backend else "The call would be refused."
        return "\n".join([verdict, *(f"  {name}: {'; '.join(why)}" for name, why in self.reasons.items())])


def _kind(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> Hashable:
    """Calls of one kind run the same compiled code, so one failure speaks for all of them."""
    mask = problem.mask and problem.mask.dtype
    features = (
        mask,
        problem.banded,
        *problem.extras,
        problem.needs_grad,
        *kernel.approximation(problem, settings).applied,
    )
    where = (problem.device, settings.vulkan_device if backend == "vulkan" else None)
    return backend, kernel.name, where, problem.dtype, problem.head_dim, problem.value_dim, features


def switch_off(choice: Choice, problem: Problem, settings: Settings, reason: str, every_kernel: bool) -> None:
    others = BACKENDS[choice.backend].kernels(problem, settings) if every_kernel else ()
    for kernel in (choice.kernel, *others):
        _failures[_kind(choice.backend, kernel, problem, settings)] = reason


def switched_off(backend: str, settings: Settings) -> str | None:
    if getattr(settings, backend, True):
        return None
    return f"switched off by the {backend} setting or AULE_{backend.upper()}"


class _Offer(NamedTuple):
    kernel: Kernel | None
    refusals: list[str]
    failures: list[str]


def _offer(backend: Backend, problem: Problem, settings: Settings) -> _Offer:
    if reason := switched_off(backend.name, settings):
        return _Offer(None, [reason], [])
    refusals = backend.refusals(problem, settings)
    failures: list[str] = []
    for kernel in () if refusals else backend.kernels(problem, settings):
        if failure := _failures.get(_kind(backend.name, kernel, problem, settings)):
            failures.append(failure)
        elif own := kernel.refusals(problem, settings):
            # The last kernel is the most general, so its reasons are the ones that matter.
            refusals = own
        else:
            return _Offer(kernel, [], failures)
    return _Offer(None, refusals, failures)


def _candidates(settings: Settings) -> list[Backend]:
    return sorted(BACKENDS.values(), key=lambda backend: backend.name != settings.backend)


def _passed_over(backend: Backend, problem: Problem, settings: Settings) -> str | None:
    if backend.name == settings.backend:
        return None
    return switched_off(backend.name, settings) or backend.passed_over(problem, settings)


def choose(problem: Problem, settings: Settings) -> Choice:
    fallbacks: list[str] = []
    for backend in _candidates(settings):
        if _passed_over(backend, problem, settings):
            continue
        kernel, refusals, failures = _offer(backend, problem, settings)
        fallbacks += [f"{backend.name}: {reason}" for reason in dict.fromkeys(failures + refusals)]
        if kernel:
            return Choice(backend.name, kernel, tuple(fallbacks))
        if backend.name == settings.backend and not settings.fallback:
            break
    who = "No back end can" if settings.fallback else f"With fallback=False, {settings.backend} cannot"
    raise UnsupportedError(f"{who} take this call ({problem}):\n  " + "\n  ".join(fallbacks))


def explain(problem: Problem, settings: Settings) -> Explanation:
    try:
        chosen, kernel, _ = choose(problem, settings)
        winner = Explanation(chosen, kernel.name, {})
    except UnsupportedError:
        winner = Explanation(None, None, {})
    for name, backend in BACKENDS.items():
        if name != winner.backend:
            _, refusals, failures = _offer(backend, problem, settings)
            otherwise = _passed_over(backend, problem, settings) or f"{winner.backend or settings.backend} comes first"
            winner.reasons[name] = failures + refusals or [otherwise]
    return winner
