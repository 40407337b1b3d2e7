"""Our Triton kernels, for NVIDIA and AMD GPUs. Triton itself is imported on first use."""

import functools
import importlib
from collections.abc import Sequence

import torch

from aule_kernels.backends.base import Approximation, Backend, Backward, Forward, IsUsable, Kernel, Status
from aule_kernels.backends.triton.card import Card, card_of, interpreting
from aule_kernels.backends.triton.mode import EXACT, MIN_INT8_LENGTH, MIN_SPARSE_LENGTH, Dense, Mode, approximation
from aule_kernels.backends.triton.portable.config import FEW_KEYS
from aule_kernels.core.errors import summarise
from aule_kernels.core.problem import HALF_DTYPES, Problem
from aule_kernels.core.settings import Settings

OLDEST_TRITON = (3, 6)
# With fewer keys the Hopper kernel's pipeline never fills, and its launch costs more.
HOPPER_MIN_KEYS = 256


@functools.cache
def _import_problem(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken install raises anything
        return summarise(error)
    return None


@functools.cache
def _triton_problem() -> str | None:
    if problem := _import_problem("triton"):
        return f"Triton does not import ({problem}). It comes with torch on Linux; on Windows, install triton-windows"
    import triton

    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.6. Upgrade torch to 2.10 or later"
    return None


class PortableKernel(Kernel):
    name = "portable"
    max_head_dim = 512
    probe_keys = 461

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons = super().refusals(problem, settings)
        if problem.needs_grad and (width := max(problem.head_dim, problem.value_dim)) > 256:
            reasons.append(f"head_dim {width} is above 256, the limit for gradients")
        return reasons

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        return approximation(problem, settings)

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int]:
        if applied := self.approximation(problem, settings).applied:
            length = (MIN_SPARSE_LENGTH if "sparse" in applied else MIN_INT8_LENGTH) + 37
            return length, length
        return 203, 77 if problem.keys <= FEW_KEYS else self.probe_keys

    def prepare_dense(self, problem: Problem, card: Card, mode: Mode) -> Dense:
        from aule_kernels.backends.triton.portable import plan

        return plan.prepare(problem, card, mode)

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        from aule_kernels.backends.triton.approximate import int8, sparse

        card, applied = card_of(problem.device), self.approximation(problem, settings).applied
        if "sparse" in applied:
            return sparse.prepare(self.prepare_dense, problem, card, settings.sparsity, "int8" in applied)
        if "int8" in applied:
            return int8.prepare(self.prepare_dense, problem, card)
        return self.prepare_dense(problem, card, EXACT)

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        from aule_kernels.backends.triton.portable import plan

        return plan.prepare_backward(problem, card_of(problem.device))


class HopperKernel(PortableKernel):
    """For compute capability 9.0. Where its own backward pass does not fit, the portable one follows it."""

    name = "hopper"
    dtypes = HALF_DTYPES
    takes_extras = False
    probe_keys = 1741  # enough that the last round is split, and merged

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons = super().refusals(problem, settings)
        if not card_of(problem.device).is_hopper:
            return [*reasons, "it needs an H100 or H200"]
        if broken := _import_problem("aule_kernels.backends.triton.hopper.plan"):
            return [*reasons, f"this Triton's Gluon does not fit ({broken})"]
        from aule_kernels.backends.triton.hopper import plan

        return reasons + plan.refusals(problem)

    def prepare_dense(self, problem: Problem, card: Card, mode: Mode) -> Dense:
        from aule_kernels.backends.triton.hopper import plan

        return plan.prepare(problem, card, mode)

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        from aule_kernels.backends.triton.hopper import backward_plan

        if not backward_plan.takes(problem):
            return super().prepare_backward(problem, settings)
        return backward_plan.prepare(problem, card_of(problem.device))


HOPPER = HopperKernel()
PORTABLE = PortableKernel()


class TritonBackend(Backend):
    name = "triton"

    def status(self, settings: Settings) -> Status:
        if not (torch.cuda.is_available() or interpreting()):
            return Status(missing="torch sees no CUDA or ROCm GPU")
        if problem := _triton_problem():
            return Status(missing=problem)
        import triton

        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        cards = [card_of(device) for device in devices or [torch.device("cpu")]]
        return Status(
            missing=cards[0].unfit if all(card.unfit for card in cards) else None,
            version=f"Triton {triton.__version__}",
            devices=tuple(f"{card.name} ({card.arch})" for card in cards),
        )

    def identity(self, settings: Settings) -> str:
        import triton

        return f"Triton {triton.__version__}"

    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        return (HOPPER, PORTABLE) if settings.triton_hopper and problem.keys >= HOPPER_MIN_KEYS else (PORTABLE,)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        if problem.device.type != "cuda" and not (problem.device.type == "cpu" and interpreting()):
            return [f"the tensors are on {problem.device.type}, not on a CUDA or ROCm GPU"]
        reason = _triton_problem() or card_of(problem.device).unfit
        return [reason] if reason else []

    def passed_over(self, problem: Problem, settings: Settings, is_usable: IsUsable) -> str | None:
        return None if problem.device.type == "cuda" else f"the tensors are on {problem.device.type}"
