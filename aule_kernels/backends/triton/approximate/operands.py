"""What the passes need to know about a tensor, and the programs that walk over its rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from aule_kernels.backends.triton.runtime.arguments import Layout, Pointer, constants, layout
from aule_kernels.backends.triton.runtime.program import Program
from aule_kernels.core.problem import Problem, Strides


class Operand(NamedTuple):
    shape: tuple[int, int, int, int]
    strides: Strides
    dtype: torch.dtype
    aligned: bool = True

    @property
    def depth(self) -> int:
        """Its columns, padded for the tensor cores."""
        return max(int(triton.next_power_of_2(self.shape[3])), 64)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.dtype, self.aligned)

    @property
    def layout(self) -> Layout:
        return layout(self.strides, self.dtype)

    def program(self, kernel: Any, rows: int, warps: int = 4, /, **others: Any) -> Program:
        """For a kernel that takes this tensor as `Tokens`, with a thread block for each `rows` of them."""
        batch, heads, length, width = self.shape
        own = {"Tokens": self.pointer, "layout": self.layout, "heads": heads, "length": length}
        arguments = own | constants(DIM=width, DEPTH=self.depth, ROWS=rows) | others
        return Program(kernel, batch * heads * triton.cdiv(length, rows), arguments, {"num_warps": warps})


class Operands(NamedTuple):
    query: Operand
    key: Operand
    value: Operand


def dense_strides(shape: Sequence[int]) -> Strides:
    return shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1


def operands_of(problem: Problem) -> Operands:
    batch, kv_heads, keys, kind = problem.batch, problem.kv_heads, problem.keys, (problem.dtype, problem.aligned)
    return Operands(
        Operand((batch, problem.heads, problem.queries, problem.head_dim), problem.query_strides, *kind),
        Operand((batch, kv_heads, keys, problem.head_dim), problem.key_strides, *kind),
        Operand((batch, kv_heads, keys, problem.value_dim), problem.value_strides, *kind),
    )
