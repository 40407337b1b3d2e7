"""Put similar tokens side by side, so that a block of them has a meaningful mean.

A sample of each head is split in halves along its principal axis, again and again. Every token then joins
the nearest leaf, and tokens are sorted by leaf, so that neighbouring blocks are alike too. Distance is what
the other side sees: two keys are close if the queries score them alike, and the other way round.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.triton.approximate import kernels, tree
from aule_kernels.backends.triton.approximate.operands import operands_of
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.program import Constant, Program, layout, pointer
from aule_kernels.core.problem import Problem

SAMPLES = 2048
LABELLED_ROWS = 512  # by one thread block, which reads the leaves once


class Programs(NamedTuple):
    """In the order in which they run. A pair is for queries and for keys."""

    sample: list[Program]
    metric: list[Program]
    split: list[Program]  # one for each level above the twigs
    leaves: list[Program]
    label: list[Program]


def _leaf_count() -> int:
    return int(SAMPLES // tree.TWIG.value << tree.TWIG_LEVELS.value)


def programs(problem: Problem, card: Card) -> Programs:
    query, key, _ = operands_of(problem)
    floats, halves, order = pointer(torch.float32), pointer(torch.bfloat16), pointer(torch.int32)
    heads, twigs = problem.batch * (problem.heads + problem.kv_heads), SAMPLES // tree.TWIG.value
    sizes = [Constant(query.depth), Constant(SAMPLES)]
    constants = [*sizes, Constant(card.is_interpreter)]
    options = {"num_warps": 8, "num_stages": 3 if card.is_hopper else 1}
    sample = [
        Program(
            tree.sample,
            side.shape[0] * side.shape[1] * SAMPLES // tree.ROWS.value,
            [pointer(side.dtype, side.aligned), halves, floats, order],
            [layout(side.strides, side.dtype), *side.shape[1:3], Constant(side.shape[3]), *sizes],
            options,
        )
        for side in (query, key)
    ]
    sides = [problem.batch * problem.heads, problem.group]
    metric = Program(tree.metric, heads, [halves, floats, halves], [*sides, *constants], options)
    # Its loads go through the order, which takes two stages a tile; and two thread blocks must fit a processor.
    indirect = options | {"num_stages": 5, "maxnreg": 128} if card.is_hopper else options
    split = [
        Program(tree.split, heads << level, [halves, halves, order, floats], [SAMPLES >> level, *constants], indirect)
        for level in range(twigs.bit_length() - 1)
    ]
    per_call = [halves, halves, order, floats, pointer(problem.dtype), floats]
    leaves = Program(tree.leaves, heads * twigs, per_call, constants, options)
    labelling = [pointer(problem.dtype), floats, pointer(torch.uint8, aligned=False)]
    label = [
        side.program(kernels.nearest, labelling, _leaf_count(), card.is_interpreter, rows=LABELLED_ROWS)
        for side in (query, key)
    ]
    return Programs(sample, [metric], split, [leaves], label)


def prepare(problem: Problem, card: Card) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From query and key to the order of each, (batch * heads, length), and a point near the keys' mean."""
    device, depth = problem.device, operands_of(problem)[0].depth
    samplers, (metric,), splits, (leaves,), labellers = (
        [program.load(card, device) for program in stage] for stage in programs(problem, card)
    )
    query_heads = problem.batch * problem.heads
    sides = (slice(query_heads), slice(query_heads, None))

    def per_head(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(query_heads + problem.batch * problem.kv_heads, *shape, dtype=dtype, device=device)

    def group(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        samples, order = per_head(torch.bfloat16, SAMPLES, depth), per_head(torch.int32, SAMPLES)
        centres, metrics = per_head(torch.float32, depth), per_head(torch.bfloat16, depth, depth)
        for sample, tokens, own in zip(samplers, (query, key), sides, strict=True):
            sample(tokens, samples[own], centres[own], order[own])
        metric(samples, centres, metrics)
        projections = per_head(torch.float32, SAMPLES)
        for split in splits:
            split(samples, metrics, order, projections)
        axes, offsets = per_head(problem.dtype, _leaf_count(), depth), per_head(torch.float32, _leaf_count())
        leaves(samples, metrics, order, centres, axes, offsets)
        labels = per_head(torch.uint8, problem.keys)
        for label, tokens, own in zip(labellers, (query, key), sides, strict=True):
            label(tokens, axes[own], offsets[own], labels[own])
        orders = labels.argsort(dim=1, stable=True)
        return orders[sides[0]], orders[sides[1]], centres[sides[1]]

    return group
