"""The tiled, threaded NumPy back end."""

import functools
from collections.abc import Sequence

import numpy as np

from aule_kernels.backends.base import Backend, Backward, Forward, IsUsable, Kernel, Status
from aule_kernels.backends.cpu import threads
from aule_kernels.backends.cpu.backward import backward
from aule_kernels.backends.cpu.forward import forward
from aule_kernels.backends.sparse import WithSparse
from aule_kernels.core.problem import Problem
from aule_kernels.core.settings import Settings


class NumpyKernel(WithSparse):
    name = "numpy"

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        return functools.partial(forward, problem)

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        return functools.partial(backward, problem)


NUMPY = NumpyKernel()


class CpuBackend(Backend):
    name = "cpu"

    def status(self, settings: Settings) -> Status:
        return Status(version=f"NumPy {np.__version__}", devices=(threads.describe(),))

    def identity(self, settings: Settings) -> str:
        return f"NumPy {np.__version__} on {threads.blas_architecture() or 'its BLAS'}"

    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        return (NUMPY,)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        return [] if problem.device.type == "cpu" else [f"the tensors are on {problem.device.type}, not on the CPU"]

    def passed_over(self, problem: Problem, settings: Settings, is_usable: IsUsable) -> str | None:
        return next(iter(self.refusals(problem, settings)), None)
