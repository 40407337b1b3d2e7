"""Scores from int8 products. The weights and values stay in 16 bits."""

import dataclasses
from collections.abc import Callable

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.approximate import kernels
from aule_kernels.backends.triton.approximate.operands import dense_strides, operands_of
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.mode import KEY_BLOCK, NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.program import Program, layout, pointer
from aule_kernels.problem import Problem, Tensors, strides_like

Prepare = Callable[[Problem, Card, Mode], Dense]


def programs(problem: Problem) -> list[Program]:
    query, key, _ = operands_of(problem)
    floats, steps, inner = pointer(torch.float32), pointer(torch.int8), quantised(problem)
    return [
        query.program(kernels.quantise, [None, steps, floats], before=[layout(inner.query_strides, torch.int8)]),
        key.program(kernels.quantise, [floats, steps, floats], before=[layout(inner.key_strides, torch.int8)]),
    ]


def quantised(problem: Problem) -> Problem:
    """Query and key are dense and padded. The query keeps its order of heads and rows, which the output follows."""
    query, key, _ = operands_of(problem)
    return dataclasses.replace(
        problem,
        head_dim=query.depth,
        query_strides=strides_like(query.strides, (*query.shape[:3], query.depth)),
        key_strides=dense_strides((*key.shape[:3], key.depth)),
    )


def prepare(dense: Prepare, problem: Problem, card: Card, mode: Mode) -> Dense:
    device, inner = problem.device, quantised(problem)
    quantise_query, quantise_key = (program.load(card, device) for program in programs(problem))
    attend = dense(inner, card, mode._replace(int8=True))
    key_blocks = (problem.batch, problem.kv_heads, triton.cdiv(problem.keys, KEY_BLOCK))

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        query, key = (
            torch.empty_strided((*tensor.shape[:3], inner.head_dim), strides, dtype=torch.int8, device=device)
            for tensor, strides in ((tensors.query, inner.query_strides), (tensors.key, inner.key_strides))
        )
        query_scales, key_scales = (
            torch.empty(s, dtype=torch.float32, device=device) for s in (query.shape[:3], key_blocks)
        )
        quantise_query(tensors.query, None, query, query_scales)
        quantise_key(tensors.key, tensors.key.mean(2, dtype=torch.float32).contiguous(), key, key_scales)
        return attend(
            tensors._replace(query=query, key=key), aids._replace(query_scales=query_scales, key_scales=key_scales)
        )

    return run
