"""Programs and launches for the Hopper backward kernel."""

import dataclasses
from typing import NamedTuple

import triton

from aule_kernels.backends.base import Backward, Gradients, Upstream
from aule_kernels.backends.triton.gradients import gradient_geometry, prepare_upstream, upstream_argument
from aule_kernels.backends.triton.hopper import backward, backward_passes
from aule_kernels.backends.triton.hopper.config import BACKWARD_KEYS, ROWS, BackwardConfig, BackwardShape
from aule_kernels.backends.triton.hopper.operands import descriptor
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Constant, Pointer, layout
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.memory import allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Tensors

# By padded head_dim. A tile of queries is two pieces of 64 x 64 either way.
CONFIGS = {64: BackwardConfig(64, rows=128, stages=2), 128: BackwardConfig(128, rows=64, stages=3)}


class Plan(NamedTuple):
    begin: Program
    main: Program
    finish: Program
    config: BackwardConfig


def takes(problem: Problem) -> bool:
    """Thread blocks add to the queries' gradient in no fixed order, so the last bit can vary."""
    return not (problem.mask or problem.deterministic) and max(problem.head_dim, problem.value_dim) <= max(CONFIGS)


def make_plan(problem: Problem, card: Card) -> Plan:
    depth = 64 if max(problem.head_dim, problem.value_dim) <= 64 else 128
    config = dataclasses.replace(CONFIGS[depth], causal=problem.causal)
    blocks, tiles = triton.cdiv(problem.keys, BACKWARD_KEYS), triton.cdiv(problem.queries, config.rows)
    lengths = (problem.queries, problem.keys, problem.shift)
    shape = BackwardShape(problem.heads, problem.group, *lengths, blocks, tiles, card.processors)
    query_grad, key_grad, value_grad = gradient_geometry(problem)
    described = {
        "Q": (query_grad.shape, problem.query_strides, config.rows),
        "K": (key_grad.shape, problem.key_strides, ROWS),
        "V": (value_grad.shape, problem.value_strides, ROWS),
        "OutGrad": (problem.out_shape, problem.out_strides, config.rows),
        "KeyGrad": (*key_grad, ROWS),
        "ValueGrad": (*value_grad, ROWS),
    }
    common = {"Sums": FLOATS, "shape": shape, "C": Constant(config)}
    for_begin = {
        "upstream": upstream_argument(problem),
        "Stats": FLOATS,
        "layout": layout(problem.out_strides, problem.dtype),
        "value_dim": Constant(problem.value_dim),
    }
    for_main = {
        **{name: descriptor(*geometry, depth, problem.dtype) for name, geometry in described.items()},
        "Stats": FLOATS,
        "scale": float(problem.scale),
    }
    for_finish = {
        "QueryGrad": Pointer(problem.dtype),
        "layout": layout(query_grad.strides, problem.dtype),
        "head_dim": Constant(problem.head_dim),
        "scale": float(problem.scale),
    }
    query_tiles, key_blocks = problem.batch * problem.heads * tiles, problem.batch * problem.kv_heads * blocks
    return Plan(
        Program(backward_passes.begin, query_tiles, common | for_begin, {"num_warps": 8}),
        Program(backward.gradients, key_blocks, common | for_main, {"num_warps": 4, "maxnreg": 168}),
        Program(backward_passes.finish, query_tiles, common | for_finish, {"num_warps": 8}),
        config,
    )


def prepare(problem: Problem, card: Card) -> Backward:
    plan, device = make_plan(problem, card), problem.device
    begin, main, finish = load_all(card, device, plan.begin, plan.main, plan.finish)
    dense, rows = prepare_upstream(problem), plan.begin.blocks * plan.config.rows
    new_stats, new_sums = (scratch_allocator(problem, rows * columns) for columns in (2, plan.config.depth))
    new_query, new_key, new_value = (allocator(device, problem.dtype, *each) for each in gradient_geometry(problem))

    def run(tensors: Tensors, upstream: Upstream) -> Gradients:
        upstream, stats, sums = dense(upstream), new_stats(), new_sums()
        begin(upstream=upstream, Stats=stats, Sums=sums)
        query_grad, key_grad, value_grad = new_query(), new_key(), new_value()
        main(
            Q=tensors.query,
            K=tensors.key,
            V=tensors.value,
            OutGrad=upstream.out_grad,
            KeyGrad=key_grad,
            ValueGrad=value_grad,
            Stats=stats,
            Sums=sums,
        )
        finish(Sums=sums, QueryGrad=query_grad)
        return query_grad, key_grad, value_grad, None

    return run
