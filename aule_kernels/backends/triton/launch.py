"""Launching a compiled kernel in as little CPU time as possible.

A launch takes its tensors by the names of the kernel's parameters, and the other arguments are bound already.
"""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from aule_kernels.backends.triton import cuda_driver
from aule_kernels.backends.triton.arguments import Descriptor, Pointer, leaves, map_leaves, type_name, value_of
from aule_kernels.platform.torch_private import current_stream

Launch = Callable[..., None]

# torch hands a model the same few addresses on every step, so their tensor maps are worth keeping.
MAX_TENSOR_MAPS = 32
# Triton ends every kernel's parameters with up to two pointers to scratch memory, which ours do not use.
SCRATCH_POINTERS = 2
_SCALAR_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}
_PTX_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[\n]*(?:\[(\d+)\])?")


class Parameter(NamedTuple):
    """One of the values that the driver copies to the GPU."""

    size: int
    fixed: bytes = b""
    tensor: Pointer | Descriptor | None = None
    name: str = ""  # of the argument that gives the tensor
    field: int | None = None  # its place in that argument, if that is a record


def parameters(arguments: Mapping[str, Any]) -> Iterator[Parameter]:
    def scalar(kind: str, value: float) -> Parameter:
        packed = struct.pack(_SCALAR_FORMATS[kind], value)
        return Parameter(len(packed), packed)

    names = list(arguments)
    for (position, *field), argument in leaves(tuple(arguments.values())):
        if isinstance(argument, Pointer):
            yield Parameter(8, b"", argument, names[position], *field)
        elif isinstance(argument, Descriptor):
            yield Parameter(128, b"", argument, names[position], *field)
            yield from (scalar("i32", size) for size in argument.shape)
            yield from (scalar("i64", stride) for stride in argument.strides)
        elif type_name(argument) != "constexpr":
            yield scalar(type_name(argument), value_of(argument))


def check_parameters(compiled: Any, arguments: Mapping[str, Any]) -> None:
    """A Triton that passes arguments in another way must fail here, since on the GPU it would end the process."""
    entry = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    theirs = [int(bits) // 8 * int(count or 1) for bits, count in _PTX_PARAMETER.findall(entry)]
    ours = [parameter.size for parameter in parameters(arguments)]
    needs_scratch = any(getattr(compiled.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if needs_scratch or theirs not in (ours + [8] * count for count in range(SCRATCH_POINTERS + 1)):
        raise RuntimeError("this version of Triton passes a kernel's arguments in a way that Aule does not know")


def through_driver(
    function: ctypes.c_void_p, metadata: Any, blocks: int, gpu: int, arguments: Mapping[str, Any]
) -> Launch:
    """On NVIDIA. The driver takes an array of addresses, one for each parameter, and copies what they point to."""
    listed = [*parameters(arguments), *[Parameter(8)] * SCRATCH_POINTERS]
    values = (ctypes.c_uint64 * len(listed))(*(int.from_bytes(each.fixed, "little") for each in listed))
    addresses = (ctypes.c_void_p * len(listed))(*(ctypes.addressof(values) + 8 * slot for slot in range(len(listed))))
    pointers = [(slot, each.name, each.field) for slot, each in enumerate(listed) if isinstance(each.tensor, Pointer)]
    descriptors = [
        (slot, each.name, functools.lru_cache(MAX_TENSOR_MAPS)(functools.partial(cuda_driver.TensorMap, each.tensor)))
        for slot, each in enumerate(listed)
        if isinstance(each.tensor, Descriptor)
    ]
    config = cuda_driver.LaunchConfig((blocks, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared)
    context, current = cuda_driver.context_of(gpu).value, ctypes.c_void_p()
    config_address, current_address = ctypes.byref(config), ctypes.byref(current)
    get_context, launch_kernel = cuda_driver.library().cuCtxGetCurrent, cuda_driver.library().cuLaunchKernelEx
    lock = threading.RLock()  # the driver reads these buffers with the GIL released

    def launch(**given: Any) -> None:
        with lock:
            get_context(current_address)
            if current.value != context:  # another GPU is current, or this thread has not used one yet
                with cuda_driver.on_gpu(gpu):
                    return launch(**given)
            for slot, name, field in pointers:
                values[slot] = (given[name] if field is None else given[name][field]).data_ptr()
            for slot, name, tensor_map in descriptors:
                addresses[slot] = tensor_map(given[name].data_ptr()).address
            config.stream = current_stream(gpu)
            if status := launch_kernel(config_address, function, addresses, None):
                cuda_driver.check(status)

    return launch


def positional(arguments: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], list[Any]]:
    """From the tensors of a launch to all of the kernel's arguments, in the form that Triton itself takes."""
    fixed = {name: map_leaves(value_of, argument) for name, argument in arguments.items()}
    return lambda given: list({**fixed, **given}.values())


def through_triton(compiled: Any, blocks: int, gpu: int, arguments: Mapping[str, Any]) -> Launch:
    """On AMD."""
    with torch.cuda.device(gpu):
        run, complete = compiled[blocks, 1, 1], positional(arguments)

    def launch(**given: Any) -> None:
        with torch.cuda.device(gpu):
            run(*complete(given), stream=current_stream(gpu))

    return launch
