"""What the passes need to know about a tensor, and the programs that walk over its rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from aule_kernels.backends.triton.mode import KEY_BLOCK
from aule_kernels.backends.triton.program import Constant, PerCall, Program, layout, pointer
from aule_kernels.core.problem import Problem, Strides

ROWS = KEY_BLOCK


class Operand(NamedTuple):
    shape: tuple[int, int, int, int]
    strides: Strides
    dtype: torch.dtype
    aligned: bool = True

    @property
    def depth(self) -> int:
        """Its columns, padded for the tensor cores."""
        return max(int(triton.next_power_of_2(self.shape[3])), 64)

    def program(
        self, kernel: Any, others: Sequence[PerCall | None], *fixed: Any, before: Sequence[Any] = (), rows: int = ROWS
    ) -> Program:
        """For a kernel whose arguments are the tensor, `others`, its layout, `before`, its sizes and `fixed`."""
        batch, heads, length, width = self.shape
        sizes = (heads, length, Constant(width), Constant(self.depth), Constant(rows))
        return Program(
            kernel,
            batch * heads * triton.cdiv(length, rows),
            [pointer(self.dtype, self.aligned), *others],
            [layout(self.strides, self.dtype), *before, *sizes, *map(Constant, fixed)],
            {"num_warps": 4},
        )


def dense_strides(shape: Sequence[int]) -> Strides:
    return shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1


def operands_of(problem: Problem) -> tuple[Operand, Operand, Operand]:
    batch, kv_heads, keys, kind = problem.batch, problem.kv_heads, problem.keys, (problem.dtype, problem.aligned)
    return (
        Operand((batch, problem.heads, problem.queries, problem.head_dim), problem.query_strides, *kind),
        Operand((batch, kv_heads, keys, problem.head_dim), problem.key_strides, *kind),
        Operand((batch, kv_heads, keys, problem.value_dim), problem.value_strides, *kind),
    )
