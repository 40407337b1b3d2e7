"""For `max_error`: how few groups of keys each head can keep.

A sample of the head's queries is attended to exactly, and then as the sparse call would at several densities.
Everything stays on the device, and each tensor has heads as its first dimension.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.sparse.ranking import GROUP, Keys

SAMPLED_ROWS = 128
EVEN_SHARE = 0.4  # of the sample is spread over all queries alike
# Bisection picks among 32 densities, each this share of the last: from 1 down to 0.04.
BISECTIONS, SHRINK = 5, 0.9


class Sample(NamedTuple):
    rows: Tensor  # of the sorted queries
    chances: Tensor  # that each row had
    ranks: Tensor  # (heads, rows, groups): each group's place in the ranking of that row's block

    @classmethod
    def of(cls, distances: Tensor, importance: Tensor, block: int) -> "Sample":
        """Most of a head's error can lie in a few odd queries, so those are drawn more often.

        `distances` are the squares of each query's from the mean of its group. `importance` has a row for each `block`.
        """
        (heads, queries), device = distances.shape, distances.device
        oddness = (distances / distances.amax(1, keepdim=True)).nan_to_num_(1).clamp_(min=0) ** 3
        chances = oddness / oddness.sum(1, keepdim=True) * (1 - EVEN_SHARE) + EVEN_SHARE / queries
        draws = (torch.arange(SAMPLED_ROWS, dtype=torch.float32, device=device) + 0.5) / SAMPLED_ROWS
        rows = torch.searchsorted(chances.cumsum(1), draws.repeat(heads, 1)).clamp_(max=queries - 1)
        order = importance.take_along_dim(rows[..., None] // block, 1).argsort(dim=2, descending=True, stable=True)
        places = torch.arange(order.shape[2], dtype=torch.int32, device=device).expand_as(order)
        return cls(rows, chances.gather(1, rows), places.new_empty(order.shape).scatter_(2, order, places))

    def fewest_kept(self, attend: Callable[[Tensor], Tensor], max_error: float) -> Tensor:
        """`attend` gives the rows' results if each head keeps so many groups."""
        weights = self.chances.rsqrt()[..., None]  # so that norms stand for all rows

        def kept_at(level: Tensor) -> Tensor:
            return (self.ranks.shape[2] * SHRINK**level).ceil().int()

        def norm(results: Tensor) -> Tensor:
            return (results * weights).square().sum((1, 2)).sqrt()

        level = self.chances.new_zeros(len(self.rows))
        exact = attend(kept_at(level))
        allowed = max_error * norm(exact)
        for step in (2**power for power in reversed(range(BISECTIONS))):
            # NaN is never within the limit, so such a head stays dense.
            level.add_(norm(attend(kept_at(level + step)) - exact) <= allowed, alpha=step)
        return kept_at(level)


def fewest_groups(query: Tensor, importance: Tensor, keys: Keys, scale: float, max_error: float) -> Tensor:
    """`query` is sorted, as (heads, blocks, rows, head_dim)."""
    rows = query.flatten(1, 2)
    groups = rows.unflatten(1, (-1, GROUP))
    distances = (groups - groups.mean(2, keepdim=True, dtype=torch.float32)).square_().sum(3).flatten(1)
    sample = Sample.of(distances, importance, query.shape[2])
    sampled = rows.take_along_dim(sample.rows[..., None], 1).float()
    scores = ((sampled * scale) @ keys.key.float().mT).add_(keys.bias[:, None])
    # One maximum serves all densities. A row whose kept weights all underflow gives NaN, and is far off anyway.
    weights = scores.sub_(scores.amax(2, keepdim=True)).exp_()
    whole, seen, value = keys.groups * GROUP, weights.clone(), keys.value.float()

    def attend(kept: Tensor) -> Tensor:
        is_exact = sample.ranks < kept[:, None, None]
        in_groups, seen_in_groups = (each[..., :whole].unflatten(2, (-1, GROUP)) for each in (weights, seen))
        torch.mul(in_groups, is_exact[..., None], out=seen_in_groups)
        torch.mul(weights[..., keys.means], ~is_exact, out=seen[..., keys.means])
        return seen @ value / seen.sum(2, keepdim=True)

    return sample.fewest_kept(attend, max_error)
