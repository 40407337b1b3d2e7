"""The kernels that `aule tune` found best on this card. They join the first-use races for calls of their kind."""

from collections.abc import Iterable

from aule_kernels.core.problem import Problem, dtype_name
from aule_kernels.dispatch import cache
from aule_kernels.platform import system

_SEPARATOR = "; "


def _key(identity: str, problem: Problem) -> cache.Key:
    subject = f"heads of {problem.head_dim}, {dtype_name(problem.dtype)}"
    return cache.Key("tune", system.describe(problem.device, identity), subject)


def labels(identity: str, problem: Problem) -> set[str]:
    entry = cache.find(_key(identity, problem))
    return set(entry.outcome.split(_SEPARATOR)) if entry else set()


def keep(identity: str, problem: Problem, best: Iterable[str]) -> None:
    cache.replace(cache.Entry(_key(identity, problem), _SEPARATOR.join(sorted(best))))
