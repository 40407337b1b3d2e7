"""The raw Vulkan calls of the `vulkan` package. Its Python wrappers are slow, and free nested structs early."""

import functools
import re
import weakref
from typing import Any

import cffi
import vulkan

from aule_kernels.core.errors import DeviceError

vk, ffi, lib = vulkan, vulkan.ffi, vulkan.lib

_children: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

# Newer than the package's headers.
BFLOAT16_COMPONENT = 1000141000
_BFLOAT16_FEATURES = 1000141000
_newer = cffi.FFI()
_newer.cdef("typedef struct { int sType; void *pNext; uint32_t type, dotProduct, cooperativeMatrix; } Bfloat16;")


class VulkanError(DeviceError):
    """Never worded as "out of memory": that is not torch's memory, so the next back end may well succeed."""

    def __init__(self, call: str, result: int) -> None:
        self.lost = result == vk.VK_ERROR_DEVICE_LOST
        meaning = {
            vk.VK_ERROR_DEVICE_LOST: "the device was lost",
            vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: "the device could not allocate",
            vk.VK_ERROR_OUT_OF_HOST_MEMORY: "the driver could not allocate",
            vk.VK_ERROR_INCOMPATIBLE_DRIVER: "no compatible driver",
        }
        super().__init__(f"{call}: {meaning.get(result, f'error {result}')}")


@functools.cache
def _structure_type(name: str) -> int | None:
    wanted = f"VKSTRUCTURETYPE{name[2:].upper()}"
    return next((value for key, value in vars(vk).items() if re.sub("_", "", key) == wanted), None)


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new struct, which keeps alive whatever its fields point to."""
    pointer = ffi.new(f"{name} *")
    if (structure_type := _structure_type(name)) is not None:
        pointer.sType = structure_type
    for field, value in fields.items():
        setattr(pointer, field, value)
    _children[pointer] = list(fields.values())
    return pointer


def names(strings: list[str]) -> Any:
    texts = [ffi.new("char[]", string.encode()) for string in strings]
    array = ffi.new("char *[]", texts or 1)
    _children[array] = texts
    return array


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def bfloat16_features(enabled: bool = False) -> tuple[Any, Any]:
    """The struct, and its address for a pNext chain."""
    features = _newer.new("Bfloat16 *", {"sType": _BFLOAT16_FEATURES, "type": enabled, "cooperativeMatrix": enabled})
    return features, ffi.cast("void *", int(_newer.cast("uintptr_t", features)))


def call(name: str, *arguments: Any) -> int:
    if (result := getattr(lib, name)(*arguments)) < 0:
        raise VulkanError(name, result)
    return int(result)


def create(kind: str, parent: Any, **fields: Any) -> Any:
    handle = ffi.new(f"Vk{kind} *")
    call(f"vkCreate{kind}", parent, struct(f"Vk{kind}CreateInfo", **fields), ffi.NULL, handle)
    return handle[0]


def listed(function: Any, item_type: str, *arguments: Any) -> Any:
    """Vulkan's two-call enumeration."""
    count = ffi.new("uint32_t *")
    function(*arguments, count, ffi.NULL)
    items = ffi.new(f"{item_type}[]", count[0])
    if (structure_type := _structure_type(item_type)) is not None:
        for item in items:
            item.sType = structure_type
    function(*arguments, count, items)
    return items


def extension_function(instance: Any, name: str) -> Any:
    return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
