"""Our compute shaders, for any GPU with a Vulkan driver. Vulkan itself is loaded on first use."""

import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Hashable, Sequence

from aule_kernels.backends.base import Backend, Forward, IsUsable, Kernel, Status
from aule_kernels.backends.vulkan import variants
from aule_kernels.backends.vulkan.adapter import Adapter, pick
from aule_kernels.core.errors import say_once, summarise
from aule_kernels.core.problem import HALF_DTYPES, Problem, dtype_name
from aule_kernels.core.settings import Settings
from aule_kernels.platform import child, forks

_REMEDIES = {
    "win32": "Install or update your GPU's driver, which includes Vulkan",
    "darwin": "Run `brew install molten-vk vulkan-loader`, and add /opt/homebrew/lib to DYLD_FALLBACK_LIBRARY_PATH",
}
_LINUX_REMEDY = "Install libvulkan1 (or vulkan-loader), and NVIDIA's driver or mesa-vulkan-drivers"
# With fewer scores than this, the trip to the GPU and back takes longer than the CPU does.
MIN_AUTO_SCORES = 2**21
# Creating an instance loads every installed driver and layer, and a broken one can take the process with it.
# This imports no torch, and takes a fraction of a second.
KNOCK_CODE = """
import contextlib, vulkan
with contextlib.suppress(Exception):  # an ordinary error is met again, and explained, in the main process
    application = vulkan.VkApplicationInfo(apiVersion=vulkan.VK_MAKE_VERSION(1, 3, 0))
    instance = vulkan.vkCreateInstance(vulkan.VkInstanceCreateInfo(pApplicationInfo=application), None)
    for device in vulkan.vkEnumeratePhysicalDevices(instance):
        vulkan.vkGetPhysicalDeviceProperties(device)
"""
KNOCK_SECONDS = 30

_discovering = forks.lock()
_loaded_in: list[int] = []  # the process that loaded the drivers. Their threads do not survive a fork


@functools.cache
def discover() -> tuple[Adapter, ...] | str:
    """The devices, or why there are none."""
    remedy = _REMEDIES.get(sys.platform, _LINUX_REMEDY)
    try:
        from aule_kernels.backends.vulkan import instance
    except ImportError:
        return "the vulkan package is not installed. Run `pip install vulkan` with this Python"
    except OSError:
        return f"there is no Vulkan loader. {remedy}"
    try:
        if child.can_start():
            child.run(KNOCK_CODE, None, KNOCK_SECONDS)
        _loaded_in.append(os.getpid())
        return instance.adapters() or f"no device supports Vulkan 1.1. {remedy}"
    except child.ChildDied as death:
        reason = f"a Vulkan driver {death}. {remedy}, or set AULE_VULKAN=off"
        say_once(logging.WARNING, f"{reason}. The other back ends run.")
        return reason
    except Exception as error:  # whatever a broken driver does, the other back ends must still run
        return f"no Vulkan driver works ({summarise(error)}). {remedy}"


def chosen_adapter(settings: Settings) -> Adapter | str:
    if _loaded_in and _loaded_in[0] != os.getpid():
        return "this process was forked from one that had used Vulkan. Start it with multiprocessing's spawn method"
    with _discovering:
        adapters = discover()
    if isinstance(adapters, str):
        return adapters
    known = "; ".join(f"{adapter.index}: {adapter.name}" for adapter in adapters)
    return pick(adapters, settings.vulkan_device) or f"vulkan_device {settings.vulkan_device!r} matches none of {known}"


def adapter_in_use(settings: Settings) -> Adapter:
    adapter = chosen_adapter(settings)
    assert isinstance(adapter, Adapter), adapter
    return adapter


class ScalarKernel(Kernel):
    name = "scalar"
    max_head_dim = 256
    takes_extras = False
    trains = False
    capturable = False
    may_crash = True

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int]:
        return 203, 77 if problem.keys <= variants.FEW_KEYS else 461

    def variant(self, problem: Problem, adapter: Adapter) -> variants.Variant | None:
        return variants.scalar(problem, adapter)

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        from aule_kernels.backends.vulkan import runtime

        variant = self.variant(problem, adapter_in_use(settings))
        assert variant is not None
        return runtime.prepare(problem, adapter_in_use(settings), variant)


class MatrixKernel(ScalarKernel):
    name = "matrix"
    dtypes = HALF_DTYPES

    def variant(self, problem: Problem, adapter: Adapter) -> variants.Variant | None:
        return variants.matrix(problem, adapter)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons, adapter = super().refusals(problem, settings), adapter_in_use(settings)
        if problem.needs_lse:
            reasons.append("it sums rounded weights, which is right for the output and coarse for the log-sum-exp")
        if problem.dtype not in dict(adapter.matrix_shapes):
            reasons.append(f"the device has no {dtype_name(problem.dtype)} matrices that we trust")
        elif self.variant(problem, adapter) is None:
            reasons.append("the device has too little shared memory for this head_dim")
        return reasons


MATRIX = MatrixKernel()
SCALAR = ScalarKernel()


class VulkanBackend(Backend):
    name = "vulkan"

    def status(self, settings: Settings) -> Status:
        chosen, adapters = chosen_adapter(settings), discover()
        if isinstance(chosen, str) or isinstance(adapters, str):
            return Status(missing=str(chosen))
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
            return [f"head_dim {width} is above vulkan_max_head_dim ({settings.vulkan_max_head_dim})"]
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
