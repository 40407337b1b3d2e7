"""Buffers, and the three ways in which a piece's bytes reach a shader."""

import contextlib
from collections.abc import Hashable
from typing import Any

from aule_kernels.backends.vulkan.driver import api
from aule_kernels.backends.vulkan.driver.api import ffi, lib, struct, vk
from aule_kernels.backends.vulkan.driver.device import Device
from aule_kernels.backends.vulkan.driver.instance import instance

LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = VISIBLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # the CPU reads uncached memory very slowly
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_BY_FD = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT


def is_unified(device: Device) -> bool:
    return device.adapter.kind != "discrete" and any(~flags & (LOCAL | CACHED) == 0 for flags in device.memory_types)


class Memory:
    """`buffer` is what shaders use. Its bytes are reached in one of three ways:

    - it is `mapped`, on an integrated GPU;
    - it is exported to CUDA or ROCm, if `shared_with` names a device;
    - a `staging` buffer in system memory is `mapped`, with a copy each way.
    """

    def __init__(self, device: Device, size: int, shared_with: Hashable) -> None:
        self.device, self.size, self.shared_with = device, size, shared_with
        self.staging = None
        with contextlib.ExitStack() as self._resources:
            if shared_with is not None:
                self.buffer, self._exportable, self._allocated = self._allocate(LOCAL, exported=True)
            elif is_unified(device):
                self.buffer, memory, _ = self._allocate(LOCAL | CACHED)
                self.mapped = self._map(memory)
            else:
                self.buffer, *_ = self._allocate(LOCAL)
                self.staging, memory, _ = self._allocate(CACHED, VISIBLE)
                self.mapped = self._map(memory)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _allocate(self, *choices: int, exported: bool = False) -> tuple[Any, Any, int]:
        handle = self.device.handle
        sharing = struct("VkExternalMemoryBufferCreateInfo", handleTypes=_BY_FD) if exported else ffi.NULL
        buffer = api.create("Buffer", handle, pNext=sharing, size=self.size, usage=_USAGE)
        self._resources.callback(lib.vkDestroyBuffer, handle, buffer, ffi.NULL)
        needs = struct("VkMemoryRequirements")
        lib.vkGetBufferMemoryRequirements(handle, buffer, needs)
        index = next(
            index
            for wanted in choices
            for index, flags in enumerate(self.device.memory_types)
            if needs.memoryTypeBits >> index & 1 and flags & wanted == wanted
        )
        if exported:
            dedicated = struct("VkMemoryDedicatedAllocateInfo", buffer=buffer)
            sharing = struct("VkExportMemoryAllocateInfo", pNext=dedicated, handleTypes=_BY_FD)
        info = struct("VkMemoryAllocateInfo", pNext=sharing, allocationSize=needs.size, memoryTypeIndex=index)
        memory = ffi.new("VkDeviceMemory *")
        api.call("vkAllocateMemory", handle, info, ffi.NULL, memory)
        self._resources.callback(lib.vkFreeMemory, handle, memory[0], ffi.NULL)
        api.call("vkBindBufferMemory", handle, buffer, memory[0], 0)
        return buffer, memory[0], needs.size

    def _map(self, memory: Any) -> Any:
        address = ffi.new("void **")
        api.call("vkMapMemory", self.device.handle, memory, 0, self.size, 0, address)
        return ffi.buffer(address[0], self.size)

    def export(self) -> tuple[int, int]:
        """A file descriptor, and the size of the allocation."""
        descriptor = ffi.new("int *")
        info = struct("VkMemoryGetFdInfoKHR", memory=self._exportable, handleType=_BY_FD)
        if result := api.extension_function(instance(), "vkGetMemoryFdKHR")(self.device.handle, info, descriptor):
            raise api.VulkanError("vkGetMemoryFdKHR", result)
        return int(descriptor[0]), self._allocated
