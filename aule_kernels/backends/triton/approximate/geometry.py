"""How a sparse call's sorted tokens lie.

The keys start with a front: the mean of each group, and then the keys that fill no pair of groups. Each block of
queries sees the front under a bias of its own: the log of a group's size, or -inf for a group that it takes exactly.
"""

from typing import NamedTuple

import torch
import triton

from aule_kernels.backends.triton.approximate.operands import Operand, Operands, dense_strides, operands_of
from aule_kernels.backends.triton.mode import Mode, key_group
from aule_kernels.core.problem import Mask, Problem, strides_like
from aule_kernels.core.settings import Settings


class Geometry(NamedTuple):
    query_block: int  # queries that share a list
    query_blocks: int
    key_group: int  # keys that are kept or summarised together
    groups: int  # in pairs, since two small ones fill a tile
    leftover: int  # keys
    kept: int  # groups
    front: int  # rows
    adaptive: bool  # each head keeps as many groups as it needs, and at least `kept`
    masked: bool

    @classmethod
    def of(cls, problem: Problem, settings: Settings, query_block: int) -> "Geometry":
        pair = 2 * key_group(problem, settings)
        pairs, leftover = divmod(problem.keys, pair)
        exact_keys = int(round(problem.keys * (1 - settings.sparsity), 3)) if settings.sparsity else 0
        return cls(
            query_block,
            query_blocks=triton.cdiv(problem.queries, query_block),
            key_group=pair // 2,
            groups=2 * pairs,
            leftover=leftover,
            kept=2 * max((exact_keys - leftover) // pair, 1),
            front=triton.cdiv(2 * pairs + leftover, pair) * pair,
            adaptive=settings.max_error > 0,
            masked=problem.mask is not None,
        )

    @property
    def mode(self) -> Mode:
        listed = self.front // self.key_group + (self.groups if self.adaptive else self.kept)
        return Mode(False, listed, self.query_block, self.key_group, key_bias=self.masked)


def padded(operand: Operand, length: int, keeps_order: bool = False) -> Operand:
    """A dense tensor like it, of this length, whose rows are padded to 16 bytes."""
    batch, heads, _, width = operand.shape
    whole = (batch, heads, length, -(-width // 8) * 8)
    strides = strides_like(operand.strides, whole) if keeps_order else dense_strides(whole)
    return Operand((*whole[:3], width), strides, operand.dtype)


def sorted_operands(problem: Problem, geometry: Geometry) -> Operands:
    """The query keeps its order of heads and rows, which the output follows."""
    (query, key, value), keys = operands_of(problem), geometry.front + geometry.groups * geometry.key_group
    return Operands(padded(query, problem.queries, keeps_order=True), padded(key, keys), padded(value, keys))


def listed(problem: Problem, geometry: Geometry) -> Problem:
    """The call that the dense kernel gets."""
    query, key, value = sorted_operands(problem, geometry)
    bias = dense_strides((problem.batch, problem.heads, geometry.query_blocks, geometry.front))
    return problem._replace(
        keys=key.shape[2],
        query_strides=query.strides,
        key_strides=key.strides,
        value_strides=value.strides,
        aligned=True,
        mask=Mask(torch.float32, bias, aligned=True, needs_grad=False),
    )
