"""For `max_error`: how few groups of keys each head can keep.

A sample of the head's queries is attended to exactly, and then as the sparse call would at several densities.
Everything stays on the device, and each tensor has heads as its first dimension.
"""

import torch
from torch import Tensor

from aule_kernels.backends.sparse.grouping import covariance
from aule_kernels.backends.sparse.ranking import GROUP, Keys

SAMPLED_ROWS = 128
EVEN_SHARE = 0.4  # of the sample is spread over all queries alike
# Bisection picks among 32 densities, each this share of the last: from 1 down to 0.04.
BISECTIONS, SHRINK = 5, 0.9


def _shares(distances: Tensor) -> Tensor:
    oddness = (distances / distances.amax(-1, keepdim=True)).nan_to_num_(1).clamp_(min=0) ** 3
    return oddness / oddness.sum(-1, keepdim=True)


def _sample(query: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
    """Some rows, and the chance that each had.

    Most of a head's error can lie in a few odd queries, so those are drawn more often: the ones that most keys see as
    unlike their block, and the ones that are far from their group in any direction, where a few keys may lie.
    """
    rows, groups = query.flatten(1, 2), query.flatten(1, 2).unflatten(1, (-1, GROUP))
    from_block = (query - query.mean(2, keepdim=True, dtype=torch.float32)).view_as(rows)
    as_keys_see = (from_block @ covariance(keys.key[:, : keys.tokens])).mul_(from_block).sum(2)
    from_group = (groups - groups.mean(2, keepdim=True, dtype=torch.float32)).square_().sum(3).flatten(1)
    chances = (_shares(as_keys_see) + _shares(from_group)) * ((1 - EVEN_SHARE) / 2) + EVEN_SHARE / rows.shape[1]
    draws = (torch.arange(SAMPLED_ROWS, dtype=torch.float32, device=query.device) + 0.5) / SAMPLED_ROWS
    rows = torch.searchsorted(chances.cumsum(-1), draws.repeat(*chances.shape[:-1], 1)).clamp_(
        max=chances.shape[-1] - 1
    )
    return rows[..., None], chances.gather(-1, rows)[..., None]


def fewest_groups(query: Tensor, importance: Tensor, keys: Keys, scale: float, max_error: float) -> Tensor:
    """`query` is sorted, as (blocks, rows, head_dim), and `importance` is (blocks, groups)."""
    rows, chances = _sample(query, keys)
    importance = importance.take_along_dim(rows // query.shape[-2], -2)
    query = query.flatten(-3, -2).take_along_dim(rows, -2)
    groups, value = importance.shape[-1], keys.value.float()
    scores = ((query.float() * scale) @ keys.key.float().mT).add_(keys.bias[..., None, :])
    # One maximum serves all densities. A row whose kept weights all underflow gives NaN, and is far off anyway.
    weights = scores.sub_(scores.amax(-1, keepdim=True)).exp_()
    ranks = importance.argsort(dim=-1, descending=True).argsort(dim=-1)
    whole, seen = groups * GROUP, weights.clone()

    def kept_at(level: Tensor) -> Tensor:
        return (groups * SHRINK**level).ceil()

    def attend(level: Tensor) -> Tensor:
        is_exact = ranks < kept_at(level)[..., None, None]
        in_groups, seen_in_groups = (each[..., :whole].unflatten(-1, (groups, -1)) for each in (weights, seen))
        torch.mul(in_groups, is_exact[..., None], out=seen_in_groups)
        torch.mul(weights[..., keys.means], ~is_exact, out=seen[..., keys.means])
        return seen @ value / (seen.sum(-1, keepdim=True) * chances.sqrt())  # so that norms stand for all rows

    level = torch.zeros(query.shape[:-2], dtype=torch.float32, device=query.device)
    exact = attend(level)
    allowed = max_error * torch.linalg.vector_norm(exact, dim=(-2, -1))
    for step in (2**power for power in reversed(range(BISECTIONS))):
        # NaN is never within the limit, so such a head stays dense.
        level += step * (torch.linalg.vector_norm(attend(level + step) - exact, dim=(-2, -1)) <= allowed)
    return kept_at(level).int()
