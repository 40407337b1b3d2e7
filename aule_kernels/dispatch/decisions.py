"""One decision serves a class of calls that differ only in length, as those of text generation do."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

from aule_kernels.core.errors import say_once
from aule_kernels.core.problem import UNBOUNDED, Problem
from aule_kernels.core.settings import Settings
from aule_kernels.core.steps import Step
from aule_kernels.dispatch.routing import Choice


class Decision(NamedTuple):
    settings: Settings
    choice: Choice
    reasons: tuple[str, ...]  # why a preferred kernel, or an approximation that was asked for, does not run

    @classmethod
    def announced(cls, problem: Problem, settings: Settings, choice: Choice, step: Step | None = None) -> "Decision":
        declined = choice.kernel.approximation(problem, settings).declined
        for reason in choice.fallbacks:
            say_once(logging.INFO, f"{reason}; using another back end")
        for reason in declined:
            say_once(logging.INFO, reason)
        if step and step.reason:
            say_once(logging.WARNING if step.unknown else logging.INFO, step.reason)
            declined += (step.reason,)
        return cls(settings, choice, choice.fallbacks + declined)

    def takes(self, problem: Problem) -> bool:
        """For another call of its class."""
        return self.choice.holds() and not self.choice.kernel.refusals(problem, self.settings)


def _octave(size: int) -> int:
    """Routing's thresholds are powers of two, so each of those is a class of its own."""
    return size.bit_length() + (size - 1).bit_length() if size else 0


def class_of(problem: Problem) -> Hashable:
    """Beside the options, all that routing, a check or a race can tell calls apart by."""
    queries, keys, mask = problem.queries, problem.keys, problem.mask
    strides = (*problem.query_strides, *problem.key_strides, *problem.value_strides, *(mask.strides if mask else ()))
    return (
        problem.batch, problem.heads, problem.kv_heads, problem.head_dim, problem.value_dim,
        _octave(queries), _octave(keys), _octave(problem.batch * problem.heads * queries * keys), queries == keys,
        problem.dtype, problem.device, problem.aligned, bytes([s if s < 2 else 16 + s % 16 for s in strides]),
        mask and (mask.dtype, mask.aligned, mask.needs_grad), problem.slope_strides,
        problem.left == UNBOUNDED, problem.right == UNBOUNDED, problem.sequences and _octave(problem.sequences),
    )  # fmt: skip
