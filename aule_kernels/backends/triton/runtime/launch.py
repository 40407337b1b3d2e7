"""Launching a compiled kernel in as little CPU time as possible.

A launch takes its tensors by the names of the kernel's parameters, and the other arguments are bound already.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch

from aule_kernels.backends.triton.runtime import cuda_driver
from aule_kernels.backends.triton.runtime.arguments import Descriptor, Pointer, leaves, map_leaves, type_name, value_of
from aule_kernels.platform.torch_private import current_gpu, current_stream

Launch = Callable[..., None]

# torch hands a model the same few addresses on every step, so the arguments that hold them are worth keeping.
MAX_BINDINGS = 256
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


class Grid(NamedTuple):
    blocks: int
    warps: int
    shared_bytes: int = 0


class Binding(NamedTuple):
    """A launch's arguments for one stream and one set of tensors. They never change, so threads may share them."""

    config: Any
    addresses: Any
    buffers: Any  # what the addresses point into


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


def through_driver(function: ctypes.c_void_p, grid: Grid, gpu: int, arguments: Mapping[str, Any]) -> Launch:
    """On NVIDIA. The driver takes an array of addresses, one for each parameter, and copies what they point to."""
    listed = [*parameters(arguments), *[Parameter(8)] * SCRATCH_POINTERS]
    Words = ctypes.c_uint64 * len(listed)
    fixed = Words(*(int.from_bytes(each.fixed, "little") for each in listed))
    fixed_addresses = Words(*range(start := ctypes.addressof(fixed), start + ctypes.sizeof(fixed), 8))
    slots = [slot for slot, each in enumerate(listed) if each.tensor]
    places = [(listed[slot].name, listed[slot].field) for slot in slots]
    shape = (grid.blocks, 1, 1), (32 * grid.warps, 1, 1), grid.shared_bytes
    launch_kernel = cuda_driver.library().cuLaunchKernelEx

    @functools.lru_cache(MAX_BINDINGS)
    def tensor_map(slot: int, pointer: int) -> cuda_driver.TensorMap:
        with cuda_driver.on_gpu(gpu):
            return cuda_driver.TensorMap(cast(Descriptor, listed[slot].tensor), pointer)

    @functools.lru_cache(MAX_BINDINGS)
    def bind(stream: int, *pointers: int) -> Binding:
        values, addresses, tensor_maps = Words(), Words.from_buffer_copy(fixed_addresses), []
        for slot, pointer in zip(slots, pointers, strict=True):
            if isinstance(listed[slot].tensor, Descriptor):
                tensor_maps.append(tensor_map(slot, pointer))
                addresses[slot] = tensor_maps[-1].address
            else:
                values[slot], addresses[slot] = pointer, ctypes.addressof(values) + 8 * slot
        return Binding(ctypes.byref(cuda_driver.LaunchConfig(*shape, stream)), addresses, (fixed, values, tensor_maps))

    def launch(**given: Any) -> None:
        pointers = [(given[name] if field is None else given[name][field]).data_ptr() for name, field in places]
        config, addresses, _buffers = bind(current_stream(gpu), *pointers)
        # The first try also fails in a thread that has not used a GPU yet.
        if current_gpu() != gpu or launch_kernel(config, function, addresses, None):
            with cuda_driver.on_gpu(gpu):
                cuda_driver.check(launch_kernel(config, function, addresses, None))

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
