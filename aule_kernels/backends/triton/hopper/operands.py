"""Tensors as TMA reads and writes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from aule_kernels.backends.triton.program import PerCall, descriptor
from aule_kernels.core.problem import Strides


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    block: tuple[int, ...]
    dtype: torch.dtype

    def argument(self) -> PerCall:
        """Descriptors are made from a template, since their constructor repeats checks that `refusals` has made."""
        shared = gl.NVMMASharedLayout(min(self.block[3] * self.dtype.itemsize, 128), 8 * self.dtype.itemsize, rank=4)
        geometry = map(list, (self.shape, self.strides, self.block))
        fields = vars(TensorDescriptor(torch.empty(0, dtype=self.dtype), *geometry, shared))

        def describe(tensor: Tensor) -> Any:
            described = object.__new__(TensorDescriptor)
            described.__dict__ = {**fields, "base": tensor}
            return described

        return descriptor(self.dtype, self.block, shared, describe)


def operand(shape: tuple[int, ...], strides: Strides, rows: int, columns: int, dtype: torch.dtype) -> Operand:
    # The stride of a dimension of size 1 can be anything, and TMA checks it all the same.
    outer = (stride if size > 1 else 16 for size, stride in zip(shape[:3], strides, strict=False))
    return Operand(shape, (*outer, strides[3]), (1, 1, rows, columns), dtype)
