"""The Vulkan instance, and the facts about each physical device."""

import atexit
import functools
from typing import Any

from aule_kernels.backends.vulkan.driver import api
from aule_kernels.backends.vulkan.driver.adapter import AMD, INTEL, NVIDIA, Adapter
from aule_kernels.backends.vulkan.driver.api import ffi, lib, struct, vk
from aule_kernels.platform import forks

VULKAN_1_1, VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 1, 0), vk.VK_MAKE_VERSION(1, 3, 0)
_KINDS = ("other", "integrated", "discrete", "virtual", "software")
# For a call that has not been timed yet, by kind and whether it has matrices: tenths of a second on a slow GPU.
_SUBMIT_FLOPS = {("discrete", True): 400e9, ("discrete", False): 100e9}
_SMALL_GPU_SUBMIT_FLOPS = 10e9
_COMPONENTS = {"float16": vk.VK_COMPONENT_TYPE_FLOAT16_KHR, "bfloat16": api.BFLOAT16_COMPONENT}


@functools.cache
def instance() -> Any:
    available = api.listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", ffi.NULL)
    # MoltenVK is hidden without this.
    portability = [
        name for each in available if (name := api.text(each.extensionName)) == "VK_KHR_portability_enumeration"
    ]
    info = struct(
        "VkInstanceCreateInfo",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=struct("VkApplicationInfo", apiVersion=VULKAN_1_3),
        enabledExtensionCount=len(portability),
        ppEnabledExtensionNames=api.names(portability),
    )
    handle = ffi.new("VkInstance *")
    api.call("vkCreateInstance", info, ffi.NULL, handle)
    atexit.register(lib.vkDestroyInstance, handle[0], ffi.NULL)
    forks.in_child(lambda: atexit.unregister(lib.vkDestroyInstance))
    forks.in_child(forks.skip_native_exit_handlers)  # Mesa's would wait for threads that stayed with the parent
    return handle[0]


@functools.cache
def physical_devices() -> list[Any]:
    return list(api.listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance()))


def _properties(physical: Any, name: str) -> Any:
    answer = struct(f"VkPhysicalDevice{name}")
    lib.vkGetPhysicalDeviceProperties2(physical, struct("VkPhysicalDeviceProperties2", pNext=answer))
    return answer


def _features(physical: Any, answer: Any) -> Any:
    lib.vkGetPhysicalDeviceFeatures2(physical, struct("VkPhysicalDeviceFeatures2", pNext=answer))
    return answer


def _matrices_are_trusted(physical: Any, vendor: int, extensions: frozenset[str]) -> bool:
    """Some drivers advertise matrices that they emulate, run slowly or miscompile."""
    if vendor == AMD:  # RDNA3 and later, which are also the first with mixed-sign dot products in hardware
        dot = _properties(physical, "Vulkan13Properties")
        return bool(dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
    if vendor == INTEL:  # Xe2 and later; the Arc A-series has 8-wide subgroups
        return bool(_properties(physical, "Vulkan13Properties").minSubgroupSize >= 16)
    if vendor == NVIDIA and "VK_NV_shader_sm_builtins" in extensions:  # Turing holds 32 warps
        return bool(_properties(physical, "ShaderSMBuiltinsPropertiesNV").shaderWarpsPerSM != 32)
    return True


def _matrix_shapes(physical: Any, extensions: frozenset[str]) -> tuple[tuple[str, tuple[int, int]], ...]:
    if not _features(physical, struct("VkPhysicalDeviceVulkan12Features")).shaderFloat16:
        return ()
    bfloat16, address = api.bfloat16_features()
    if "VK_KHR_shader_bfloat16" in extensions:
        _features(physical, address)
    enumerate_shapes = api.extension_function(instance(), "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    offered = api.listed(enumerate_shapes, "VkCooperativeMatrixPropertiesKHR", physical)
    shapes = {
        dtype: [
            (shape.MSize, shape.NSize)
            for shape in offered
            if shape.AType == shape.BType == component
            and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and shape.NSize == shape.KSize
            and {shape.MSize, shape.NSize} <= {8, 16}
        ]
        for dtype, component in _COMPONENTS.items()
        if dtype == "float16" or bfloat16.cooperativeMatrix
    }
    return tuple((dtype, max(usable)) for dtype, usable in shapes.items() if usable)


def _driver(physical: Any, facts: Any, extensions: frozenset[str]) -> str:
    """Each vendor packs its number in its own way, so the text is for people and the number for the cache."""
    known = "VK_KHR_driver_properties" in extensions
    text = api.text(_properties(physical, "DriverProperties").driverInfo) if known else ""
    return f"{text} {facts.driverVersion:#x}".strip()


def _describe(index: int, physical: Any) -> Adapter | None:
    facts = struct("VkPhysicalDeviceProperties")
    lib.vkGetPhysicalDeviceProperties(physical, facts)
    if facts.apiVersion < VULKAN_1_1:
        return None
    listing = api.listed(lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", physical, ffi.NULL)
    extensions = frozenset(api.text(each.extensionName) for each in listing)
    has_matrices = (
        facts.apiVersion >= VULKAN_1_3
        and "VK_KHR_cooperative_matrix" in extensions
        and _features(physical, struct("VkPhysicalDeviceCooperativeMatrixFeaturesKHR")).cooperativeMatrix
        and _properties(physical, "Vulkan13Properties").requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        and _matrices_are_trusted(physical, facts.vendorID, extensions)
    )
    bus = _properties(physical, "PCIBusInfoPropertiesEXT") if "VK_EXT_pci_bus_info" in extensions else None
    allocation_bytes = _properties(physical, "Maintenance3Properties").maxMemoryAllocationSize
    identity, kind = _properties(physical, "IDProperties"), _KINDS[facts.deviceType]
    return Adapter(
        index=index,
        name=api.text(facts.deviceName),
        kind=kind,
        vendor=facts.vendorID,
        driver=_driver(physical, facts, extensions),
        uuid=bytes(identity.deviceUUID),
        pci=(bus.pciDomain, bus.pciBus, bus.pciDevice) if bus else None,
        extensions=extensions,
        shared_bytes=facts.limits.maxComputeSharedMemorySize,
        buffer_bytes=min(facts.limits.maxStorageBufferRange, allocation_bytes),
        max_workgroups=facts.limits.maxComputeWorkGroupCount[0],
        keeps_infinities="VK_KHR_shader_float_controls" in extensions
        and bool(_properties(physical, "FloatControlsProperties").shaderSignedZeroInfNanPreserveFloat32),
        has_int8_dots=facts.apiVersion >= VULKAN_1_3
        and (
            kind == "software"
            or bool(_properties(physical, "Vulkan13Properties").integerDotProduct4x8BitPackedSignedAccelerated)
        ),
        lanes=_properties(physical, "Vulkan13Properties").minSubgroupSize if has_matrices else 0,
        matrix_shapes=_matrix_shapes(physical, extensions) if has_matrices else (),
        submit_flops=_SUBMIT_FLOPS.get((kind, has_matrices), _SMALL_GPU_SUBMIT_FLOPS),
    )


def adapters() -> tuple[Adapter, ...]:
    described = (_describe(index, physical) for index, physical in enumerate(physical_devices()))
    return tuple(adapter for adapter in described if adapter)
