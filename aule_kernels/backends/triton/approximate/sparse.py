"""Block-sparse attention that needs no training.

Tokens are grouped by similarity. Each block of queries then attends exactly to the groups of keys that matter most to
it, and to one mean key and value for each of the others.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from aule_kernels.backends.base import Result
from aule_kernels.backends.sparse.budget import Sample
from aule_kernels.backends.triton.approximate import budget, grouping, key_mask, ranking, sorting
from aule_kernels.backends.triton.approximate.geometry import Geometry, listed, sorted_operands
from aule_kernels.backends.triton.approximate.int8 import Prepare
from aule_kernels.backends.triton.approximate.operands import Operand, operands_of
from aule_kernels.backends.triton.approximate.ranking import OwnKeys
from aule_kernels.backends.triton.approximate.sorting import OfKeys
from aule_kernels.backends.triton.mode import GROUP, ORDER, Aids, Dense
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, Pointer, constants
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Tensors

WEIGHED_QUERIES = 2048  # by one thread block, at most
SORTING_WARPS = 1  # for 32 tokens. With more, the sums down the rows wait on shared memory
KEY_MEANS = Pointer(torch.bfloat16)


class Programs(NamedTuple):
    """In the order in which they run."""

    sort_queries: Program
    sort_values: Program
    sort_keys: Program
    weigh: Program
    trial: Program | None
    choose: Program


def _sort_queries(problem: Problem, geometry: Geometry) -> Program:
    (query, key, _), target = operands_of(problem), sorted_operands(problem, geometry).query
    return query.program(
        sorting.sort_queries,
        GROUP,
        SORTING_WARPS,
        Order=ORDER,
        Sorted=target.pointer,
        Means=FLOATS,
        Keys=key.pointer,
        Centres=FLOATS,
        OwnScores=FLOATS,
        Distances=FLOATS if geometry.adaptive else None,
        sorted_layout=target.layout,
        key_layout=key.layout,
        group=problem.group,
        has_own_keys=int(problem.queries == problem.keys),
    )


def _sort_keys(given: Operand, target: Operand, geometry: Geometry, keys: OfKeys | None) -> Program:
    return given.program(
        sorting.sort_keys,
        geometry.key_group,
        SORTING_WARPS * geometry.key_group // GROUP,
        Order=ORDER,
        Bias=FLOATS if geometry.masked else None,
        Sorted=target.pointer,
        Priors=FLOATS,
        keys=keys,
        sorted_layout=target.layout,
        groups=geometry.groups,
        front=geometry.front,
    )


def _weigh(problem: Problem, geometry: Geometry, card: Card) -> Program:
    blocks = WEIGHED_QUERIES // triton.next_power_of_2(geometry.query_block)
    arguments = {
        "QueryMeans": FLOATS,
        "KeyMeans": KEY_MEANS,
        "Priors": FLOATS,
        "own_keys": OwnKeys(FLOATS, ORDER, INTEGERS),
        "Importance": INTEGERS,
        "group": problem.group,
        "queries": problem.queries,
        "groups": geometry.groups,
        "scale": problem.scale * math.log2(math.e),
        "has_own_keys": int(problem.queries == problem.keys),
        **constants(DEPTH=operands_of(problem).query.depth, INTERPRETED=card.is_interpreter),
        **constants(BLOCKS=blocks, PER_BLOCK=geometry.query_block // GROUP, KEY_GROUP=geometry.key_group),
    }
    weighers = problem.batch * problem.heads * triton.cdiv(geometry.query_blocks, blocks)
    return Program(ranking.weigh, weighers, arguments, {"num_warps": 4, "num_stages": 1 if card.is_amd else 3})


def _choose(problem: Problem, geometry: Geometry) -> Program:
    arguments = {
        "Importance": INTEGERS,
        "KeyBias": FLOATS if geometry.masked else None,
        "Bias": FLOATS,
        "Lists": INTEGERS,
        "Needed": INTEGERS if geometry.adaptive else None,
        "group": problem.group,
        "listed": geometry.mode.listed,
        **{name: getattr(geometry, name) for name in ("query_blocks", "groups", "leftover", "kept", "front")},
        **constants(KEY_GROUP=geometry.key_group),
    }
    blocks = problem.batch * problem.heads * geometry.query_blocks
    return Program(ranking.choose, blocks, arguments, {"num_warps": 1, "num_stages": 1})


def programs(problem: Problem, geometry: Geometry, card: Card) -> Programs:
    given, targets = operands_of(problem), sorted_operands(problem, geometry)
    of_keys = OfKeys(FLOATS, FLOATS, KEY_MEANS, INTEGERS)
    return Programs(
        _sort_queries(problem, geometry),
        _sort_keys(given.value, targets.value, geometry, None),
        _sort_keys(given.key, targets.key, geometry, of_keys),
        _weigh(problem, geometry, card),
        budget.program(problem, geometry, card) if geometry.adaptive else None,
        _choose(problem, geometry),
    )


def prepare(dense: Prepare, problem: Problem, card: Card, geometry: Geometry, max_error: float) -> Dense:
    device, targets = problem.device, sorted_operands(problem, geometry)
    group, depth = grouping.prepare(problem, card), targets.key.depth
    launches = load_all(card, device, *programs(problem, geometry, card))
    sort_queries, sort_values, sort_keys, weigh, trial, choose = launches
    attend = dense(listed(problem, geometry), card, geometry.mode)

    def like(operand: Operand) -> Tensor:
        return torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device=device)

    def per_head(operand: Operand, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(*operand.shape[:2], *shape, dtype=dtype, device=device)

    def run(tensors: Tensors) -> Result:
        given_bias = None if tensors.mask is None else key_mask.bias_of(problem, tensors.mask)
        query_order, key_order, centres = group(tensors.query, tensors.key, given_bias)
        key_bias = (
            key_mask.SortedBias()
            if given_bias is None
            else key_mask.sorted_bias(given_bias, key_order, geometry.key_group)
        )
        query, key, value = map(like, targets)

        query_means = per_head(targets.query, triton.cdiv(problem.queries, GROUP), depth)
        own_scores = per_head(targets.query, problem.queries)
        distances = per_head(targets.query, problem.queries) if geometry.adaptive else None
        sort_queries(
            Tokens=tensors.query,
            Order=query_order,
            Sorted=query,
            Means=query_means,
            Keys=tensors.key,
            Centres=centres,
            OwnScores=own_scores,
            Distances=distances,
        )

        key_means = per_head(targets.key, geometry.groups, depth, dtype=KEY_MEANS.dtype)
        value_priors, priors = (per_head(targets.key, geometry.groups) for _ in range(2))
        groups = per_head(targets.key, problem.keys, dtype=torch.int32)
        of_keys, order = OfKeys(centres, value_priors, key_means, groups), {"Order": key_order, "Bias": key_bias.keys}
        sort_values(Tokens=tensors.value, **order, Sorted=value, Priors=value_priors)
        sort_keys(Tokens=tensors.key, **order, Sorted=key, Priors=priors, keys=of_keys)

        importance = per_head(targets.query, geometry.query_blocks, geometry.groups, dtype=torch.int32)
        own_keys = OwnKeys(own_scores, query_order, groups)
        weigh(QueryMeans=query_means, KeyMeans=key_means, Priors=priors, own_keys=own_keys, Importance=importance)
        bias = per_head(targets.query, geometry.query_blocks, geometry.front)
        lists = per_head(targets.query, geometry.query_blocks, 2 + geometry.mode.listed, dtype=torch.int32)
        inner, aids = Tensors(query, key, value, bias), Aids(lists=lists, key_bias=key_bias.rows, out_rows=query_order)
        needed = None
        if distances is not None:
            sample = Sample.of(distances.flatten(0, 1), importance.flatten(0, 1), geometry.query_block)
            needed = budget.kept_groups(trial, sample, inner, aids, targets.value.depth, max_error)
        choose(Importance=importance, KeyBias=key_bias.rows, Bias=bias, Lists=lists, Needed=needed)
        return attend(inner, aids)

    return run
