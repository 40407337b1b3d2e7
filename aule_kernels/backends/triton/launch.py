"""Launching a compiled kernel in as little of the host's time as Triton allows."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

Launch = Callable[..., None]
Describe = Callable[[Tensor], Any]  # makes a tensor's descriptor

MAX_ADDRESSES = 32
_NO_HOOKS = (None, None, None)  # the profilers' metadata, and what they call before and after


def _through_triton(kernel: Any, blocks: int, describers: Sequence[Describe], fixed: tuple[Any, ...]) -> Launch:
    run, handles, described = kernel.run, (kernel.function, kernel.packed_metadata, *_NO_HOOKS), len(describers)

    def launch(stream: int, arguments: tuple[Any, ...]) -> None:
        descriptors = [describe(tensor) for describe, tensor in zip(describers, arguments, strict=False)]
        run(blocks, 1, 1, stream, *handles, *descriptors, *arguments[described:], *fixed)

    return launch


def _is_known(backend: str) -> bool:
    return backend == "cuda" and triton.__version__.startswith("3.6.")


def _has_known_launcher(kernel: Any) -> bool:
    metadata = kernel.metadata
    return _is_known(metadata.target.backend) and not (metadata.global_scratch_size or metadata.profile_scratch_size)


def prebuild(backend: str, signature: dict[str, Any], descriptors: int) -> None:
    """Fill Triton 3.6's cache with the C code that a kernel will need, which can be built while the kernel compiles."""
    if _is_known(backend):
        from triton.backends.nvidia import driver

        _ = triton.runtime.driver.active  # builds the driver's own module
        code = driver.make_launcher({}, signature, [{}] * descriptors)
        paths = (driver.library_dirs(), driver.include_dirs, driver.libraries)
        driver.compile_module_from_src(code, "__triton_launcher", *paths)


def _direct(kernel: Any, blocks: int, describers: Sequence[Describe], fixed: tuple[Any, ...]) -> Launch:
    """Calls Triton 3.6's C launcher, without the Python around it that encodes every descriptor anew.

    A descriptor holds only an address and a shape, and torch hands a model the same few addresses on every step.
    """
    from triton.backends.nvidia.driver import make_tensordesc_arg

    wrapper, described = kernel.run, len(describers)
    run = inspect.getclosurevars(wrapper.launch).nonlocals["launcher"] if describers else wrapper.launch
    flags, no_scratch = (wrapper.launch_cooperative_grid, wrapper.launch_pdl), (None, None)
    handles = (kernel.function, *flags, *no_scratch, kernel.packed_metadata, *_NO_HOOKS)
    known: list[dict[int, list[Any]]] = [{} for _ in describers]

    def encode(index: int, tensor: Tensor) -> list[Any]:
        if len(known[index]) >= MAX_ADDRESSES:
            known[index].clear()
        fields: list[Any] = make_tensordesc_arg(describers[index](tensor), kernel.metadata.tensordesc_meta[index])
        known[index][tensor.data_ptr()] = fields
        return fields

    def launch(stream: int, arguments: tuple[Any, ...]) -> None:
        descriptors: list[Any] = []
        for index in range(described):
            descriptors += known[index].get(arguments[index].data_ptr()) or encode(index, arguments[index])
        run(blocks, 1, 1, stream, *handles, *descriptors, *arguments[described:], *fixed)

    return launch


def launcher(kernel: Any, blocks: int, index: int, describers: Sequence[Describe], fixed: tuple[Any, ...]) -> Launch:
    """For the current stream of GPU `index`. The first arguments are passed as descriptors, one for each describer."""
    run = (_direct if _has_known_launcher(kernel) else _through_triton)(kernel, blocks, describers, fixed)
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(*arguments: Any) -> None:
        if current_device() == index:
            run(current_stream(index), arguments)
        else:
            with torch.cuda.device(index):
                run(current_stream(index), arguments)

    return launch
