"""Deciding on the user's own hardware: check each candidate, time them, and hold to the result."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from aule_kernels.backends.base import Kernel
from aule_kernels.backends.torch.switches import sound_gradients
from aule_kernels.core.errors import UnsupportedError, is_out_of_memory, raise_hidden_interrupt, say_once, summarise
from aule_kernels.core.problem import Options, Problem, Tensors, describe
from aule_kernels.core.reasons import Cause, about
from aule_kernels.core.scope import entered
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import cache, routing
from aule_kernels.dispatch.routing import HOST, Choice, Explanation
from aule_kernels.dispatch.trials import check, compiling, postponed, race
from aule_kernels.dispatch.trials.verdict import FAILED, PASSED
from aule_kernels.platform import forks
from aule_kernels.platform.clock import timed

HostAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

# Two races at once would time each other. A host's attention may itself call Aule.
_deciding = forks.lock(reentrant=True)


class Replaced(NamedTuple):
    """The attention that a host would have run."""

    name: str
    attend: HostAttention

    def run(self, tensors: Tensors) -> Tensor:
        with sound_gradients(*tensors[:4]):
            return self.attend(*tensors[:4])


class _Blame(Exception):
    def __init__(self, choice: Choice, error: Exception) -> None:
        self.choice, self.error = choice, error


@contextlib.contextmanager
def _blaming(choice: Choice) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Blame(choice, error) from None


def _placed(choices: list[Choice], entry: cache.Entry) -> Choice:
    """The winner, with a reason for each back end that it passed."""
    index = [choice.label for choice in choices].index(entry.outcome)
    choice = choices[index]
    passed = dict.fromkeys(
        each.backend
        for each in choices[:index]
        if each.backend != choice.backend and (each.backend != "torch" or choice.backend != HOST)
    )
    reasons = (f"{name}: {choice.backend} was faster when timed ({entry.detail})" for name in passed)
    return choice._replace(fallbacks=(*choice.fallbacks, *reasons))


def _without_us(choices: list[Choice]) -> Choice | None:
    """What would have run without Aule, if that is among them."""
    return next((choice for name in (HOST, "torch") for choice in choices if choice.backend == name), None)


def _until_steady(choices: list[Choice], retry: postponed.Retry) -> Choice:
    choice = _without_us(choices) or min(choices, key=lambda choice: bool(choice.approximations))
    return choice._replace(fallbacks=(*choice.fallbacks, Cause.DEVICE_BUSY.text()), holds_while=retry.is_ahead)


def _all_sparse_or_none(choices: list[Choice]) -> list[Choice]:
    """A race's slice is too short to show what sparsity gains, so the first choice settles whether a call gets it."""
    first = choices[0]
    is_sparse = "sparse" in first.approximations
    if is_sparse and first.backend == "triton":
        choices = [choice for choice in choices if choice.backend == "triton"]
    return [choice for choice in choices if ("sparse" in choice.approximations) == is_sparse]


def _contenders(
    problem: Problem, settings: Settings, replaced: Replaced | None, vet: routing.Vet | None = None
) -> list[Choice]:
    """One choice if the matter is settled, and otherwise all that are to be timed."""
    choices = _all_sparse_or_none(routing.candidates(problem, settings, vet))
    is_sparse = "sparse" in choices[0].approximations
    if (
        replaced
        and not is_sparse
        and settings.backend != "torch"
        and any(choice.backend == "torch" for choice in choices)
    ):
        stand_in = next(choice for choice in choices if choice.backend == "torch")
        host = stand_in._replace(backend=HOST, host=replaced.name)
        # What our kernels do not take goes to the host, untimed.
        others = [choice for choice in choices if choice is not stand_in]
        choices = [host, *others] if choices[0] is stand_in else [*choices, host]
    first = choices[0]
    # A packed call cannot be sliced, and torch has no fused kernel for it.
    if problem.empty or problem.sequences or len(choices) == 1:
        return [first]
    key = race.key_of(choices, problem, settings)
    if entry := cache.find(key, outcomes=[choice.label for choice in choices]):
        return [_placed(choices, entry)]
    return [_until_steady(choices, retry)] if (retry := postponed.find(key)) else choices


def _race(
    choices: list[Choice], problem: Problem, settings: Settings, tensors: Tensors, replaced: Replaced | None
) -> Choice:
    sample = race.slice_of(problem, tensors)
    geometry = describe(sample, Options(), problem.needs_grad)
    sizes = {name: getattr(geometry, name) for name in ("batch", "heads", "kv_heads", "queries", "keys", "mask")}
    sliced = problem._replace(**sizes, slope_strides=geometry.slope_strides, stands_for_keys=problem.keys)

    @functools.cache
    def runner(choice: Choice) -> race.Runner:
        if replaced and choice.backend == HOST:
            return race.through_autograd(replaced.run, sliced, sample)
        return race.runner_of(choice.kernel, sliced, settings, sample)

    def seconds(choice: Choice, calls: int) -> float:
        try:
            return timed(runner(choice), problem.device, calls)[1]
        except Exception as error:
            raise_hidden_interrupt(error)
            # A rival that lacks the memory has lost. So has another pack's attention that needs the whole call.
            if choice.backend == HOST or (is_out_of_memory(error) and choice is not choices[0]):
                say_once(logging.WARNING, f"{choice.label} could not be timed ({summarise(error)}), so another runs.")
                return math.inf
            raise _Blame(choice, error) from None

    exact_first = sorted(choices, key=lambda choice: bool(choice.approximations))  # so that exact attention wins a tie
    with entered(reports=()):
        timers = {choice.label: functools.partial(seconds, choice) for choice in exact_first}
        result = race.run(timers, functools.partial(race.round_trip, problem.device))
    key = race.key_of(choices, problem, settings)
    if not result.is_steady:
        return _until_steady(choices, postponed.postpone(key))
    backends = [choice.backend for choice in choices]
    names = {each.label: each.backend if backends.count(each.backend) == 1 else each.label for each in choices}
    detail = ", ".join(f"{names[label]} {took * 1e3:.3g} ms" for label, took in result.times.items() if took < math.inf)
    return _placed(choices, cache.keep(cache.Entry(key, race.winner(result.times), detail)))


def _stopgap(choices: list[Choice], problem: Problem, settings: Settings) -> Choice | None:
    """Waits for the contenders to compile. If that takes too long, returns one that needs no compiling."""
    ours = [choice for choice in choices if choice.backend not in (HOST, "torch")]
    ready = _without_us(choices)
    if problem.empty or compiling.is_done(ours, problem, settings, must_wait=ready is None):
        return None
    assert ready is not None
    reason = about(ours[0].backend, Cause.COMPILING.text())
    return ready._replace(fallbacks=(*ready.fallbacks, reason), holds_while=compiling.is_busy)


def decide(
    problem: Problem, settings: Settings, tensors: Tensors, replaced: Replaced | None, may_time: bool = True
) -> Choice:
    """Runs whatever check or race this call still lacks."""
    with _deciding:
        while True:
            choices = _contenders(problem, settings, replaced)[: None if may_time else 1]
            if stopgap := _stopgap(choices, problem, settings):
                return stopgap
            try:
                for choice in choices:
                    if not problem.empty and choice.backend != HOST:
                        with _blaming(choice):
                            check.require(choice.backend, choice.kernel, problem, settings)
                return choices[0] if len(choices) == 1 else _race(choices, problem, settings, tensors, replaced)
            except _Blame as blame:
                culprit, error = blame.choice, blame.error
            routing.fail(culprit, problem, settings, error)


def compile_ahead(problem: Problem, settings: Settings) -> None:
    """Starts to compile the approximate kernels that a later step will need, and does not wait for them."""
    with _deciding, contextlib.suppress(UnsupportedError):  # that step raises it, if it comes
        choices = _contenders(problem, settings, None)
        compiling.start([choice for choice in choices if choice.approximations], problem, settings)


def decide_in_capture(problem: Problem, settings: Settings, replaced: Replaced | None) -> Choice:
    """A CUDA graph's capture cannot wait for the GPU, so only what is already known counts."""

    def vet(backend: str, kernel: Kernel) -> str | None:
        if not kernel.capturable:
            return "a CUDA graph cannot capture its work"
        outcome = PASSED if problem.empty else check.outcome(backend, kernel, problem, settings)
        if outcome == FAILED or (outcome is None and kernel.is_ours):
            return "it has not passed its first-use check, which cannot run in a capture. Make the call once before"
        return None

    return _contenders(problem, settings, replaced, vet)[0]


def explain(problem: Problem, settings: Settings) -> Explanation:
    """From what is known: it runs no trial."""

    def vet(backend: str, kernel: Kernel) -> str | None:
        failed = check.outcome(backend, kernel, problem, settings) == FAILED
        return f"the {kernel.name} kernel failed its first-use check" if failed else None

    try:
        choices = _contenders(problem, settings, None, vet)
    except UnsupportedError:
        choices = []
    return routing.explain(choices, problem, settings, vet)
