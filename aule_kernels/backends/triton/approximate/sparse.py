"""Block-sparse attention that needs no training.

Tokens are grouped by similarity. Each block of queries then attends exactly to its most important key blocks,
and to one pooled key and value for each of the others. The pooled tokens go at the front of the keys, under a
bias: the log of the block's size, or -inf for a block that is exact. Keys that fill no whole block join them.
Under a key mask, an exact block that holds a masked key is visited under a bias too.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from aule_kernels.backends.base import Result, new_output
from aule_kernels.backends.triton.approximate import budget, grouping, int8, kernels, key_mask, ranking
from aule_kernels.backends.triton.approximate.int8 import Prepare
from aule_kernels.backends.triton.approximate.operands import Operand, Operands, dense_strides, operands_of
from aule_kernels.backends.triton.arguments import FLOATS, INTEGERS, Pointer, constants, layout
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.mode import KEY_BLOCK, KEY_POOL, QUERY_BLOCK, QUERY_POOL, Aids, Dense, Mode
from aule_kernels.backends.triton.program import Program, load_all
from aule_kernels.core.problem import Mask, Problem, Tensors
from aule_kernels.core.settings import Settings

WEIGHED_BLOCKS = 8  # of queries, by one thread block


class Geometry(NamedTuple):
    query_blocks: int
    blocks: int  # whole ones, of keys
    leftover: int  # keys
    kept: int  # blocks
    front: int  # rows before the real keys
    adaptive: bool  # each head keeps as many blocks as it needs, and at least `kept`
    masked: bool

    @classmethod
    def of(cls, problem: Problem, sparsity: float, adaptive: bool = False) -> "Geometry":
        blocks, leftover = divmod(problem.keys, KEY_BLOCK)
        kept = max(int(round(blocks * (1 - sparsity), 6)), 1) if sparsity else 1
        front = triton.cdiv(blocks + leftover, KEY_BLOCK) * KEY_BLOCK
        query_blocks = triton.cdiv(problem.queries, QUERY_BLOCK)
        return cls(query_blocks, blocks, leftover, kept, front, adaptive, problem.mask is not None)

    def mode(self, quantised: bool) -> Mode:
        listed = self.front // KEY_BLOCK + (self.blocks if self.adaptive else self.kept)
        return Mode(quantised, listed, key_bias=self.masked)


def _padded(operand: Operand, length: int, quantised: bool = False) -> Operand:
    """A dense tensor like it, of this length, whose rows are padded to 16 bytes, or in int8 for the tensor cores."""
    batch, heads, _, width = operand.shape
    pitch = operand.depth if quantised else -(-width // 8) * 8
    shape = (batch, heads, length, pitch if quantised else width)
    return Operand(shape, dense_strides((*shape[:3], pitch)), torch.int8 if quantised else operand.dtype)


def _sorted(problem: Problem, geometry: Geometry, quantised: bool) -> Operands:
    (query, key, value), keys = operands_of(problem), geometry.front + geometry.blocks * KEY_BLOCK
    return Operands(_padded(query, problem.queries, quantised), _padded(key, keys, quantised), _padded(value, keys))


def _key_front(problem: Problem, geometry: Geometry) -> Operand:
    """Where the front waits, in 16 bits, for the scales that its blocks share."""
    return _padded(operands_of(problem).key, geometry.front)


def listed(problem: Problem, geometry: Geometry, quantised: bool) -> Problem:
    """The call that the dense kernel gets."""
    query, key, value = _sorted(problem, geometry, quantised)
    bias = dense_strides((problem.batch, problem.heads, geometry.query_blocks, geometry.front))
    return problem._replace(
        keys=key.shape[2],
        head_dim=key.shape[3],
        query_strides=query.strides,
        key_strides=key.strides,
        value_strides=value.strides,
        aligned=True,
        mask=Mask(torch.float32, bias, aligned=True, needs_grad=False),
    )


class Sorters(NamedTuple):
    query: Program
    key: Program
    value: Program
    put_back: Program  # the output, in the queries' first order
    quantise_front: Program | None


def sorting_programs(problem: Problem, geometry: Geometry, card: Card, quantised: bool) -> Sorters:
    given, targets = operands_of(problem), _sorted(problem, geometry, quantised)
    front = _key_front(problem, geometry) if quantised else targets.key
    order, data = Pointer(torch.int64, aligned=False), Pointer(problem.dtype)
    scales, bias = FLOATS if quantised else None, FLOATS if geometry.masked else None

    def into(target: Operand, pool: int) -> dict[str, Any]:
        sorted_tokens = {"Order": order, "Sorted": Pointer(target.dtype), "sorted_layout": target.layout}
        return sorted_tokens | constants(POOL=pool, INTERPRETED=card.is_interpreter)

    for_query = into(targets.query, QUERY_POOL) | {"Scales": scales, "Pools": FLOATS}
    for_key = into(targets.key, KEY_POOL) | {"Centres": FLOATS, "Scales": scales, "Pools": Pointer(torch.bfloat16)}
    for_value = into(targets.value, KEY_BLOCK) | {"Centres": None, "Scales": None, "Pools": None}
    out = Operand(problem.out_shape, problem.out_strides, problem.dtype)
    filled = front._replace(shape=(*front.shape[:2], geometry.blocks + geometry.leftover, front.shape[3]))
    key_blocks = targets.key.shape[2] // KEY_BLOCK
    return Sorters(
        given.query.program(kernels.sort_queries, **for_query),
        given.key.program(kernels.sort_keys, **for_key, Bias=bias, Front=data, front_layout=front.layout),
        given.value.program(kernels.sort_keys, **for_value, Bias=bias, Front=data, front_layout=targets.value.layout),
        out.program(
            kernels.put_back, Order=order, Sorted=data, sorted_layout=layout(dense_strides(out.shape), out.dtype)
        ),
        int8.program(filled, targets.key.strides, key_blocks, centred=True) if quantised else None,
    )


def ranking_programs(problem: Problem, geometry: Geometry, card: Card) -> tuple[Program, Program]:
    """One weighs the key blocks, and the other chooses among them."""
    heads, bias = problem.batch * problem.heads, FLOATS if geometry.masked else None
    for_weigh = {
        "QueryPools": FLOATS,
        "KeyPools": Pointer(torch.bfloat16),
        "PoolBias": bias,
        "Importance": FLOATS,
        "group": problem.group,
        "query_pools": triton.cdiv(problem.queries, QUERY_POOL),
        "key_pools": triton.cdiv(problem.keys, KEY_POOL),
        "blocks": geometry.blocks,
        "scale": problem.scale * math.log2(math.e),
        **constants(DIM=problem.head_dim, DEPTH=operands_of(problem).query.depth, INTERPRETED=card.is_interpreter),
        **constants(
            BLOCKS=WEIGHED_BLOCKS, PER_QUERY_BLOCK=QUERY_BLOCK // QUERY_POOL, PER_KEY_BLOCK=KEY_BLOCK // KEY_POOL
        ),
    }
    for_choose = {
        "Importance": FLOATS,
        "KeyBias": bias,
        "Bias": FLOATS,
        "Lists": INTEGERS,
        "Needed": INTEGERS if geometry.adaptive else None,
        "group": problem.group,
        "query_blocks": geometry.query_blocks,
        "listed": geometry.mode(False).listed,
        "blocks": geometry.blocks,
        "leftover": geometry.leftover,
        "kept": geometry.kept,
        "front": geometry.front,
        "front_blocks": geometry.front // KEY_BLOCK,
    }
    weighers = heads * triton.cdiv(geometry.query_blocks, WEIGHED_BLOCKS)
    return (
        Program(ranking.weigh, weighers, for_weigh, {"num_warps": 4, "num_stages": 1 if card.is_amd else 3}),
        Program(ranking.choose, heads * geometry.query_blocks, for_choose, {"num_warps": 1, "num_stages": 1}),
    )


def prepare(dense: Prepare, problem: Problem, card: Card, settings: Settings, quantised: bool) -> Dense:
    device, geometry = problem.device, Geometry.of(problem, settings.sparsity, settings.max_error > 0)
    mode, targets = geometry.mode(quantised), _sorted(problem, geometry, quantised)
    group = grouping.prepare(problem, card)
    sorters = sorting_programs(problem, geometry, card, quantised)
    sort_queries, sort_keys, sort_values, put_back, quantise_front = load_all(card, device, *sorters)
    weigh, choose = load_all(card, device, *ranking_programs(problem, geometry, card))
    attend, staging = dense(listed(problem, geometry, quantised), card, mode), _key_front(problem, geometry)

    def like(operand: Operand) -> Tensor:
        return torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device=device)

    def per_head(operand: Operand, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(*operand.shape[:2], *shape, dtype=dtype, device=device)

    def run(tensors: Tensors) -> Result:
        given_bias = None if tensors.mask is None else key_mask.bias_of(problem, tensors.mask)
        query_order, key_order, centres = group(tensors.query, tensors.key, given_bias)
        key_bias = key_mask.SortedBias() if given_bias is None else key_mask.sorted_bias(given_bias, key_order)
        query, key, value = map(like, targets)
        query_scales = per_head(targets.query, problem.queries) if quantised else None
        key_scales = per_head(targets.key, key.shape[2] // KEY_BLOCK) if quantised else None
        query_pools = per_head(targets.query, triton.cdiv(problem.queries, QUERY_POOL), problem.head_dim)
        key_pools = per_head(targets.key, triton.cdiv(problem.keys, KEY_POOL), problem.head_dim, dtype=torch.bfloat16)
        front = like(staging) if quantised else key
        sort_queries(Tokens=tensors.query, Order=query_order, Sorted=query, Scales=query_scales, Pools=query_pools)
        sort_keys(
            Tokens=tensors.key,
            Order=key_order,
            Bias=key_bias.keys,
            Sorted=key,
            Front=front,
            Centres=centres,
            Scales=key_scales,
            Pools=key_pools,
        )
        sort_values(Tokens=tensors.value, Order=key_order, Bias=key_bias.keys, Sorted=value, Front=value)
        if quantised:
            quantise_front(Tokens=front, Centres=centres, Target=key, Scales=key_scales)

        importance = per_head(targets.query, geometry.query_blocks, geometry.blocks)
        bias = per_head(targets.query, geometry.query_blocks, geometry.front)
        lists = per_head(targets.query, geometry.query_blocks, 2 + mode.listed, dtype=torch.int32)
        weigh(QueryPools=query_pools, KeyPools=key_pools, PoolBias=key_bias.pools, Importance=importance)
        needed = None
        if geometry.adaptive:
            needed = budget.kept_blocks(problem, tensors, query_order, key_order, importance, settings.max_error)
        choose(Importance=importance, KeyBias=key_bias.rows, Bias=bias, Lists=lists, Needed=needed)
        sorted_out, _ = attend(Tensors(query, key, value, bias), Aids(query_scales, key_scales, lists, key_bias.rows))
        out = new_output(problem)
        put_back(Tokens=out, Order=query_order, Sorted=sorted_out)
        return out, None

    return run
