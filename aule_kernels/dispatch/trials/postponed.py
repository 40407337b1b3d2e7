"""The races that were too unsteady to decide anything, and when to run each again."""

import time
from typing import NamedTuple

from aule_kernels.dispatch import cache

# The wait doubles, so that a device that is never quiet loses little time to races.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 15.0, 3600.0


class Retry(NamedTuple):
    due: float
    wait: float

    def is_ahead(self) -> bool:
        return time.monotonic() < self.due


_retries: dict[cache.Key, Retry] = {}


def find(key: cache.Key) -> Retry | None:
    retry = _retries.get(key)
    return retry if retry and retry.is_ahead() else None


def postpone(key: cache.Key) -> Retry:
    wait = min(2 * _retries[key].wait, LONGEST_WAIT_SECONDS) if key in _retries else FIRST_WAIT_SECONDS
    _retries[key] = retry = Retry(time.monotonic() + wait, wait)
    return retry
