"""Our compute shaders, for any GPU with a Vulkan driver. Vulkan itself is loaded on first use."""

import dataclasses
from collections.abc import Hashable, Sequence

from aule_kernels.backends.base import Backend, IsUsable, Kernel, Status
from aule_kernels.backends.vulkan import discovery
from aule_kernels.backends.vulkan.discovery import adapter_in_use, chosen_adapter
from aule_kernels.backends.vulkan.kernels import MATRIX, SCALAR
from aule_kernels.core.problem import Problem
from aule_kernels.core.reasons import Cause
from aule_kernels.core.settings import Settings

__all__ = ["MATRIX", "SCALAR", "VulkanBackend", "adapter_in_use"]

# With fewer scores than this, the trip to the GPU and back takes longer than the CPU does.
MIN_AUTO_SCORES = 2**21


class VulkanBackend(Backend):
    name = "vulkan"

    def status(self, settings: Settings) -> Status:
        chosen, adapters = chosen_adapter(settings), discovery.discover()
        if isinstance(chosen, str):
            return Status(missing=chosen)
        assert not isinstance(adapters, str)
        return Status(version=f"device {chosen.index}", devices=tuple(map(str, adapters)))

    def identity(self, settings: Settings) -> str:
        adapter = adapter_in_use(settings)
        return f"Vulkan on {adapter.name}, driver {adapter.driver}"

    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        return (MATRIX, SCALAR) if settings.vulkan_matrix else (SCALAR,)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        if isinstance(adapter := chosen_adapter(settings), str):
            return [adapter]
        from aule_kernels.backends.vulkan import runtime

        if runtime.is_lost(adapter):
            return ["the device was lost; restart the program to use it again"]
        if (width := max(problem.head_dim, problem.value_dim)) > settings.vulkan_max_head_dim:
            return [Cause.ABOVE_VULKAN_LIMIT.text(width=width, limit=settings.vulkan_max_head_dim)]
        return []

    def advice(self, problem: Problem, settings: Settings) -> str | None:
        if (width := max(problem.head_dim, problem.value_dim)) <= settings.vulkan_max_head_dim:
            return None
        raised = dataclasses.replace(settings, vulkan_max_head_dim=width)
        if self.refusals(problem, raised) or SCALAR.refusals(problem, raised):
            return None
        return (
            f"Vulkan was not tried on heads of {width}. With vulkan_max_head_dim={width} (or "
            f"AULE_VULKAN_MAX_HEAD_DIM={width}), it is timed on them too, and runs if it is faster."
        )

    def runs_on(self, problem: Problem, settings: Settings) -> Hashable:
        return problem.device, settings.vulkan_device

    def copies(self, problem: Problem) -> bool:
        return problem.device.type != "cpu"

    def passed_over(self, problem: Problem, settings: Settings, is_usable: IsUsable) -> str | None:
        if problem.device.type == "cuda" and is_usable("triton"):
            return "Triton runs on this GPU without copies"
        if problem.batch * problem.heads * problem.queries * problem.keys < MIN_AUTO_SCORES:
            return "the call is too small to repay the copies"
        if isinstance(adapter := chosen_adapter(settings), str):
            return adapter
        return f"{adapter.name} is a software driver" if adapter.kind == "software" else None
