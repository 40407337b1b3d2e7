"""Sparse attention around any dense kernel, in torch operations that every device has.

Queries and keys are sorted so that neighbours are alike. Each block of queries then attends to the groups of keys that
matter most to it, and to the mean of every other group. That makes a batch of short dense calls under a key mask.
"""

import functools
from collections.abc import Sequence

import torch

from aule_kernels.backends import fast_modes
from aule_kernels.backends.base import LACKING, Approximation, Forward, Kernel
from aule_kernels.backends.sparse.forward import AttendToPicks, sparse_attention
from aule_kernels.backends.sparse.gathering import Gathering
from aule_kernels.core.problem import Problem
from aule_kernels.core.settings import Settings

# Below these, sorting and gathering cost more than they save.
MIN_LENGTH = 8192
MIN_SPARSITY = 0.7


def objection(problem: Problem, settings: Settings) -> str | None:
    if "sparse" not in settings.approximations:
        return "it is not asked for"
    own = {
        "it does not take float64": problem.dtype == torch.float64,
        f"without Triton, a sparsity below {MIN_SPARSITY} gains nothing": 0 < settings.sparsity < MIN_SPARSITY,
    }
    return fast_modes.objection("sparse", problem, MIN_LENGTH, own)


class SparseKernel(Kernel):
    def __init__(self, dense: "WithSparse") -> None:
        self.dense, self.name, self.detail = dense, dense.name, dense.detail

    def objection(self, problem: Problem, settings: Settings) -> str | None:
        return objection(problem, settings)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        return [reason] if (reason := self.objection(problem, settings)) else self.dense.refusals(problem, settings)

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        return self.dense.approximation_given(None, problem, settings)

    def prepare_blocks(self, problem: Problem, settings: Settings) -> AttendToPicks:
        return Gathering(self.dense, problem, settings)

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        return functools.partial(sparse_attention, self.prepare_blocks(problem, settings), problem, settings)


class WithSparse(Kernel):
    """A dense kernel that takes key masks, and so can serve sparse calls."""

    @functools.cached_property
    def sparse(self) -> SparseKernel:
        return SparseKernel(self)

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        if not settings.approximations:
            return Approximation((), ())
        reason = self.sparse.objection(problem, settings) or "the first choice for this call cannot do it"
        return self.approximation_given(reason, problem, settings)

    def approximation_given(
        self, objection_to_sparse: str | None, problem: Problem, settings: Settings
    ) -> Approximation:
        objections = {"int8": self.objection_to_int8(problem, settings), "sparse": objection_to_sparse}
        return Approximation.of({name: objections[name] for name in settings.approximations})

    def objection_to_int8(self, problem: Problem, settings: Settings) -> str | None:
        return LACKING["int8"]

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        return (self,) if self.sparse.objection(problem, settings) else (self.sparse, self)
