"""Tensors as TMA reads and writes them."""

import torch
from triton.experimental.gluon import language as gl

from aule_kernels.backends.triton.runtime.arguments import Descriptor
from aule_kernels.core.problem import Strides

SWIZZLE_BYTES = 128  # at most. A wider tile lies in shared memory as panels of this width


def descriptor(shape: tuple[int, ...], strides: Strides, rows: int, columns: int, dtype: torch.dtype) -> Descriptor:
    # The stride of a dimension of size 1 can be anything, and TMA checks it all the same.
    outer = (stride if size > 1 else 16 for size, stride in zip(shape[:3], strides, strict=False))
    swizzle_bytes = min(columns * dtype.itemsize, SWIZZLE_BYTES)
    shared_layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * dtype.itemsize, rank=4)
    return Descriptor(dtype, shape, (*outer, strides[3]), (1, 1, rows, columns), swizzle_bytes, shared_layout)
