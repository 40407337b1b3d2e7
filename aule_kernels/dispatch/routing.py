"""Problem + settings -> the kernels that may run, and the reasons that the others do not."""

import dataclasses
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from aule_kernels.backends.base import Backend, Kernel
from aule_kernels.backends.cpu import CpuBackend
from aule_kernels.backends.torch import TILES, TorchBackend
from aule_kernels.backends.triton import TritonBackend
from aule_kernels.backends.vulkan import VulkanBackend
from aule_kernels.core.errors import (
    DeviceError,
    FailedCheck,
    InputError,
    UnsupportedError,
    disk_remedy,
    raise_if_blameless,
    say_once,
    summarise,
)
from aule_kernels.core.problem import Problem
from aule_kernels.core.reasons import Cause, about
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import tuned

_TRITON = TritonBackend()
# Best first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (_TRITON, VulkanBackend(), CpuBackend(), TorchBackend())
}
HOST = "host"

Vet = Callable[[str, Kernel], str | None]  # a further objection to a back end's kernel

_failures: dict[Hashable, str] = {}


class Choice(NamedTuple):
    backend: str
    kernel: Kernel
    fallbacks: tuple[str, ...]
    host: str = ""  # the name of the host's attention, which runs in the kernel's place
    approximations: tuple[str, ...] = ()
    holds_while: Callable[[], bool] | None = None  # for a stopgap, which serves until a race can be run

    def holds(self) -> bool:
        return self.holds_while is None or self.holds_while()

    @property
    def name(self) -> str:
        """As reports give it."""
        return self.host or "+".join((self.kernel.name, *self.approximations))

    @property
    def label(self) -> str:
        return f"{self.backend}/{self.name}" + f" ({self.kernel.detail})" * bool(self.kernel.detail)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Which back end and kernel would run a call, and every reason that each of the others would not.

    `rivals` are the back ends that the first such call will be timed on as well. The fastest then runs.
    """

    backend: str | None
    kernel: str | None
    reasons: dict[str, list[str]]
    rivals: tuple[str, ...] = ()

    def __str__(self) -> str:
        proviso = f", unless the first call finds {' or '.join(self.rivals)} faster" * bool(self.rivals)
        verdict = f"{self.backend}/{self.kernel} would run{proviso}." if self.backend else "The call would be refused."
        return "\n".join([verdict, *(f"  {name}: {'; '.join(why)}" for name, why in self.reasons.items())])


def _kind(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> Hashable:
    """Calls of one kind run much the same code, so one failure speaks for all of them."""
    mask = problem.mask and problem.mask.dtype
    features = (
        mask,
        problem.banded,
        *problem.extras,
        problem.needs_grad,
        *kernel.approximation(problem, settings).applied,
    )
    where = BACKENDS[backend].runs_on(problem, settings)
    return backend, kernel.name, kernel.detail, where, problem.dtype, problem.head_dim, problem.value_dim, features


def fail(choice: Choice, problem: Problem, settings: Settings, error: Exception) -> None:
    """Switch the kernel off for this kind of call, or raise if nothing else may run."""
    raise_if_blameless(error)
    # No other kernel can mend a wrong argument.
    if isinstance(error, InputError) or choice.backend == HOST or choice.kernel is TILES:
        raise error
    backend = choice.backend
    reason = f"the {choice.kernel.name} kernel failed ({error if isinstance(error, FailedCheck) else summarise(error)})"
    if not isinstance(error, FailedCheck) and (remedy := disk_remedy(error) or BACKENDS[backend].remedy(error)):
        reason = f"{reason}. {remedy}"
    if not settings.fallback:
        raise UnsupportedError(Cause.FALLBACK_OFF.text(refusal=about(backend, reason))) from error
    say_once(logging.WARNING, f"a kernel is off for this kind of call, and the next one runs. {backend}: {reason}")
    others = BACKENDS[backend].kernels(problem, settings) if isinstance(error, DeviceError) else ()
    for kernel in (choice.kernel, *others):
        _failures[_kind(backend, kernel, problem, settings)] = reason


def switched_off(backend: str, settings: Settings) -> str | None:
    if getattr(settings, backend, True):
        return None
    return f"switched off by the {backend} setting or AULE_{backend.upper()}"


def prefers_triton(device: torch.device, settings: Settings) -> bool:
    """For the work that only Triton has a kernel for, and that is not raced."""
    is_first = settings.backend == "triton" or (settings.backend == "auto" and device.type == "cuda")
    return is_first and settings.triton and _TRITON.device_refusal(device) is None


class _Offer(NamedTuple):
    kernels: list[Kernel]  # to be timed against one another
    refusals: list[str]
    failures: list[str]


def _rivals(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> list[Kernel]:
    """The usual few, and any that `aule tune` found to be better."""
    usual = list(kernel.rivals(problem, settings))
    if len(usual) == 1 and len(kernel.rivals(problem, settings, wide=True)) == 1:
        return usual
    known = {choice_of(backend, each, problem, settings).label for each in usual}
    best = tuned.labels(BACKENDS[backend].identity(settings), problem) - known
    found = kernel.rivals(problem, settings, wide=True) if best else ()
    return [*(each for each in found if choice_of(backend, each, problem, settings).label in best), *usual]


def _offer(backend: Backend, problem: Problem, settings: Settings, vet: Vet | None) -> _Offer:
    if reason := switched_off(backend.name, settings):
        return _Offer([], [reason], [])
    refusals = backend.refusals(problem, settings)
    failures: list[str] = []
    for kernel in () if refusals else backend.kernels(problem, settings):
        # The last kernel is the most general, so its reasons are the ones that matter.
        if refusals := kernel.refusals(problem, settings):
            continue
        sound = []
        for rival in _rivals(backend.name, kernel, problem, settings):
            if objection := _failures.get(_kind(backend.name, rival, problem, settings)) or (
                vet and vet(backend.name, rival)
            ):
                failures.append(objection)
            else:
                sound.append(rival)
        if sound:
            return _Offer(sound, [], failures)
    return _Offer([], refusals, failures)


def choice_of(backend: str, kernel: Kernel, problem: Problem, settings: Settings, *fallbacks: str) -> Choice:
    return Choice(backend, kernel, fallbacks, approximations=kernel.approximation(problem, settings).applied)


def _in_order(problem: Problem, settings: Settings) -> list[Backend]:
    """The named back end comes first. One that must copy the tensors comes last, so it runs only if it wins a race."""
    return sorted(BACKENDS.values(), key=lambda backend: (backend.name != settings.backend, backend.copies(problem)))


def _passed_over(backend: Backend, problem: Problem, settings: Settings) -> str | None:
    if backend.name == settings.backend:
        return None

    def is_usable(name: str) -> bool:
        if switched_off(name, settings) or BACKENDS[name].refusals(problem, settings):
            return False
        offer = _offer(BACKENDS[name], problem, settings, None)
        return bool(offer.kernels or not offer.failures)

    return switched_off(backend.name, settings) or backend.passed_over(problem, settings, is_usable)


def candidates(problem: Problem, settings: Settings, vet: Vet | None = None) -> list[Choice]:
    """The named back end's kernels, if it takes the call, or else all that `auto` would time. The likeliest first."""
    choices: list[Choice] = []
    fallbacks: list[str] = []
    for backend in _in_order(problem, settings):
        if _passed_over(backend, problem, settings):
            continue
        kernels, refusals, failures = _offer(backend, problem, settings, vet)
        if backend.name != settings.backend and (advice := backend.advice(problem, settings)):
            say_once(logging.WARNING, advice)
        fallbacks += [about(backend.name, reason) for reason in dict.fromkeys(failures + refusals)]
        choices += [choice_of(backend.name, kernel, problem, settings, *fallbacks) for kernel in kernels]
        if backend.name == settings.backend and (kernels or not settings.fallback):
            break
    if choices:
        return choices
    call = f"take this call ({problem}):\n  " + "\n  ".join(fallbacks)
    if settings.fallback:
        raise UnsupportedError(f"No back end can {call}")
    raise UnsupportedError(Cause.FALLBACK_OFF.text(refusal=f"{settings.backend} cannot {call}"))


def explain(choices: Sequence[Choice], problem: Problem, settings: Settings, vet: Vet) -> Explanation:
    """`choices` are those still in the running."""
    chosen, rivals = choices[0] if choices else None, tuple(dict.fromkeys(choice.backend for choice in choices))[1:]
    leader = chosen.backend if chosen else settings.backend
    reasons = {}
    for name, backend in BACKENDS.items():
        if not chosen or name != leader:
            _, refusals, failures = _offer(backend, problem, settings, vet)
            behind = f"{leader} comes first" if leader == settings.backend else f"{leader} was faster when timed"
            otherwise = "not timed yet" if name in rivals else _passed_over(backend, problem, settings) or behind
            reasons[name] = failures + refusals or [otherwise]
    return (
        Explanation(chosen.backend, chosen.kernel.name, reasons, rivals) if chosen else Explanation(None, None, reasons)
    )
