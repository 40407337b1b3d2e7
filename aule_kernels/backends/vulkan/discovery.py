"""Finding the Vulkan devices without being taken down by a driver, and choosing one."""

import functools
import logging
import os
import sys

from aule_kernels.backends.vulkan.driver.adapter import Adapter, pick
from aule_kernels.core.errors import disk_remedy, raise_if_disk_is_full, say_once, summarise
from aule_kernels.core.reasons import Cause
from aule_kernels.core.settings import Settings
from aule_kernels.platform import child, forks

_REMEDIES = {
    "win32": "Install or update your GPU's driver, which includes Vulkan",
    "darwin": "Run `brew install molten-vk vulkan-loader`, and add /opt/homebrew/lib to DYLD_FALLBACK_LIBRARY_PATH",
}
_LINUX_REMEDY = "Install libvulkan1 (or vulkan-loader), and NVIDIA's driver or mesa-vulkan-drivers"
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


def _knock() -> None:
    try:
        child.run(KNOCK_CODE, None, KNOCK_SECONDS)
    except child.ChildDied:
        raise_if_disk_is_full()
        raise


@functools.cache
def discover() -> tuple[Adapter, ...] | str:
    """The devices, or why there are none."""
    remedy = _REMEDIES.get(sys.platform, _LINUX_REMEDY)
    try:
        from aule_kernels.backends.vulkan.driver import instance
    except ImportError:
        return "the vulkan package is not installed. Run `pip install vulkan` with this Python"
    except OSError:
        return f"there is no Vulkan loader. {remedy}"
    try:
        if child.can_start():
            _knock()
        _loaded_in.append(os.getpid())
        return instance.adapters() or f"no device supports Vulkan 1.1. {remedy}"
    except child.ChildDied as death:
        reason = f"a Vulkan driver {death}. {remedy}, or set AULE_VULKAN=off"
        say_once(logging.WARNING, f"{reason}. The other back ends run.")
        return reason
    except Exception as error:  # whatever a broken driver does, the other back ends must still run
        return disk_remedy(error) or f"no Vulkan driver works ({summarise(error)}). {remedy}"


def chosen_adapter(settings: Settings) -> Adapter | str:
    if _loaded_in and _loaded_in[0] != os.getpid():
        return "this process was forked from one that had used Vulkan. Start it with multiprocessing's spawn method"
    with _discovering:
        adapters = discover()
    if isinstance(adapters, str):
        return adapters
    known = "; ".join(f"{adapter.index}: {adapter.name}" for adapter in adapters)
    return pick(adapters, settings.vulkan_device) or Cause.NO_SUCH_VULKAN_DEVICE.text(
        wanted=settings.vulkan_device, known=known
    )


def adapter_in_use(settings: Settings) -> Adapter:
    adapter = chosen_adapter(settings)
    assert isinstance(adapter, Adapter), adapter
    return adapter
