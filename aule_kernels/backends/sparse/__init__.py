"""Sparse attention around any dense kernel, in torch operations that every device has.

Queries and keys are sorted so that neighbours are alike. Each block of queries then attends to the groups of keys that
matter most to it, and to the mean of every other group. That makes a batch of short dense calls under a key mask.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from aule_kernels.backends.base import LACKING, Approximation, Forward, Kernel, Result, full_precision, new_output
from aule_kernels.backends.sparse.budget import fewest_groups
from aule_kernels.backends.sparse.gathering import Gathering
from aule_kernels.backends.sparse.grouping import order_of, second_moment
from aule_kernels.backends.sparse.ranking import (
    KEY_GROUP,
    QUERY_BLOCK,
    QUERY_POOL,
    Keys,
    Picks,
    groups_within,
    importance_of,
    summarised,
)
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.core.problem import Problem, Tensors
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

MAX_HEAD_DIM = 128
# Below these, sorting and gathering cost more than they save.
MIN_LENGTH = 8192
MIN_SPARSITY = 0.7
# The most tokens that are sorted, or gathered, at once. A CPU wants them in its cache, and a GPU wants few launches.
TOKENS_AT_ONCE = {"cpu": 2**16}
GPU_TOKENS_AT_ONCE = 2**18

# From one head's (blocks, 1, QUERY_BLOCK, head_dim) queries to their results, in the same order.
AttendToPicks = Callable[[Tensor, Keys, Picks], Tensor]


def objection(problem: Problem, settings: Settings) -> str | None:
    if "sparse" not in settings.approximations:
        return "it is not asked for"
    width = max(problem.head_dim, problem.value_dim)
    checks = {
        f"head_dim {width} is above {MAX_HEAD_DIM}": width > MAX_HEAD_DIM,
        "it is inference-only": problem.needs_grad,
        "the call needs an exact log-sum-exp": problem.needs_lse,
        **dict.fromkeys((f"no support for {extra}" for extra in problem.extras), True),
        "the call is short, or cross-attention": min(problem.queries, problem.keys) < MIN_LENGTH,
        "the call is causal, or has a mask for each query": problem.banded
        or (problem.mask and problem.mask.strides[2]),
        "it does not take float64": problem.dtype == torch.float64,
        f"without Triton, a sparsity below {MIN_SPARSITY} gains nothing": 0 < settings.sparsity < MIN_SPARSITY,
    }
    return next((why for why, holds in checks.items() if holds), None)


def key_bias(problem: Problem, mask: Tensor | None) -> Tensor:
    """(batch, heads, keys), in fp32."""
    shape = (problem.batch, problem.heads, problem.keys)
    if mask is None:
        return torch.zeros((), dtype=torch.float32, device=problem.device).expand(shape)
    row = mask[(None,) * (4 - mask.ndim)][:, :, 0]
    return (row.float().log() if mask.dtype == torch.bool else row.float()).expand(shape)


def _sorted_heads(problem: Problem, tensors: Tensors, at_once: int) -> Iterator[tuple[int, int, Tensor, Tensor, Keys]]:
    """Each query head's batch entry, its index, the orders of its queries and its keys, and those keys."""
    bias, group = key_bias(problem, tensors.mask), problem.group
    heads_at_once = max(at_once // max(problem.queries * group, problem.keys), 1)
    for entry in range(problem.batch):
        for kv_heads in blocks(range(problem.kv_heads), heads_at_once):
            check_cancel()
            heads = range(kv_heads.start * group, kv_heads.stop * group)
            query, key = tensors.query[entry, cut(heads)], tensors.key[entry, cut(kv_heads)]
            query_orders = order_of(query, second_moment(key, centred=True).repeat_interleave(group, 0), QUERY_POOL)
            key_orders = order_of(key, second_moment(query).unflatten(0, (-1, group)).mean(1), KEY_GROUP)
            for index, head in enumerate(heads):
                own, order = (entry, head // group), key_orders[index // group]
                tables = tensors.key[own], tensors.value[own], bias[entry, head]
                key_rows, value_rows, own_bias = (table.index_select(0, order) for table in tables)
                yield entry, head, query_orders[index], order, summarised(key_rows, value_rows, own_bias)


def picks_of(query: Tensor, keys: Keys, scale: float, settings: Settings, own_rows: Tensor | None = None) -> Picks:
    """`query` is (blocks, QUERY_BLOCK, head_dim). Beside `max_error`, a sparsity is the most that the head gets."""
    importance = importance_of(query, keys, scale, own_rows)
    kept = groups_within(settings.sparsity, keys.tokens) if settings.sparsity else 1
    if settings.max_error:
        kept = max(kept, int(fewest_groups(query, importance, keys, scale, settings.max_error)))
    return Picks(importance.argsort(dim=1, descending=True), kept, keys.tokens)


def _tokens_at_once(problem: Problem) -> int:
    return TOKENS_AT_ONCE.get(problem.device.type, GPU_TOKENS_AT_ONCE)


def _forward(attend: AttendToPicks, problem: Problem, settings: Settings, tensors: Tensors) -> Result:
    out = new_output(problem)
    with torch.no_grad(), full_precision(problem):
        for entry, head, order, key_order, keys in _sorted_heads(problem, tensors, _tokens_at_once(problem)):
            # The last block is filled up with copies of the last query.
            rows = torch.cat([order, order[-1:].expand(-problem.queries % QUERY_BLOCK)])
            query = tensors.query[entry, head].index_select(0, rows).view(-1, 1, QUERY_BLOCK, problem.head_dim)
            own_rows = key_order.argsort()[rows].view(-1, QUERY_BLOCK) if problem.queries == problem.keys else None
            result = attend(query, keys, picks_of(query[:, 0], keys, problem.scale, settings, own_rows))
            out[entry, head, order] = result.reshape(-1, problem.value_dim)[: problem.queries]
    return out, None


class SparseKernel(Kernel):
    def __init__(self, dense: "WithSparse") -> None:
        self.dense, self.name, self.detail = dense, dense.name, dense.detail

    def objection(self, problem: Problem, settings: Settings) -> str | None:
        return objection(problem, settings)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        return [reason] if (reason := self.objection(problem, settings)) else self.dense.refusals(problem, settings)

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        return self.dense.approximation_given(None, problem, settings)

    def prepare_blocks(self, problem: Problem, settings: Settings) -> AttendToPicks:
        return Gathering(self.dense, problem, settings, _tokens_at_once(problem))

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        return functools.partial(_forward, self.prepare_blocks(problem, settings), problem, settings)


class WithSparse(Kernel):
    """A dense kernel that takes key masks, and so can serve sparse calls."""

    @functools.cached_property
    def sparse(self) -> SparseKernel:
        return SparseKernel(self)

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        if not settings.approximations:
            return Approximation((), ())
        reason = self.sparse.objection(problem, settings) or "the first choice for this call cannot do it"
        return self.approximation_given(reason, problem, settings)

    def approximation_given(
        self, objection_to_sparse: str | None, problem: Problem, settings: Settings
    ) -> Approximation:
        objections = {"int8": self.objection_to_int8(problem, settings), "sparse": objection_to_sparse}
        return Approximation.of({name: objections[name] for name in settings.approximations})

    def objection_to_int8(self, problem: Problem, settings: Settings) -> str | None:
        return LACKING["int8"]

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        return (self,) if self.sparse.objection(problem, settings) else (self.sparse, self)
