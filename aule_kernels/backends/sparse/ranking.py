"""Which groups of keys a block of queries attends to exactly, and which it sees only as their mean.

Every tensor here has heads as its first dimension.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

QUERY_BLOCK = 256  # queries that share their keys
# Keys are kept or summarised by the group. Queries rank them by the group too, so that a few unusual ones, such as
# text among pixels, get a vote.
GROUP = 32
OWN_KEY_VOTE = 1 / 8  # a whole group of queries has a vote of 1
RANKED_SCORES = 2**24  # at once


class Keys(NamedTuple):
    """The sorted tokens, then the mean of each whole group of them, and then filling up to a whole group of rows."""

    key: Tensor
    value: Tensor
    bias: Tensor  # the mask, and for a mean, the log of the weight that it stands for
    tokens: int

    @property
    def groups(self) -> int:
        return self.tokens // GROUP

    @property
    def means(self) -> slice:
        return slice(self.tokens, self.tokens + self.groups)

    def of_heads(self, heads: slice) -> "Keys":
        return Keys(self.key[heads], self.value[heads], self.bias[heads], self.tokens)


def rows_of(tokens: int) -> int:
    """In `Keys`."""
    return -(-(tokens + tokens // GROUP) // GROUP) * GROUP


def _in_groups(rows: Tensor, tokens: int) -> Tensor:
    return torch.unflatten(rows[:, : tokens // GROUP * GROUP], 1, (-1, GROUP))


def summarised(key: Tensor, value: Tensor, bias: Tensor | None) -> Keys:
    """From sorted tokens. A mean weighs its tokens as the mask does."""
    (heads, tokens, _), shares = key.shape, None
    filling = rows_of(tokens) - tokens - tokens // GROUP
    if bias is None:
        bias = key.new_zeros(heads, tokens, dtype=torch.float32)
    else:  # softmax ignores a shift, and 16 bits could not hold the log of a group's size beside a large one
        bias = bias - bias.amax(1, keepdim=True).nan_to_num(neginf=0)
        shares = _in_groups(bias, tokens).softmax(2).nan_to_num(0)[:, :, None]

    def with_means(rows: Tensor) -> Tensor:
        groups = _in_groups(rows, tokens)
        means = groups.mean(2, dtype=torch.float32) if shares is None else (shares @ groups.float())[:, :, 0]
        return torch.cat([rows, pad(means.to(rows.dtype), (0, 0, 0, filling))], 1)

    bias = torch.cat([bias, pad(_in_groups(bias, tokens).logsumexp(2), (0, filling), value=-math.inf)], 1)
    return Keys(with_means(key), with_means(value), bias.to(key.dtype), tokens)


class OwnKeys(NamedTuple):
    """In self-attention, for each sorted query: its product with its own key, and that key's row in `Keys`."""

    products: Tensor
    rows: Tensor


def _log_spreads(rows: Tensor, tokens: int) -> Tensor:
    return _in_groups(rows, tokens).var(2).sum(2, dtype=torch.float32).clamp_(1e-30, 1e30).log_()


def importance_of(query: Tensor, keys: Keys, scale: float, own_keys: OwnKeys | None) -> Tensor:
    """From (heads, blocks, rows, head_dim) queries to (heads, blocks, groups): what a group's mean would lose.

    That is the attention that it gets from the means of the block's groups, weighed by how far apart its tokens are.
    Means hide an unusual token that attends mostly to itself. So each query also votes for the group of its own key,
    with that key's likely share of its attention.
    """
    heads, blocks = query.shape[:2]
    spreads = _log_spreads(keys.key, keys.tokens).add_(_log_spreads(keys.value, keys.tokens), alpha=0.5)
    means, priors = keys.key[:, keys.means].float().mT, (keys.bias[:, keys.means] + spreads)[:, None]
    voters = query.unflatten(2, (-1, GROUP)).mean(3, dtype=torch.float32)
    parts, lses = [], []
    for part in voters.split(max(RANKED_SCORES // (heads * voters.shape[2] * keys.groups), 1), 1):
        scores = torch.baddbmm(priors, part.flatten(1, 2), means, alpha=scale)
        weights = scores.softmax(2)
        parts.append(weights.unflatten(1, part.shape[1:3]).sum(2))
        lses.append(scores.amax(2) - weights.amax(2).log())
    # The last column takes the votes for keys that fill no group, and are exact anyway.
    importance = pad(torch.cat(parts, 1), (0, 1))
    if own_keys is not None:
        own_groups = own_keys.rows // GROUP
        own_scores = own_keys.products * scale + keys.bias.gather(1, own_keys.rows)
        own_scores += pad(spreads, (0, 1)).gather(1, own_groups)
        shares = (own_scores.view(heads, -1, GROUP) - torch.cat(lses, 1)[..., None]).sigmoid_().nan_to_num_(0)
        importance.scatter_add_(2, own_groups.view(heads, blocks, -1), shares.view(heads, blocks, -1) * OWN_KEY_VOTE)
    return importance[..., :-1]


def groups_within(sparsity: float, tokens: int) -> int:
    """The most that can be kept, beside the tokens that fill no group."""
    return max((round((1 - sparsity) * tokens) - tokens % GROUP) // GROUP, 1)


class Picks(NamedTuple):
    """For each block of queries, groups of the rows of `Keys`: those that it keeps, and then all that follow them."""

    groups: Tensor  # (heads, blocks, listed)
    bias: Tensor  # (heads, blocks, listed * GROUP). It hides the means of the kept groups
    exact: int  # tokens, which come first

    @classmethod
    def of(cls, importance: Tensor, keys: Keys, kept: int) -> "Picks":
        (heads, blocks, _), leftover = importance.shape, keys.tokens % GROUP
        chosen = importance.topk(kept, 2, sorted=False).indices
        following = torch.arange(keys.groups, keys.bias.shape[1] // GROUP, device=chosen.device)
        groups = torch.cat([chosen, following.expand(heads, blocks, -1)], 2)
        bias = keys.bias.view(heads, -1, GROUP).gather(1, groups.view(heads, -1, 1).expand(-1, -1, GROUP))
        exact = kept * GROUP + leftover
        return cls(groups, bias.view(heads, blocks, -1).scatter_(2, chosen + exact, -math.inf), exact)

    def in_table(self, keys: Keys, heads: slice = slice(None)) -> Tensor:
        """(heads * blocks, listed): the groups, counted through the rows of those heads laid end to end."""
        groups = self.groups[heads]
        starts = torch.arange(len(groups), device=groups.device) * (keys.bias.shape[1] // GROUP)
        return (groups + starts[:, None, None]).flatten(0, 1)
