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
from aule_kernels.backends.triton.approximate.operands import Operand, operands_of
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, Pointer, constants
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem

SAMPLES = 1024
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
    halves, data = Pointer(torch.bfloat16), Pointer(problem.dtype)
    heads, twigs = problem.batch * (problem.heads + problem.kv_heads), SAMPLES // tree.TWIG.value
    options = {"num_warps": 8, "num_stages": 3 if card.is_hopper else 1}
    samples = {"Samples": halves, **constants(DEPTH=query.depth, SAMPLES=SAMPLES)}
    interpreted = constants(INTERPRETED=card.is_interpreter)
    in_metric = {**samples, "Metrics": halves, **interpreted}

    def sample(side: Operand) -> Program:
        batch, side_heads, length, width = side.shape
        tokens = {"Tokens": side.pointer, "layout": side.layout, **constants(DIM=width)}
        arguments = {**tokens, **samples, "Centres": FLOATS, "Order": INTEGERS, "heads": side_heads, "length": length}
        return Program(tree.sample, batch * side_heads * SAMPLES // tree.ROWS.value, arguments, options)

    def split(level: int) -> Program:
        arguments = {**in_metric, "Order": INTEGERS, "Projections": FLOATS, "size": SAMPLES >> level}
        # Its loads go through the order, which takes two stages a tile; and two thread blocks must fit a processor.
        indirect = {"num_stages": 5, "maxnreg": 128} if card.is_hopper else {}
        return Program(tree.split, heads << level, arguments, options | indirect)

    def label(side: Operand) -> Program:
        outputs = {"Axes": data, "Offsets": FLOATS, "Labels": Pointer(torch.uint8, aligned=False)}
        sizes = {"label_stride": max(problem.queries, problem.keys), **constants(LEAVES=_leaf_count())}
        return side.program(kernels.nearest, LABELLED_ROWS, **outputs, **sizes, **interpreted)

    for_metric = {"Centres": FLOATS, "query_heads": problem.batch * problem.heads, "group": problem.group}
    for_leaves = {"Order": INTEGERS, "Centres": FLOATS, "Axes": data, "Offsets": FLOATS}
    return Programs(
        sample=[sample(query), sample(key)],
        metric=[Program(tree.metric, heads, in_metric | for_metric, options)],
        split=[split(level) for level in range(twigs.bit_length() - 1)],
        leaves=[Program(tree.leaves, heads * twigs, in_metric | for_leaves, options)],
        label=[label(query), label(key)],
    )


def prepare(problem: Problem, card: Card) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """From query and key to the order of each, (batch * heads, length), and a point near the keys' mean.

    Keys with a negative `key_bias` go last, so that padding fills groups of its own, and leaves the others unmasked.
    """
    device, depth = problem.device, operands_of(problem).query.depth
    samplers, (metric,), splits, (leaves,), labellers = (
        load_all(card, device, *stage) for stage in programs(problem, card)
    )
    query_heads = problem.batch * problem.heads
    of_queries, of_keys = sides = (slice(query_heads), slice(query_heads, None))

    def per_head(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(query_heads + problem.batch * problem.kv_heads, *shape, dtype=dtype, device=device)

    def group(query: Tensor, key: Tensor, key_bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        samples, order = per_head(torch.bfloat16, SAMPLES, depth), per_head(torch.int32, SAMPLES)
        centres, metrics = per_head(torch.float32, depth), per_head(torch.bfloat16, depth, depth)
        for sample, tokens, own in zip(samplers, (query, key), sides, strict=True):
            sample(Tokens=tokens, Samples=samples[own], Centres=centres[own], Order=order[own])
        metric(Samples=samples, Centres=centres, Metrics=metrics)
        projections = per_head(torch.float32, SAMPLES)
        for split in splits:
            split(Samples=samples, Metrics=metrics, Order=order, Projections=projections)
        axes, offsets = per_head(problem.dtype, _leaf_count(), depth), per_head(torch.float32, _leaf_count())
        leaves(Samples=samples, Metrics=metrics, Order=order, Centres=centres, Axes=axes, Offsets=offsets)
        labels = per_head(torch.uint8, max(problem.queries, problem.keys))
        if problem.queries != problem.keys:  # one sort serves both sides, and leaves the shorter one's filling last
            labels.fill_(255)
        for label, tokens, own in zip(labellers, (query, key), sides, strict=True):
            label(Tokens=tokens, Axes=axes[own], Offsets=offsets[own], Labels=labels[own])
        if key_bias is not None:
            labels[of_keys, : problem.keys].add_(key_bias < 0, alpha=_leaf_count())
        orders = labels.argsort(dim=1, stable=True)
        query_order, key_order = orders[of_queries, : problem.queries], orders[of_keys, : problem.keys]
        return query_order.contiguous(), key_order.contiguous(), centres[of_keys]

    return group
