"""Programs and launches for the Hopper backward kernel."""

import dataclasses
from typing import NamedTuple

import torch
import triton

from aule_kernels.backends.base import Backward, Gradients, Upstream
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.gradients import gradient_geometry, prepare_upstream
from aule_kernels.backends.triton.hopper import backward, backward_passes
from aule_kernels.backends.triton.hopper.config import BACKWARD_KEYS, ROWS, BackwardConfig, BackwardShape
from aule_kernels.backends.triton.hopper.operands import operand
from aule_kernels.backends.triton.memory import allocator, scratch_allocator
from aule_kernels.backends.triton.program import Constant, Program, layout, pointer
from aule_kernels.core.problem import Problem, Tensors

# By padded head_dim. A tile of queries is two pieces of 64 x 64 either way.
CONFIGS = {64: BackwardConfig(64, rows=128, stages=2), 128: BackwardConfig(128, rows=64, stages=3)}
FLOATS = pointer(torch.float32)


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
    described = (
        (query_grad.shape, problem.query_strides, config.rows),
        (key_grad.shape, problem.key_strides, ROWS),
        (value_grad.shape, problem.value_strides, ROWS),
        (problem.out_shape, problem.out_strides, config.rows),
        (*key_grad, ROWS),
        (*value_grad, ROWS),
    )
    places, data = problem.batch * problem.heads * tiles, pointer(problem.dtype)
    begin = Program(
        backward_passes.begin,
        places,
        [data, data, FLOATS, FLOATS if problem.needs_lse else None, FLOATS, FLOATS],
        [layout(problem.out_strides, problem.dtype), Constant(problem.value_dim), shape, Constant(config)],
        {"num_warps": 8},
    )
    main = Program(
        backward.gradients,
        problem.batch * problem.kv_heads * blocks,
        [*(operand(*each, depth, problem.dtype).argument() for each in described), FLOATS, FLOATS],
        [shape, problem.scale, Constant(config)],
        {"num_warps": 4, "maxnreg": 168},
    )
    finish = Program(
        backward_passes.finish,
        places,
        [FLOATS, data],
        [layout(query_grad.strides, problem.dtype), Constant(problem.head_dim), shape, problem.scale, Constant(config)],
        {"num_warps": 8},
    )
    return Plan(begin, main, finish, config)


def prepare(problem: Problem, card: Card) -> Backward:
    plan, device = make_plan(problem, card), problem.device
    begin, main, finish = (program.load(card, device) for program in plan[:3])
    dense, rows = prepare_upstream(problem), plan.begin.blocks * plan.config.rows
    new_stats, new_sums = (scratch_allocator(problem, rows * columns) for columns in (2, plan.config.depth))
    new_query, new_key, new_value = (allocator(device, problem.dtype, *each) for each in gradient_geometry(problem))

    def run(tensors: Tensors, upstream: Upstream) -> Gradients:
        out, lse, out_grad, lse_grad = dense(upstream)
        stats, sums = new_stats(), new_sums()
        begin(out, out_grad, lse, lse_grad, stats, sums)
        query_grad, key_grad, value_grad = new_query(), new_key(), new_value()
        main(*tensors[:3], out_grad, key_grad, value_grad, stats, sums)
        finish(sums, query_grad)
        return query_grad, key_grad, value_grad, None

    return run
