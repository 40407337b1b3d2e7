"""Scores from int8 products. The weights and values stay in 16 bits."""

from collections.abc import Callable

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.approximate import kernels
from aule_kernels.backends.triton.approximate.operands import Operand, dense_strides, operands_of
from aule_kernels.backends.triton.mode import KEY_BLOCK, Aids, Dense, Mode
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Pointer, layout
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Strides, Tensors, strides_like

Prepare = Callable[[Problem, Card, Mode], Dense]

CENTRE_SAMPLES = 512  # any vector near the keys' mean serves as well as the mean


def program(source: Operand, target: Strides, scale_stride: int, centred: bool, rows: int = KEY_BLOCK) -> Program:
    return source.program(
        kernels.quantise,
        rows,
        Centres=FLOATS if centred else None,
        Target=Pointer(torch.int8),
        Scales=FLOATS,
        target_layout=layout(target, torch.int8),
        scale_stride=scale_stride,
    )


def programs(problem: Problem, key_block: int = KEY_BLOCK) -> list[Program]:
    (query, key, _), inner = operands_of(problem), quantised(problem)
    return [
        program(query, inner.query_strides, problem.queries, centred=False),
        program(key, inner.key_strides, triton.cdiv(problem.keys, key_block), centred=True, rows=key_block),
    ]


def quantised(problem: Problem) -> Problem:
    """Query and key are dense and padded. The query keeps its order of heads and rows, which the output follows."""
    query, key, _ = operands_of(problem)
    return problem._replace(
        head_dim=query.depth,
        query_strides=strides_like(query.strides, (*query.shape[:3], query.depth)),
        key_strides=dense_strides((*key.shape[:3], key.depth)),
    )


def prepare(dense: Prepare, problem: Problem, card: Card, key_block: int) -> Dense:
    """`key_block` keys share a scale."""
    device, inner = problem.device, quantised(problem)
    quantise_query, quantise_key = load_all(card, device, *programs(problem, key_block))
    attend = dense(inner, card, Mode(int8=True))
    key_blocks = (problem.batch, problem.kv_heads, triton.cdiv(problem.keys, key_block))

    def run(tensors: Tensors) -> Result:
        query, key = (
            torch.empty_strided((*tensor.shape[:3], inner.head_dim), strides, dtype=torch.int8, device=device)
            for tensor, strides in ((tensors.query, inner.query_strides), (tensors.key, inner.key_strides))
        )
        query_scales, key_scales = (
            torch.empty(s, dtype=torch.float32, device=device) for s in (query.shape[:3], key_blocks)
        )
        quantise_query(Tokens=tensors.query, Target=query, Scales=query_scales)
        centres = tensors.key[:, :, :: problem.keys // CENTRE_SAMPLES | 1].mean(2, dtype=torch.float32)
        centres = torch.nn.functional.pad(centres, (0, inner.head_dim - problem.head_dim)).contiguous()
        quantise_key(Tokens=tensors.key, Centres=centres, Target=key, Scales=key_scales)
        return attend(tensors._replace(query=query, key=key), Aids(query_scales, key_scales))

    return run
