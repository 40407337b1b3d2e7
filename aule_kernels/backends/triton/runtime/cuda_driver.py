"""The few calls of NVIDIA's driver that load and launch a kernel.

Triton's own launcher is C code that it builds on first use, with a compiler and Python's headers that most Windows
users lack. The driver's library comes with the card.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint, c_uint32, c_uint64, c_void_p

import torch

from aule_kernels.backends.triton.runtime.arguments import Descriptor

# From cuda.h.
_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
_ELEMENT_TYPES = {torch.int8: 0, torch.float16: 6, torch.bfloat16: 9}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_TENSOR_MAP_BYTES = 128


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory while loading or launching a kernel.")
    if status:
        library().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def context_of(gpu: int) -> c_void_p:
    """The primary context, which is the one that torch uses."""
    check(library().cuInit(0))
    check(library().cuDeviceGet(byref(device := c_int()), gpu))
    check(library().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), device))
    return context


@contextlib.contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(context_of(gpu)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def load_function(gpu: int, cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
    """It stays loaded."""
    driver, module, function = library(), c_void_p(), c_void_p()
    with on_gpu(gpu):
        check(driver.cuModuleLoadData(byref(module), cubin))
        check(driver.cuModuleGetFunction(byref(function), module, name.encode()))
        check(driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return function


class TensorMap:
    """What TMA knows of a tensor: its address, shape and strides, and the block to move."""

    def __init__(self, described: Descriptor, data: int) -> None:
        self._buffer = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.address = ctypes.addressof(self._buffer) + -ctypes.addressof(self._buffer) % _TENSOR_MAP_BYTES
        rank, itemsize = len(described.shape), described.dtype.itemsize
        # The driver counts dimensions from the innermost, and one copy is no wider than the swizzle.
        box = (described.swizzle_bytes // itemsize, *reversed(described.block[:-1]))
        status = library().cuTensorMapEncodeTiled(
            c_void_p(self.address),
            _ELEMENT_TYPES[described.dtype],
            rank,
            c_void_p(data),
            (c_uint64 * rank)(*reversed(described.shape)),
            (c_uint64 * rank)(*(stride * itemsize for stride in reversed(described.strides[:-1]))),
            (c_uint32 * rank)(*box),
            (c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            _SWIZZLES[described.swizzle_bytes],
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )
        check(status)
