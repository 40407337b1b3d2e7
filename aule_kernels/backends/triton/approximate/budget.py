"""For `max_error`: how many groups of keys each head keeps, from the plain definition in `backends/sparse`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from aule_kernels.backends.base import full_precision
from aule_kernels.backends.sparse.budget import fewest_groups
from aule_kernels.backends.sparse.forward import key_bias
from aule_kernels.backends.sparse.ranking import summarised
from aule_kernels.backends.triton.mode import GROUP
from aule_kernels.core.problem import Problem, Tensors

KEYS_AT_ONCE = 2**17


def kept_groups(
    problem: Problem,
    tensors: Tensors,
    query_order: Tensor,
    key_order: Tensor,
    importance: Tensor,
    query_block: int,
    max_error: float,
) -> Tensor:
    """Heads are counted over the batch, as they are in the orders."""
    # The last block is filled up with copies of the last query.
    rows = torch.arange(importance.shape[2] * query_block, device=problem.device).clamp_(max=problem.queries - 1)
    # A last group with no partner is always exact.
    importance = pad(importance.flatten(0, 1), (0, problem.keys // GROUP % 2), value=torch.iinfo(torch.int32).max)
    kept = []
    every_head = torch.arange(problem.batch * problem.heads, device=problem.device)
    with torch.no_grad(), full_precision(problem):
        bias = key_bias(problem, tensors.mask)
        for heads in every_head.split(max(KEYS_AT_ONCE // problem.keys, 1)):
            entry, head = heads[:, None] // problem.heads, heads[:, None] % problem.heads
            of_keys = entry, head // problem.group, key_order[heads // problem.group]
            key, value = tensors.key[of_keys], tensors.value[of_keys]
            keys = summarised(key, value, bias[entry, head, of_keys[2]])
            query = tensors.query[entry, head, query_order[heads[:, None], rows]].unflatten(1, (-1, query_block))
            kept.append(fewest_groups(query, importance[heads], keys, problem.scale, max_error))
    return torch.cat(kept)
