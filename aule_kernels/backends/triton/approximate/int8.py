"""Scores from int8 products, for the kernels that do no rounding of their own. Weights and values stay in 16 bits."""

from collections.abc import Callable

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.approximate import kernels
from aule_kernels.backends.triton.approximate.operands import dense_strides, operands_of
from aule_kernels.backends.triton.blocks.framing import Framing
from aule_kernels.backends.triton.mode import KEY_BLOCK, NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Pointer, layout
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Tensors, strides_like

Prepare = Callable[[Problem, Card, Mode], Dense]


def quantised(problem: Problem) -> Problem:
    """Query and key are dense and padded. The query keeps its order of heads and rows, which the output follows."""
    query, key, _ = operands_of(problem)
    return problem._replace(
        head_dim=query.depth,
        query_strides=strides_like(query.strides, (*query.shape[:3], query.depth)),
        key_strides=dense_strides((*key.shape[:3], key.depth)),
    )


def programs(problem: Problem, mode: Mode, key_block: int = KEY_BLOCK) -> list[Program]:
    (query, key, _), inner, framing = operands_of(problem), quantised(problem), Framing(problem, mode)
    common = {"Frames": FLOATS, "Target": Pointer(torch.int8), "Scales": FLOATS}
    of_queries = {"target_layout": layout(inner.query_strides, torch.int8), "group": problem.group}
    of_keys = {"target_layout": layout(inner.key_strides, torch.int8), "scale": float(problem.scale)}
    return [
        framing.program,
        query.program(kernels.quantise_queries, KEY_BLOCK, **common, **of_queries),
        key.program(kernels.quantise_keys, key_block, **common, **of_keys, Seen=framing.seen_argument, Offsets=FLOATS),
    ]


def prepare(dense: Prepare, key_block: int, problem: Problem, card: Card, mode: Mode) -> Dense:
    """`key_block` keys share a scale."""
    device, inner, framing = problem.device, quantised(problem), Framing(problem, mode)
    find_frames, quantise_queries, quantise_keys = load_all(card, device, *programs(problem, mode, key_block))
    attend = dense(inner, card, mode._replace(int8=True))
    key_blocks = problem.batch * problem.kv_heads * triton.cdiv(problem.keys, key_block)
    lengths = (problem.batch * problem.heads * problem.queries, key_blocks, key_blocks * key_block, framing.floats)

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        query, key = (
            torch.empty_strided((*tensor.shape[:3], inner.head_dim), strides, dtype=torch.int8, device=device)
            for tensor, strides in ((tensors.query, inner.query_strides), (tensors.key, inner.key_strides))
        )
        query_scales, key_scales, offsets, frames = (
            torch.empty(n, dtype=torch.float32, device=device) for n in lengths
        )
        seen = framing.seen(tensors, aids)
        find_frames(Query=tensors.query, Key=tensors.key, Seen=seen, Frames=frames)
        quantise_queries(Tokens=tensors.query, Frames=frames, Target=query, Scales=query_scales)
        quantise_keys(Tokens=tensors.key, Seen=seen, Frames=frames, Target=key, Scales=key_scales, Offsets=offsets)
        aids = aids._replace(query_scales=query_scales, key_scales=key_scales, key_offsets=offsets, frames=frames)
        return attend(tensors._replace(query=query, key=key), aids)

    return run
