"""Block-sparse self-attention that needs no training.

Tokens are grouped by similarity. Each block of queries then attends exactly to its most important key blocks,
and to one pooled key and value for each of the others. The pooled tokens go at the front of the keys, under a
bias: the log of the block's size, or -inf for a block that is exact. Keys that fill no whole block join them.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from aule_kernels.backends.base import Result, new_output
from aule_kernels.backends.triton.approximate import grouping, int8, kernels, ranking
from aule_kernels.backends.triton.approximate.int8 import Prepare
from aule_kernels.backends.triton.approximate.operands import Operand, dense_strides, operands_of
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.mode import KEY_BLOCK, QUERY_BLOCK, Aids, Dense, Mode
from aule_kernels.backends.triton.program import Constant, Program, layout, pointer
from aule_kernels.core.problem import Mask, Problem, Tensors

# Importance is judged between small pools, so that a few unusual tokens, such as text among pixels, get a vote.
QUERY_POOL, KEY_POOL = 32, 16
WEIGHED_BLOCKS = 8  # of queries, by one thread block


class Geometry(NamedTuple):
    query_blocks: int
    blocks: int  # whole ones, of keys
    leftover: int  # keys
    kept: int  # blocks
    front: int  # rows before the real keys

    @classmethod
    def of(cls, length: int, sparsity: float) -> "Geometry":
        blocks, leftover = divmod(length, KEY_BLOCK)
        kept = max(int(round(blocks * (1 - sparsity), 6)), 1)
        front = triton.cdiv(blocks + leftover, KEY_BLOCK) * KEY_BLOCK
        return cls(triton.cdiv(length, QUERY_BLOCK), blocks, leftover, kept, front)

    def mode(self, quantised: bool) -> Mode:
        return Mode(quantised, listed=self.front // KEY_BLOCK + self.kept)


def _padded(operand: Operand, length: int, quantised: bool = False) -> Operand:
    """A dense tensor like it, of this length, whose rows are padded to 16 bytes, or in int8 for the tensor cores."""
    batch, heads, _, width = operand.shape
    pitch = operand.depth if quantised else -(-width // 8) * 8
    shape = (batch, heads, length, pitch if quantised else width)
    return Operand(shape, dense_strides((*shape[:3], pitch)), torch.int8 if quantised else operand.dtype)


def _sorted(problem: Problem, geometry: Geometry, quantised: bool) -> tuple[Operand, Operand, Operand]:
    (query, key, value), keys = operands_of(problem), geometry.front + geometry.blocks * KEY_BLOCK
    return _padded(query, problem.queries, quantised), _padded(key, keys, quantised), _padded(value, keys)


def _key_front(problem: Problem, geometry: Geometry) -> Operand:
    """Where the front waits, in 16 bits, for the scales that its blocks share."""
    return _padded(operands_of(problem)[1], geometry.front)


def listed(problem: Problem, geometry: Geometry, quantised: bool) -> Problem:
    """The call that the dense kernel gets."""
    query, key, value = _sorted(problem, geometry, quantised)
    bias = dense_strides((problem.batch, problem.heads, geometry.query_blocks, geometry.front))
    return dataclasses.replace(
        problem,
        keys=key.shape[2],
        head_dim=key.shape[3],
        query_strides=query.strides,
        key_strides=key.strides,
        value_strides=value.strides,
        aligned=True,
        mask=Mask(torch.float32, bias, aligned=True, needs_grad=False),
    )


def sorting_programs(problem: Problem, geometry: Geometry, card: Card, quantised: bool) -> list[Program]:
    """They sort query, key and value, and put the output back. In int8, one more quantises the keys' front."""
    (query, key, value), targets = operands_of(problem), _sorted(problem, geometry, quantised)
    front = _key_front(problem, geometry) if quantised else targets[1]
    of_query, of_key, of_value, of_front = (layout(each.strides, each.dtype) for each in (*targets, front))
    order, data, floats = pointer(torch.int64, aligned=False), pointer(problem.dtype), pointer(torch.float32)
    scored, scales = pointer(targets[0].dtype), floats if quantised else None
    for_query, for_value = [order, scored, scales, floats], [order, data, data, None, None, None]
    for_key = [order, scored, data, floats, scales, pointer(torch.bfloat16)]
    out = Operand(problem.out_shape, problem.out_strides, problem.dtype)
    programs = [
        query.program(kernels.sort_queries, for_query, QUERY_POOL, card.is_interpreter, before=[of_query]),
        key.program(kernels.sort_keys, for_key, KEY_POOL, card.is_interpreter, before=[of_key, of_front]),
        value.program(kernels.sort_keys, for_value, KEY_BLOCK, card.is_interpreter, before=[of_value, of_value]),
        out.program(kernels.put_back, [order, data], before=[layout(dense_strides(out.shape), out.dtype)]),
    ]
    if quantised:
        filled = front._replace(shape=(*front.shape[:2], geometry.blocks + geometry.leftover, front.shape[3]))
        programs.append(int8.program(filled, targets[1].strides, targets[1].shape[2] // KEY_BLOCK, centred=True))
    return programs


def ranking_programs(problem: Problem, geometry: Geometry, card: Card) -> list[Program]:
    heads, floats = problem.batch * problem.heads, pointer(torch.float32)
    pools = (triton.cdiv(problem.keys, size) for size in (QUERY_POOL, KEY_POOL))
    sizes = (problem.head_dim, operands_of(problem)[0].depth, WEIGHED_BLOCKS)
    constants = (*sizes, QUERY_BLOCK // QUERY_POOL, KEY_BLOCK // KEY_POOL, card.is_interpreter)
    weigh = Program(
        ranking.weigh,
        heads * triton.cdiv(geometry.query_blocks, WEIGHED_BLOCKS),
        [floats, pointer(torch.bfloat16), floats],
        [problem.group, *pools, geometry.blocks, problem.scale * math.log2(math.e), *map(Constant, constants)],
        {"num_warps": 4, "num_stages": 1 if card.is_amd else 3},
    )
    choose = Program(
        ranking.choose,
        heads * geometry.query_blocks,
        [floats, floats, pointer(torch.int32)],
        [*geometry[1:], geometry.front // KEY_BLOCK],
        {"num_warps": 1, "num_stages": 1},
    )
    return [weigh, choose]


def prepare(dense: Prepare, problem: Problem, card: Card, sparsity: float, quantised: bool) -> Dense:
    device, geometry = problem.device, Geometry.of(problem.keys, sparsity)
    mode, targets, group = (
        geometry.mode(quantised),
        _sorted(problem, geometry, quantised),
        grouping.prepare(problem, card),
    )
    sort_queries, sort_keys, sort_values, put_back, *quantise_front = (
        program.load(card, device) for program in sorting_programs(problem, geometry, card, quantised)
    )
    weigh, choose = (program.load(card, device) for program in ranking_programs(problem, geometry, card))
    attend, staging = dense(listed(problem, geometry, quantised), card, mode), _key_front(problem, geometry)

    def like(operand: Operand) -> Tensor:
        return torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device=device)

    def per_head(operand: Operand, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(*operand.shape[:2], *shape, dtype=dtype, device=device)

    def run(tensors: Tensors) -> Result:
        query_order, key_order, centres = group(tensors.query, tensors.key)
        query, key, value = map(like, targets)
        query_scales = per_head(targets[0], problem.queries) if quantised else None
        key_scales = per_head(targets[1], key.shape[2] // KEY_BLOCK) if quantised else None
        query_pools = per_head(targets[0], triton.cdiv(problem.keys, QUERY_POOL), problem.head_dim)
        key_pools = per_head(targets[1], triton.cdiv(problem.keys, KEY_POOL), problem.head_dim, dtype=torch.bfloat16)
        front = like(staging) if quantised else key
        sort_queries(tensors.query, query_order, query, query_scales, query_pools)
        sort_keys(tensors.key, key_order, key, front, centres, key_scales, key_pools)
        sort_values(tensors.value, key_order, value, value, None, None, None)
        if quantised:
            quantise_front[0](front, centres, key, key_scales)

        importance = per_head(targets[0], geometry.query_blocks, geometry.blocks)
        bias = per_head(targets[0], geometry.query_blocks, geometry.front)
        lists = per_head(targets[0], geometry.query_blocks, 2 + mode.listed, dtype=torch.int32)
        weigh(query_pools, key_pools, importance)
        choose(importance, bias, lists)
        sorted_out, _ = attend(Tensors(query, key, value, bias), Aids(query_scales, key_scales, lists))
        out = new_output(problem)
        put_back(out, query_order, sorted_out)
        return out, None

    return run
