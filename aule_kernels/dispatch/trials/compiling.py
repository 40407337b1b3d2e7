"""Compiling beside the user's work, so that a first picture never waits long for it."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from aule_kernels.core.problem import Problem
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch.routing import Choice
from aule_kernels.dispatch.trials import check
from aule_kernels.platform import forks

POLL_SECONDS = 0.1

# All that one process waits for compiles, where another kernel could serve its calls meanwhile.
patience_seconds = 5.0

_jobs: dict[Hashable, Future[None]] = {}
forks.in_child(_jobs.clear)  # their threads stay with the parent


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """For a benchmark, which must time the kernel that will serve in the end."""
    global patience_seconds
    before, patience_seconds = patience_seconds, math.inf
    try:
        yield
    finally:
        patience_seconds = before


def start(choices: Sequence[Choice], problem: Problem, settings: Settings) -> list[Future[None]]:
    """A kernel that has passed its check has compiled before, and Triton has kept the result."""
    kernels = {
        key: choice.kernel
        for choice in choices
        if (key := check.pending(choice.backend, choice.kernel, problem, settings))
    }
    if unstarted := [key for key in kernels if key not in _jobs]:
        threads = ThreadPoolExecutor(thread_name_prefix="aule-compile")
        for key in unstarted:
            _jobs[key] = threads.submit(kernels[key].compile, problem, settings)
        threads.shutdown(wait=False)
    return [_jobs[key] for key in kernels]


def is_busy() -> bool:
    return not all(job.done() for job in list(_jobs.values()))


def is_done(choices: Sequence[Choice], problem: Problem, settings: Settings, must_wait: bool) -> bool:
    """Compiles them all at once. A compile that fails is done too: the kernel's check meets that error again."""
    global patience_seconds
    jobs = start(choices, problem, settings)
    while not all(job.done() for job in jobs):
        if patience_seconds <= 0 and not must_wait:
            return False
        check_cancel()
        began = time.monotonic()
        wait(jobs, POLL_SECONDS)
        patience_seconds -= time.monotonic() - began
    return True
