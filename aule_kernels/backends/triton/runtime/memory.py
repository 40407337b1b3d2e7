"""Allocating a launch's tensors with little CPU time. A training step needs eight."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from aule_kernels.core.problem import Problem
from aule_kernels.platform.torch_private import current_gpu, empty_on_current_gpu

Allocate = Callable[[], Tensor]


def allocator(device: torch.device, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Allocate:
    shape, strides = tuple(shape), tuple(strides)
    on_any_device = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return on_any_device
    gpu = device.index
    return lambda: empty_on_current_gpu(shape, strides, dtype) if current_gpu() == gpu else on_any_device()


def scratch_allocator(problem: Problem, length: int, dtype: torch.dtype = torch.float32) -> Allocate:
    return allocator(problem.device, dtype, (length,), (1,))


def lse_allocator(problem: Problem) -> Allocate:
    strides = (problem.heads * problem.queries, problem.queries, 1)
    return allocator(problem.device, torch.float32, problem.out_shape[:3], strides)
