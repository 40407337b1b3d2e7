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
from aule_kernels.backends.triton.approximate import grouping, kernels
from aule_kernels.backends.triton.approximate.int8 import Prepare
from aule_kernels.backends.triton.approximate.operands import Operand, dense_strides, operands_of
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.mode import KEY_BLOCK, QUERY_BLOCK, Aids, Dense, Mode
from aule_kernels.backends.triton.program import Constant, Launch, Program, layout, pointer
from aule_kernels.problem import Mask, Problem, Tensors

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

    @property
    def mode(self) -> Mode:
        return Mode(listed=self.front // KEY_BLOCK + self.kept, biased=self.front // KEY_BLOCK)


def _sorted_shapes(problem: Problem, geometry: Geometry) -> list[tuple[int, ...]]:
    """Rows are padded to 16 bytes."""
    fronts = (0, geometry.front, geometry.front)
    shapes = (operand.shape for operand in operands_of(problem))
    return [(b, h, front + n, -(-width // 8) * 8) for (b, h, n, width), front in zip(shapes, fronts, strict=True)]


def listed(problem: Problem, geometry: Geometry) -> Problem:
    """The call that the dense kernel gets."""
    query, key, value = map(dense_strides, _sorted_shapes(problem, geometry))
    bias = dense_strides((problem.batch, problem.heads, geometry.query_blocks, geometry.front))
    return dataclasses.replace(
        problem,
        keys=geometry.front + geometry.blocks * KEY_BLOCK,
        query_strides=query,
        key_strides=key,
        value_strides=value,
        aligned=True,
        mask=Mask(torch.float32, bias, aligned=True, needs_grad=False),
    )


def programs(problem: Problem, geometry: Geometry) -> list[Program]:
    """They sort query, key and value, and put the output back."""
    out = Operand(problem.out_shape, problem.out_strides, problem.dtype)
    strides = [*map(dense_strides, _sorted_shapes(problem, geometry)), dense_strides(problem.out_shape)]
    others = [pointer(problem.dtype), pointer(torch.int64, aligned=False)]
    return [
        operand.program(
            kernels.permute,
            [*others, pointer(torch.float32) if pool else None],
            pool,
            before=[layout(own, problem.dtype)],
        )
        for operand, own, pool in zip(
            (*operands_of(problem), out), strides, (QUERY_POOL, KEY_POOL, KEY_BLOCK, 0), strict=True
        )
    ]


def importance_program(problem: Problem, geometry: Geometry, card: Card) -> Program:
    pools = (triton.cdiv(problem.keys, size) for size in (QUERY_POOL, KEY_POOL))
    sizes = (problem.head_dim, operands_of(problem)[0].depth, WEIGHED_BLOCKS)
    constants = (*sizes, QUERY_BLOCK // QUERY_POOL, KEY_BLOCK // KEY_POOL, card.is_interpreter)
    return Program(
        kernels.weigh,
        problem.batch * problem.heads * triton.cdiv(geometry.query_blocks, WEIGHED_BLOCKS),
        [pointer(torch.float32), pointer(torch.bfloat16), pointer(torch.float32)],
        [problem.group, *pools, geometry.blocks, problem.scale * math.log2(math.e), *map(Constant, constants)],
        {"num_warps": 4, "num_stages": 1 if card.is_amd else 3},
    )


def choose_blocks(weigh: Launch, query_pools: Tensor, key_pools: Tensor, geometry: Geometry) -> Tensor:
    """(heads, query blocks, kept): the key blocks that take most of the attention of a query block's pools."""
    importance = query_pools.new_empty(len(query_pools), geometry.query_blocks, geometry.blocks)
    # Centred, which softmax ignores, so that bf16 can hold the keys.
    weigh(query_pools, (key_pools - key_pools.mean(1, keepdim=True)).bfloat16(), importance)
    return importance.topk(geometry.kept, sorted=False).indices


def _routes(chosen: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """The bias of the front's tokens, and the lists."""
    blocks, biased = geometry.blocks, geometry.mode.biased
    bias = chosen.new_full((*chosen.shape[:2], geometry.front), -math.inf, dtype=torch.float32)
    bias[..., :blocks], bias[..., blocks : blocks + geometry.leftover] = math.log(KEY_BLOCK), 0
    lists = chosen.new_empty((*chosen.shape[:2], 2 + geometry.mode.listed), dtype=torch.int32)
    lists[..., 0], lists[..., 1] = biased, geometry.kept
    lists[..., 2 : 2 + biased], lists[..., 2 + biased :] = torch.arange(biased, device=chosen.device), chosen + biased
    return bias.scatter_(2, chosen, -math.inf), lists


def _fill_front(tokens: Tensor, pools: Tensor, per_block: int, geometry: Geometry) -> None:
    blocks, leftover = geometry.blocks, geometry.leftover
    tokens[:, :blocks] = pools[:, : blocks * per_block].unflatten(1, (blocks, per_block)).mean(2)
    tokens[:, blocks : blocks + leftover] = tokens[:, tokens.shape[1] - leftover :]
    tokens[:, blocks + leftover : geometry.front] = 0


def prepare(dense: Prepare, problem: Problem, card: Card, sparsity: float) -> Dense:
    device, geometry = problem.device, Geometry.of(problem.keys, sparsity)
    inner, group = listed(problem, geometry), grouping.prepare(problem, card)
    *sorters, put_back = (program.load(card, device) for program in programs(problem, geometry))
    weigh = importance_program(problem, geometry, card).load(card, device)
    attend = dense(inner, card, geometry.mode)

    def sort(index: int, tokens: Tensor, order: Tensor, pool: int) -> tuple[Tensor, Tensor]:
        batch, heads, length, width = tokens.shape
        target = tokens.new_empty(_sorted_shapes(problem, geometry)[index])[..., :width]
        pools = torch.empty(batch * heads, triton.cdiv(length, pool), width, dtype=torch.float32, device=device)
        sorters[index](tokens, target[:, :, -length:], order, pools)
        if index:
            _fill_front(target.flatten(0, 1), pools, KEY_BLOCK // pool, geometry)
        return target[:, :, : inner.keys if index else None], pools

    def run(tensors: Tensors) -> Result:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            query_order, key_order = group(tensors.query, tensors.key)
            query, query_pools = sort(0, tensors.query, query_order, QUERY_POOL)
            key, key_pools = sort(1, tensors.key, key_order, KEY_POOL)
            value, _ = sort(2, tensors.value, key_order, KEY_BLOCK)
            bias, lists = _routes(choose_blocks(weigh, query_pools, key_pools, geometry), geometry)
            sorted_out, _ = attend(Tensors(query, key, value, bias), Aids(lists=lists))
            out = new_output(problem)
            put_back(out, sorted_out, query_order, None)
        return out, None

    return run
