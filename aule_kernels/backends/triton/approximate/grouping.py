"""Put similar tokens side by side, so that a block of them has a meaningful mean.

A sample of each head is split in halves along its principal axis, again and again. Every token then joins
the nearest leaf, and tokens are sorted by leaf, so that neighbouring blocks are alike too. Distance is what
the other side sees: two keys are close if the queries score them alike, and the other way round.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from aule_kernels.backends.triton.approximate import kernels
from aule_kernels.backends.triton.approximate.operands import operands_of
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.program import Constant, Program, pointer
from aule_kernels.problem import Problem

SAMPLES = 2048
LEVELS = 7
LEAVES = 2**LEVELS


def programs(problem: Problem, card: Card) -> list[Program]:
    """One that labels queries, one that labels keys, and one for each level of the tree."""
    query, key, _ = operands_of(problem)
    floats, halves = pointer(torch.float32), pointer(problem.dtype)
    labelling = [halves, floats, pointer(torch.uint8, aligned=False)]
    heads = problem.batch * (problem.heads + problem.kv_heads)
    constants = [Constant(query.depth), Constant(64), Constant(card.is_interpreter)]
    return [each.program(kernels.nearest, labelling, LEAVES, card.is_interpreter) for each in (query, key)] + [
        Program(
            kernels.project,
            heads << level,
            [halves, floats, pointer(torch.int64), floats],
            [1 << level, SAMPLES >> level, *constants],
            {"num_warps": 8, "num_stages": 2},
        )
        for level in range(LEVELS)
    ]


def _metrics(samples: Tensor, query_heads: int, group: int) -> Tensor:
    """For queries, the covariance of their keys. For keys, the second moment of their queries."""
    queries, keys = samples[:query_heads].float(), samples[query_heads:].float()
    keys = keys - keys.mean(1, keepdim=True)
    of_queries = (queries.mT @ queries).unflatten(0, (-1, group)).sum(1)
    metrics = torch.cat([(keys.mT @ keys).repeat_interleave(group, 0), of_queries])
    return metrics / metrics.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]


def prepare(problem: Problem, card: Card) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """From query and key to the order of each: (batch * heads, length)."""
    device, length, depth = problem.device, problem.keys, operands_of(problem)[0].depth
    label_queries, label_keys, *levels = (program.load(card, device) for program in programs(problem, card))
    query_heads = problem.batch * problem.heads

    def group(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.arange(SAMPLES, device=device)
        picked = order * length // SAMPLES
        samples = torch.cat([query[:, :, picked].flatten(0, 1), key[:, :, picked].flatten(0, 1)])
        if depth > problem.head_dim:
            samples = torch.nn.functional.pad(samples, (0, depth - problem.head_dim))
        samples, heads = samples.contiguous(), len(samples)
        metrics = _metrics(samples, query_heads, problem.group)

        order = order.repeat(heads, 1)
        projections = torch.empty_like(order, dtype=torch.float32)
        for level, project in enumerate(levels):
            project(samples, metrics, order, projections)
            order = order.view(heads << level, -1).gather(1, projections.view(heads << level, -1).argsort(1))
        members = samples.gather(1, order.view(heads, -1, 1).expand_as(samples)).view(heads, LEAVES, -1, depth)
        centres = members.mean(2, dtype=torch.float32)

        # Measured from the head's mean, so that rounding the axes to 16 bits costs little.
        mean = centres.mean(1, keepdim=True)
        axes = ((centres - mean) @ metrics).to(problem.dtype)
        offsets = (axes * (centres + mean)).sum(2) * -0.5
        labels = torch.empty(heads, length, dtype=torch.uint8, device=device)
        label_queries(query, axes, offsets, labels)
        label_keys(key, axes[query_heads:], offsets[query_heads:], labels[query_heads:])
        orders = labels.argsort(dim=1, stable=True)
        return orders[:query_heads], orders[query_heads:]

    return group
