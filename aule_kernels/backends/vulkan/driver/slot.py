"""The memory and commands of one piece in flight."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from aule_kernels.backends.vulkan.driver import api
from aule_kernels.backends.vulkan.driver.api import ffi, lib, struct, vk
from aule_kernels.backends.vulkan.driver.device import COMPUTE, Device
from aule_kernels.backends.vulkan.driver.memory import Memory
from aule_kernels.backends.vulkan.driver.work import BINDINGS, Piece, Submit

MIN_BYTES = 2**20
QUEUED_SUBMITS = 2  # enough to keep the GPU busy, and few enough that Cancel is prompt
WAIT_NANOSECONDS = 600 * 10**9

_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_EXTERNAL_QUEUE = 0xFFFFFFFE
_BEGIN = struct("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
# The stage and the accesses on one side of a barrier.
_TRANSFER = (vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT)
_SHADER = (vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT)
_CPU_READ = (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)


AnyMemory = TypeVar("AnyMemory", bound=Memory)


class Slot(Generic[AnyMemory]):
    def __init__(self, device: Device, new_memory: Callable[[Device, int, Any], AnyMemory]) -> None:
        self.device, self._new_memory = device, new_memory
        self._memory: AnyMemory | None = None
        handle = device.handle
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._command_pool = api.create("CommandPool", handle, flags=resettable, queueFamilyIndex=device.family)
        self._commands = ffi.new("VkCommandBuffer[]", QUEUED_SUBMITS)
        wanted = struct(
            "VkCommandBufferAllocateInfo", commandPool=self._command_pool, commandBufferCount=QUEUED_SUBMITS
        )
        api.call("vkAllocateCommandBuffers", handle, wanted, self._commands)
        self._fences = ffi.new("VkFence[]", [api.create("Fence", handle) for _ in range(QUEUED_SUBMITS)])
        self._queued: list[int] = []

        sizes = struct("VkDescriptorPoolSize", type=_STORAGE, descriptorCount=BINDINGS)
        self._descriptor_pool = api.create("DescriptorPool", handle, maxSets=1, poolSizeCount=1, pPoolSizes=sizes)
        layouts = ffi.new("VkDescriptorSetLayout *", device.set_layout)
        wanted = struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._descriptor_pool,
            descriptorSetCount=1,
            pSetLayouts=layouts,
        )
        self._set = ffi.new("VkDescriptorSet *")
        api.call("vkAllocateDescriptorSets", handle, wanted, self._set)

    @property
    def memory(self) -> AnyMemory:
        assert self._memory is not None
        return self._memory

    def reserve(self, size: int, shared_with: Hashable) -> None:
        """Grows by doubling, and never shrinks: the size of a piece is bounded."""
        if self._memory and self._memory.size >= size and self._memory.shared_with == shared_with:
            return
        self._free()
        size = min(max(1 << (size - 1).bit_length(), MIN_BYTES), self.device.adapter.buffer_bytes)
        self._memory = self._new_memory(self.device, size, shared_with)

    def bind(self, piece: Piece) -> None:
        spans = ffi.new("VkDescriptorBufferInfo[]", [(self.memory.buffer, r.offset, r.size) for r in piece.regions])
        write = struct(
            "VkWriteDescriptorSet",
            dstSet=self._set[0],
            descriptorCount=BINDINGS,
            descriptorType=_STORAGE,
            pBufferInfo=spans,
        )
        lib.vkUpdateDescriptorSets(self.device.handle, 1, write, 0, ffi.NULL)

    def submit(self, pipeline: Any, piece: Piece, submit: Submit, repeats: int = 1) -> None:
        """The first submit of a piece brings its inputs in, and the last takes its results out.

        `repeats` is for timing: it runs the shader that many times, one after another.
        """
        self.wait(leave=QUEUED_SUBMITS - 1)
        index = next(index for index in range(QUEUED_SUBMITS) if index not in self._queued)
        commands, layout, compute = self._commands[index], self.device.layout, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        api.call("vkBeginCommandBuffer", commands, _BEGIN)
        if submit is piece.submits[0]:
            self._bring_in(commands, piece)
        lib.vkCmdBindPipeline(commands, compute, pipeline)
        lib.vkCmdBindDescriptorSets(commands, compute, layout, 0, 1, self._set, 0, ffi.NULL)
        lib.vkCmdPushConstants(commands, layout, COMPUTE, 0, len(submit.constants), submit.constants)
        for repeat in range(repeats):
            if repeat:
                self._barrier(commands, self.memory.buffer, _SHADER, _SHADER)
            lib.vkCmdDispatch(commands, submit.workgroups, 1, 1)
        if submit is piece.submits[-1]:
            self._take_out(commands, piece)
        api.call("vkEndCommandBuffer", commands)
        info = struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=self._commands + index)
        api.call("vkQueueSubmit", self.device.queue, 1, info, self._fences[index])
        self._queued.append(index)

    def _barrier(
        self,
        commands: Any,
        buffer: Any,
        before: tuple[int, int],
        after: tuple[int, int],
        owners: tuple[int, int] = (0, 0),
    ) -> None:
        fields = (vk.VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER, ffi.NULL, before[1], after[1], *owners, buffer, 0)
        barrier = ffi.new("VkBufferMemoryBarrier *", (*fields, self.memory.size))
        lib.vkCmdPipelineBarrier(commands, before[0], after[0], 0, 0, ffi.NULL, 1, barrier, 0, ffi.NULL)

    def _bring_in(self, commands: Any, piece: Piece) -> None:
        memory = self.memory
        if memory.staging is not None:
            span = ffi.new("VkBufferCopy *", (0, 0, piece.input_bytes))
            lib.vkCmdCopyBuffer(commands, memory.staging, memory.buffer, 1, span)
            self._barrier(commands, memory.buffer, _TRANSFER, _SHADER)
        elif memory.shared_with is not None:
            self._barrier(commands, memory.buffer, _SHADER, _SHADER, (_EXTERNAL_QUEUE, self.device.family))

    def _take_out(self, commands: Any, piece: Piece) -> None:
        memory = self.memory
        if memory.staging is not None:
            self._barrier(commands, memory.buffer, _SHADER, _TRANSFER)
            span = ffi.new(
                "VkBufferCopy *", (piece.input_bytes, piece.input_bytes, piece.total_bytes - piece.input_bytes)
            )
            lib.vkCmdCopyBuffer(commands, memory.buffer, memory.staging, 1, span)
            self._barrier(commands, memory.staging, _TRANSFER, _CPU_READ)
        elif memory.shared_with is not None:
            self._barrier(commands, memory.buffer, _SHADER, _SHADER, (self.device.family, _EXTERNAL_QUEUE))
        else:
            self._barrier(commands, memory.buffer, _SHADER, _CPU_READ)

    def wait(self, leave: int = 0) -> None:
        while len(self._queued) > leave:
            fence = self._fences + self._queued[0]
            if api.call("vkWaitForFences", self.device.handle, 1, fence, 1, WAIT_NANOSECONDS) == vk.VK_TIMEOUT:
                raise api.VulkanError("vkWaitForFences", vk.VK_ERROR_DEVICE_LOST)
            self._queued.pop(0)
            api.call("vkResetFences", self.device.handle, 1, fence)

    def reset(self) -> None:
        """From any state, once the device is idle."""
        api.call("vkResetCommandPool", self.device.handle, self._command_pool, 0)
        api.call("vkResetFences", self.device.handle, QUEUED_SUBMITS, self._fences)
        self._queued.clear()

    def _free(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.close()

    def close(self) -> None:
        self._free()
        for fence in self._fences:
            lib.vkDestroyFence(self.device.handle, fence, ffi.NULL)
        lib.vkDestroyCommandPool(self.device.handle, self._command_pool, ffi.NULL)
        lib.vkDestroyDescriptorPool(self.device.handle, self._descriptor_pool, ffi.NULL)
