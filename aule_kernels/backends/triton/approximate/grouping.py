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
from aule_kernels.problem import Problem

SAMPLES = 2048


class Programs(NamedTuple):
    """In the order in which they run. A pair is for queries and for keys."""

    sample: list[Program]
    split: list[Program]  # one for each level above the twigs
    leaves: list[Program]
    label: list[Program]


def _leaf_count() -> int:
    return int(SAMPLES // tree.TWIG.value << tree.TWIG_LEVELS.value)


def programs(problem: Problem, card: Card) -> Programs:
    query, key, _ = operands_of(problem)
    floats, samples, order = pointer(torch.float32), pointer(torch.bfloat16), pointer(torch.int32)
    heads, twigs = problem.batch * (problem.heads + problem.kv_heads), SAMPLES // tree.TWIG.value
    sides = [problem.batch * problem.heads, problem.group]
    depth, count, interpreted = Constant(query.depth), Constant(SAMPLES), Constant(card.is_interpreter)
    options = {"num_warps": 8, "num_stages": 1 if card.is_amd else 3}
    sample = [
        Program(
            tree.sample,
            side.shape[0] * side.shape[1],
            [pointer(side.dtype, side.aligned), samples, floats, floats, order],
            [
                *(layout(side.strides, side.dtype), *side.shape[1:3], Constant(side.shape[3])),
                *(depth, count, Constant(side is key), interpreted),
            ],
            options,
        )
        for side in (query, key)
    ]
    split = [
        Program(
            tree.split,
            heads << level,
            [samples, floats, order, floats],
            [*sides, SAMPLES >> level, depth, count, interpreted],
            options,
        )
        for level in range(twigs.bit_length() - 1)
    ]
    per_call = [samples, floats, order, floats, pointer(problem.dtype), floats]
    leaves = Program(tree.leaves, heads * twigs, per_call, [*sides, depth, count, interpreted], options)
    labelling = [pointer(problem.dtype), floats, pointer(torch.uint8, aligned=False)]
    label = [side.program(kernels.nearest, labelling, _leaf_count(), card.is_interpreter) for side in (query, key)]
    return Programs(sample, split, [leaves], label)


def prepare(problem: Problem, card: Card) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """From query and key to the order of each: (batch * heads, length)."""
    device, depth = problem.device, operands_of(problem)[0].depth
    samplers, splits, (leaves,), labellers = (
        [program.load(card, device) for program in stage] for stage in programs(problem, card)
    )
    query_heads = problem.batch * problem.heads
    sides = (slice(query_heads), slice(query_heads, None))

    def per_head(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(query_heads + problem.batch * problem.kv_heads, *shape, dtype=dtype, device=device)

    def group(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        samples, order = per_head(torch.bfloat16, SAMPLES, depth), per_head(torch.int32, SAMPLES)
        means, moments = per_head(torch.float32, depth), per_head(torch.float32, depth, depth)
        for sample, tokens, own in zip(samplers, (query, key), sides, strict=True):
            sample(tokens, samples[own], means[own], moments[own], order[own])
        projections = per_head(torch.float32, SAMPLES)
        for split in splits:
            split(samples, moments, order, projections)
        axes, offsets = per_head(problem.dtype, _leaf_count(), depth), per_head(torch.float32, _leaf_count())
        leaves(samples, moments, order, means, axes, offsets)
        labels = per_head(torch.uint8, problem.keys)
        for label, tokens, own in zip(labellers, (query, key), sides, strict=True):
            label(tokens, axes[own], offsets[own], labels[own])
        orders = labels.argsort(dim=1, stable=True)
        return orders[sides[0]], orders[sides[1]]

    return group
