"""Vulkan memory as a CUDA or ROCm tensor. torch's own allocations cannot be exported, so it goes this way round."""

import ctypes
import functools
import os
from types import SimpleNamespace
from typing import Any

import torch

from aule_kernels.backends.vulkan.driver.adapter import Adapter

_OPAQUE_FD, _DEDICATED = 1, 1


# CUDA and HIP lay these out alike.
class _Handle(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("fd", ctypes.c_int64),
        ("name", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("flags", ctypes.c_uint * 17),
    )


class _Span(ctypes.Structure):
    _fields_ = (("offset", ctypes.c_uint64), ("size", ctypes.c_uint64), ("flags", ctypes.c_uint * 17))


@functools.cache
def _driver() -> tuple[Any, str, str]:
    """The library, the prefix of its functions, and the one that unmaps."""
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so"), "hip", "Free"
    return ctypes.CDLL("libcuda.so.1"), "cu", "MemFree_v2"


def _call(name: str, *arguments: Any) -> None:
    library, prefix, _ = _driver()
    if status := getattr(library, prefix + name)(*arguments):
        raise OSError(f"{prefix}{name} failed with status {status}")


def same_gpu(adapter: Adapter, device: torch.device) -> bool:
    facts = torch.cuda.get_device_properties(device)
    bus = tuple(getattr(facts, f"pci_{part}_id", None) for part in ("domain", "bus", "device"))
    return str(getattr(facts, "uuid", "")).replace("-", "") == adapter.uuid.hex() or bus == adapter.pci


class Import:
    """Takes ownership of the file descriptor."""

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        self.device = device
        self._memory, self._pointer = ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # also makes the device's context current on this thread
            try:
                handle = _Handle(_OPAQUE_FD, descriptor, None, size, (_DEDICATED,))
                _call("ImportExternalMemory", ctypes.byref(self._memory), ctypes.byref(handle))
            except OSError:
                os.close(descriptor)
                raise
            _call(
                "ExternalMemoryGetMappedBuffer", ctypes.byref(self._pointer), self._memory, ctypes.byref(_Span(0, size))
            )
            interface = {"shape": (size,), "typestr": "|u1", "data": (self._pointer.value, False), "version": 2}
            self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)

    def close(self) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()
            _call(_driver()[2], self._pointer)
            _call("DestroyExternalMemory", self._memory)
