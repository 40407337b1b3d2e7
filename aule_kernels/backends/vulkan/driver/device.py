"""An open Vulkan device: its queue and its pipelines."""

import struct as packing
import sys
import threading
from typing import Any

from aule_kernels.backends.vulkan.driver import api, assembler
from aule_kernels.backends.vulkan.driver.adapter import Adapter
from aule_kernels.backends.vulkan.driver.api import ffi, lib, struct, vk
from aule_kernels.backends.vulkan.driver.instance import physical_devices
from aule_kernels.backends.vulkan.driver.work import BINDINGS, CALL_FORMAT, Variant

EXPORT_EXTENSION = "VK_KHR_external_memory_fd"
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Device:
    """Hold `lock` while using it."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.lock = threading.Lock()
        self.can_export = EXPORT_EXTENSION in adapter.extensions and sys.platform == "linux"
        physical = physical_devices()[adapter.index]
        families = api.listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", physical)
        computing = [index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        # A queue without graphics leaves the desktop responsive.
        self.family = min(computing, key=lambda index: families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
        self.handle = self._open(physical)
        queue = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(self.handle, self.family, 0, queue)
        self.queue = queue[0]
        memory = struct("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(physical, memory)
        self.memory_types = [memory.memoryTypes[index].propertyFlags for index in range(memory.memoryTypeCount)]

        bindings = [(index, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, COMPUTE) for index in range(BINDINGS)]
        self.set_layout = api.create(
            "DescriptorSetLayout",
            self.handle,
            bindingCount=BINDINGS,
            pBindings=ffi.new("VkDescriptorSetLayoutBinding[]", bindings),
        )
        self.layout = api.create(
            "PipelineLayout",
            self.handle,
            setLayoutCount=1,
            pSetLayouts=ffi.new("VkDescriptorSetLayout *", self.set_layout),
            pushConstantRangeCount=1,
            pPushConstantRanges=struct("VkPushConstantRange", stageFlags=COMPUTE, size=packing.calcsize(CALL_FORMAT)),
        )
        self.pipelines: dict[Variant, Any] = {}

    def _open(self, physical: Any) -> Any:
        extensions = [EXPORT_EXTENSION] * self.can_export
        extensions += self.adapter.extensions & {"VK_KHR_portability_subset"}
        extensions += ["VK_KHR_shader_float_controls"] * self.adapter.keeps_infinities
        features = ffi.NULL
        if shapes := dict(self.adapter.matrix_shapes):
            extensions.append("VK_KHR_cooperative_matrix")
            if "bfloat16" in shapes:
                extensions.append("VK_KHR_shader_bfloat16")
                _keep_alive, features = api.bfloat16_features(enabled=True)
            features = struct("VkPhysicalDeviceCooperativeMatrixFeaturesKHR", pNext=features, cooperativeMatrix=1)
            features = struct("VkPhysicalDeviceVulkan12Features", pNext=features, shaderFloat16=1, vulkanMemoryModel=1)
        if shapes or self.adapter.has_int8_dots:  # Vulkan 1.3 guarantees all of these
            features = struct(
                "VkPhysicalDeviceVulkan13Features",
                pNext=features,
                subgroupSizeControl=1,
                computeFullSubgroups=1,
                maintenance4=1,
                shaderIntegerDotProduct=1,
            )
        priority = ffi.new("float *", 1.0)
        queue = struct("VkDeviceQueueCreateInfo", queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=priority)
        return api.create(
            "Device",
            physical,
            pNext=features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=api.names(extensions),
        )

    def pipeline(self, variant: Variant) -> Any:
        if variant not in self.pipelines:
            self.pipelines[variant] = self._compile(variant)
        return self.pipelines[variant]

    def _compile(self, variant: Variant) -> Any:
        code, count = assembler.module(variant.module, self.adapter.keeps_infinities), len(variant.constants)
        module = api.create("ShaderModule", self.handle, codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code))
        constants = struct(
            "VkSpecializationInfo",
            mapEntryCount=count,
            pMapEntries=ffi.new("VkSpecializationMapEntry[]", [(index, 4 * index, 4) for index in range(count)]),
            dataSize=4 * count,
            pData=ffi.new("uint32_t[]", [int(constant) for constant in variant.constants]),
        )
        subgroups = struct("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=variant.lanes)
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            pNext=subgroups if variant.lanes else ffi.NULL,
            flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if variant.lanes else 0,
            stage=COMPUTE,
            module=module,
            pName=ffi.new("char[]", b"main"),
            pSpecializationInfo=constants,
        )
        info = struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        pipeline = ffi.new("VkPipeline *")
        try:
            api.call("vkCreateComputePipelines", self.handle, ffi.NULL, 1, info, ffi.NULL, pipeline)
        except api.VulkanError as error:  # this shader's fault, and the other may well compile
            raise RuntimeError(f"the driver cannot compile it ({error})") from error
        finally:
            lib.vkDestroyShaderModule(self.handle, module, ffi.NULL)
        return pipeline[0]

    def close(self) -> None:
        for pipeline in self.pipelines.values():
            lib.vkDestroyPipeline(self.handle, pipeline, ffi.NULL)
        lib.vkDestroyPipelineLayout(self.handle, self.layout, ffi.NULL)
        lib.vkDestroyDescriptorSetLayout(self.handle, self.set_layout, ffi.NULL)
        lib.vkDestroyDevice(self.handle, ffi.NULL)
