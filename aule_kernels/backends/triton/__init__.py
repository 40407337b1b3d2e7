"""Our Triton kernels, for NVIDIA and AMD GPUs. Triton itself is imported on first use."""

from collections.abc import Sequence

import torch

from aule_kernels.backends.base import Backend, IsUsable, Kernel, Status
from aule_kernels.backends.triton.kernels import HopperKernel, PortableKernel
from aule_kernels.backends.triton.runtime import installation
from aule_kernels.backends.triton.runtime.card import card_of, interpreting, standing_in
from aule_kernels.core.errors import disk_remedy, is_out_of_memory, summarise
from aule_kernels.core.problem import Problem
from aule_kernels.core.settings import Settings

# With fewer keys the Hopper kernel's pipeline never fills, and its launch costs more.
HOPPER_MIN_KEYS = 256

HOPPER = HopperKernel()
PORTABLE = PortableKernel()


def _devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]


class TritonBackend(Backend):
    name = "triton"

    def status(self, settings: Settings) -> Status:
        if not (torch.cuda.is_available() or interpreting()):
            return Status(missing="torch sees no CUDA or ROCm GPU")
        cards = [card_of(device) for device in _devices()]
        # The card first: installing Triton would not help one that it has no code for.
        if problem := cards[0].unfit if all(card.unfit for card in cards) else installation.triton_problem():
            return Status(missing=problem)
        devices = tuple(f"{card.name} ({card.arch})" for card in cards)
        return Status(version=f"Triton {installation.triton_version()}", devices=devices)

    def self_test(self, settings: Settings) -> str | None:
        try:
            from aule_kernels.backends.triton.runtime import self_test

            self_test.run(next(device for device in _devices() if not card_of(device).unfit))
        except Exception as error:  # a broken install or driver raises anything
            if not is_out_of_memory(error):
                return f"Triton cannot run a kernel ({summarise(error)}). {disk_remedy(error) or self.remedy(error)}"
        return None

    def remedy(self, error: Exception) -> str:
        return installation.remedy_for(error)

    def identity(self, settings: Settings) -> str:
        return f"Triton {installation.triton_version()}{standing_in()}"

    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        return (HOPPER, PORTABLE) if settings.triton_hopper and problem.keys >= HOPPER_MIN_KEYS else (PORTABLE,)

    def device_refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
            return f"the tensors are on {device.type}, not on a CUDA or ROCm GPU"
        return card_of(device).unfit or installation.triton_problem()

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reason = self.device_refusal(problem.device)
        return [reason] if reason else []

    def passed_over(self, problem: Problem, settings: Settings, is_usable: IsUsable) -> str | None:
        return None if problem.device.type == "cuda" else f"the tensors are on {problem.device.type}"
