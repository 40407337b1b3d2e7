"""Which groups of keys a block of queries attends to exactly, and which it sees only as their mean."""

from typing import NamedTuple

import torch
from torch import Tensor

QUERY_BLOCK = 256  # queries that share their keys
QUERY_POOL = 32  # queries whose mean ranks the keys: a few text tokens in a block then keep their own
KEY_GROUP = 16  # keys that are kept or summarised together
OWN_KEY_VOTE = 1 / 8  # a whole pool has a vote of 1
RANKED_SCORES = 2**23  # at once


class Keys(NamedTuple):
    """One head's rows: its sorted tokens, and then the mean of each whole group of them."""

    key: Tensor
    value: Tensor
    bias: Tensor  # the mask, and for a mean, the log of the weight that it stands for
    tokens: int
    group: int

    def gathered(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Key, value and mask for a dense call, with a batch entry for each list of `rows`."""
        key, value, bias = (table.index_select(0, rows.flatten()) for table in (self.key, self.value, self.bias))
        entries, length = rows.shape
        return key.view(entries, 1, length, -1), value.view(entries, 1, length, -1), bias.view(entries, 1, 1, length)


def summarised(key: Tensor, value: Tensor, bias: Tensor, group: int = KEY_GROUP) -> Keys:
    """From sorted tokens. Any leading dimensions are heads."""
    tokens = bias.shape[-1]
    whole = tokens // group * group
    # Softmax ignores a shift, and 16 bits could not hold the log of a group's size beside a large one.
    bias = bias - bias.amax(-1, keepdim=True).nan_to_num(neginf=0)
    in_groups = bias[..., :whole].unflatten(-1, (-1, group))
    shares = in_groups.softmax(-1).nan_to_num(0)[..., None, :]

    def with_means(rows: Tensor) -> Tensor:
        means = shares @ rows[..., :whole, :].unflatten(-2, (-1, group)).float()
        return torch.cat([rows, means[..., 0, :].to(rows.dtype)], -2)

    bias = torch.cat([bias, in_groups.logsumexp(-1)], -1)
    return Keys(with_means(key), with_means(value), bias.to(key.dtype), tokens, group)


class Picks(NamedTuple):
    ranks: Tensor  # (blocks, groups): each block's groups, the most important first
    kept: int
    tokens: int

    @property
    def exact(self) -> int:
        return self.kept * KEY_GROUP + self.tokens % KEY_GROUP

    @property
    def length(self) -> int:
        return self.exact + self.ranks.shape[1] - self.kept

    def rows(self, blocks: slice) -> Tensor:
        """Of `Keys`: the kept groups' tokens, those that fill no group, and the other groups' means."""
        ranks, device = self.ranks[blocks], self.ranks.device
        exact = ranks[:, : self.kept, None] * KEY_GROUP + torch.arange(KEY_GROUP, device=device)
        left_over = torch.arange(ranks.shape[1] * KEY_GROUP, self.tokens, device=device).expand(len(ranks), -1)
        return torch.cat([exact.flatten(1), left_over, ranks[:, self.kept :] + self.tokens], 1)


def importance_of(query: Tensor, keys: Keys, scale: float, own_rows: Tensor | None) -> Tensor:
    """(blocks, groups): the attention that each group's mean gets from the means of the block's pools.

    Means hide an unusual token that attends mostly to itself. So in self-attention each query also votes for the group
    of its own key, with that key's likely share of its attention. `own_rows` says where in `keys` those are.
    """
    means, bias = keys.key[keys.tokens :].float(), keys.bias[keys.tokens :].float()
    centre = means.mean(0)
    centred = (means - centre).T
    pools = query.unflatten(1, (-1, QUERY_POOL)).mean(2, dtype=torch.float32) * scale
    parts, lses = [], []
    for part in pools.split(max(RANKED_SCORES // (pools.shape[1] * len(means)), 1)):
        scores = (part @ centred).add_(bias)
        weights = scores.softmax(2)
        parts.append(weights.sum(1))
        lses.append(scores.amax(2) - weights.amax(2).log())
    importance = torch.cat(parts)
    if own_rows is None:
        return importance
    own_keys = keys.key.index_select(0, own_rows.flatten()).view_as(query) - centre
    own_scores = own_keys.mul_(query).sum(2) * scale + keys.bias[own_rows]
    shares = (own_scores - torch.cat(lses).repeat_interleave(QUERY_POOL, 1)).sigmoid_()
    # The last column takes the votes for keys that fill no group, and are exact anyway.
    votes = importance.new_zeros(len(importance), len(means) + 1).scatter_add_(1, own_rows // KEY_GROUP, shares)
    return importance.add_(votes[:, :-1], alpha=OWN_KEY_VOTE)


def groups_within(sparsity: float, tokens: int) -> int:
    """The most that can be kept, beside the tokens that fill no group."""
    return max((round((1 - sparsity) * tokens) - tokens % KEY_GROUP) // KEY_GROUP, 1)
