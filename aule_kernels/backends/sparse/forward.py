"""A sparse call from end to end: sort, summarise, rank, attend, and put back."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from aule_kernels.backends.base import Result, full_precision, new_output
from aule_kernels.backends.sparse.budget import fewest_groups
from aule_kernels.backends.sparse.grouping import orders_of, reordered
from aule_kernels.backends.sparse.ranking import (
    QUERY_BLOCK,
    Keys,
    OwnKeys,
    Picks,
    groups_within,
    importance_of,
    summarised,
)
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.core.problem import Problem, Tensors
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

# The most tokens that are sorted at once. A CPU wants them in its cache, and a GPU wants few launches.
TOKENS_AT_ONCE = {"cpu": 2**16}
GPU_TOKENS_AT_ONCE = 2**19

# From (heads, blocks, QUERY_BLOCK, head_dim) queries to their results, in the same order.
AttendToPicks = Callable[[Tensor, Keys, Picks], Tensor]


def key_bias(problem: Problem, mask: Tensor | None) -> Tensor:
    """(batch, heads, keys), in fp32."""
    shape = (problem.batch, problem.heads, problem.keys)
    if mask is None:
        return torch.zeros((), dtype=torch.float32, device=problem.device).expand(shape)
    row = mask[(None,) * (4 - mask.ndim)][:, :, 0]
    return (row.float().log() if mask.dtype == torch.bool else row.float()).expand(shape)


def _for_heads(tokens: Tensor, heads: range, group: int) -> Tensor:
    """The keys or values of each of those query heads, contiguous."""
    return torch.stack([tokens[head // group] for head in heads])


def _inverse(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places)


def _picks(
    query: Tensor, keys: Keys, importance: Tensor, scale: float, settings: Settings
) -> Iterator[tuple[slice, Picks]]:
    """For each run of heads that keep equally many. Beside `max_error`, a sparsity is the most that a head gets."""
    least = groups_within(settings.sparsity, keys.tokens) if settings.sparsity else 1
    if not settings.max_error:
        yield slice(None), Picks.of(importance, keys, least)
        return
    for head in (slice(index, index + 1) for index in range(len(query))):
        own = keys.of_heads(head)
        needed = int(fewest_groups(query[head], importance[head], own, scale, settings.max_error))
        yield head, Picks.of(importance[head], own, max(needed, least))


def _attend_to_heads(
    attend: AttendToPicks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    settings: Settings,
) -> Tensor:
    """Each tensor has heads as its first dimension."""
    heads, queries, head_dim = query.shape
    # Masked keys go last, so that padding fills groups of its own.
    query_order, key_order = orders_of(query, key, None if bias is None else bias < bias.amax(1, keepdim=True))
    bias = None if bias is None else bias.gather(1, key_order)
    keys = summarised(reordered(key, key_order), reordered(value, key_order), bias)
    # The last block is filled up with copies of the last query.
    rows = torch.cat([query_order, query_order[:, -1:].expand(-1, -queries % QUERY_BLOCK)], 1)
    own_keys = None
    if queries == keys.tokens:
        products = (query * key).sum(2, dtype=torch.float32)
        own_keys = OwnKeys(products.gather(1, rows), _inverse(key_order).gather(1, rows))
    query = reordered(query, rows).view(heads, -1, QUERY_BLOCK, head_dim)
    importance = importance_of(query, keys, scale, own_keys)
    results = [
        attend(query[own], keys.of_heads(own), picks).reshape(-1, rows.shape[1], value.shape[2])
        for own, picks in _picks(query, keys, importance, scale, settings)
    ]
    return reordered(results[0] if len(results) == 1 else torch.cat(results), _inverse(query_order))


def sparse_attention(attend: AttendToPicks, problem: Problem, settings: Settings, tensors: Tensors) -> Result:
    out, tokens_at_once = new_output(problem), TOKENS_AT_ONCE.get(problem.device.type, GPU_TOKENS_AT_ONCE)
    runs = blocks(range(problem.heads), max(tokens_at_once // max(problem.queries, problem.keys), 1))
    with torch.no_grad(), full_precision(problem):
        bias = None if tensors.mask is None else key_bias(problem, tensors.mask)
        for entry, heads in itertools.product(range(problem.batch), runs):
            check_cancel()
            query = tensors.query[entry, cut(heads)].contiguous()
            key, value = (_for_heads(tokens[entry], heads, problem.group) for tokens in (tensors.key, tensors.value))
            own_bias = None if bias is None else bias[entry, cut(heads)]
            out[entry, cut(heads)] = _attend_to_heads(attend, query, key, value, own_bias, problem.scale, settings)
    return out, None
