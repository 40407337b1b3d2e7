"""For `max_error`: how many key blocks each head keeps, from the plain definition in `backends/sparse`."""

import torch
from torch import Tensor

from aule_kernels.backends.base import full_precision
from aule_kernels.backends.sparse import key_bias
from aule_kernels.backends.sparse.budget import fewest_groups
from aule_kernels.backends.sparse.ranking import summarised
from aule_kernels.backends.triton.mode import KEY_BLOCK, QUERY_BLOCK
from aule_kernels.core.problem import Problem, Tensors

KEYS_AT_ONCE = 2**17


def kept_blocks(
    problem: Problem,
    tensors: Tensors,
    query_order: Tensor,
    key_order: Tensor,
    importance: Tensor,
    max_error: float,
) -> Tensor:
    """Heads are counted over the batch, as they are in the orders."""
    # The last block is filled up with copies of the last query.
    rows = torch.arange(importance.shape[2] * QUERY_BLOCK, device=problem.device).clamp_(max=problem.queries - 1)
    kept = []
    every_head = torch.arange(problem.batch * problem.heads, device=problem.device)
    with torch.no_grad(), full_precision(problem):
        bias = key_bias(problem, tensors.mask)
        for heads in every_head.split(max(KEYS_AT_ONCE // problem.keys, 1)):
            entry, head = heads[:, None] // problem.heads, heads[:, None] % problem.heads
            of_keys = entry, head // problem.group, key_order[heads // problem.group]
            key, value = tensors.key[of_keys], tensors.value[of_keys]
            keys = summarised(key, value, bias[entry, head, of_keys[2]], KEY_BLOCK)
            query = tensors.query[entry, head, query_order[heads[:, None], rows]].unflatten(1, (-1, QUERY_BLOCK))
            kept.append(fewest_groups(query, importance.flatten(0, 1)[heads], keys, problem.scale, max_error))
    return torch.cat(kept)
