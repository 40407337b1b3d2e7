"""Which groups of keys a block of queries attends to exactly, and which it sees only as their mean."""

from typing import NamedTuple

import torch
from torch import Tensor

QUERY_BLOCK = 256  # queries that share their keys
QUERY_POOL = 32  # queries whose mean ranks the keys: a few text tokens in a block then keep their own
KEY_GROUP = 16  # keys that are kept or summarised together
RANKED_SCORES = 2**23  # at once


class Keys(NamedTuple):
    """One head's rows: its sorted tokens, and then the mean of each whole group of them."""

    key: Tensor
    value: Tensor
    bias: Tensor  # the mask, and for a mean, the log of the weight that it stands for
    tokens: int

    def gathered(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Key, value and mask for a dense call, with a batch entry for each list of `rows`."""
        key, value, bias = (table.index_select(0, rows.flatten()) for table in (self.key, self.value, self.bias))
        entries, length = rows.shape
        return key.view(entries, 1, length, -1), value.view(entries, 1, length, -1), bias.view(entries, 1, 1, length)


def summarised(key: Tensor, value: Tensor, bias: Tensor, order: Tensor) -> Keys:
    whole = len(order) // KEY_GROUP * KEY_GROUP
    # Softmax ignores a shift, and 16 bits could not hold the log of a group's size beside a large one.
    bias = (bias - bias.max().nan_to_num(neginf=0))[order]
    in_groups = bias[:whole].view(-1, 1, KEY_GROUP)
    shares = in_groups.softmax(2).nan_to_num(0)

    def with_means(tokens: Tensor) -> Tensor:
        tokens = tokens.index_select(0, order)
        means = shares @ tokens[:whole].unflatten(0, (-1, KEY_GROUP)).float()
        return torch.cat([tokens, means[:, 0].to(tokens.dtype)])

    bias = torch.cat([bias, in_groups.logsumexp(2)[:, 0]])
    return Keys(with_means(key), with_means(value), bias.to(key.dtype), len(order))


class Picks(NamedTuple):
    ranks: Tensor  # (blocks, groups): each block's groups, the most important first
    kept: int
    tokens: int

    @property
    def length(self) -> int:
        return self.kept * KEY_GROUP + self.tokens % KEY_GROUP + self.ranks.shape[1] - self.kept

    def rows(self, blocks: slice) -> Tensor:
        """Of `Keys`: the kept groups' tokens, those that fill no group, and the other groups' means."""
        ranks, device = self.ranks[blocks], self.ranks.device
        exact = ranks[:, : self.kept, None] * KEY_GROUP + torch.arange(KEY_GROUP, device=device)
        left_over = torch.arange(ranks.shape[1] * KEY_GROUP, self.tokens, device=device).expand(len(ranks), -1)
        return torch.cat([exact.flatten(1), left_over, ranks[:, self.kept :] + self.tokens], 1)


def picks_of(query: Tensor, keys: Keys, scale: float, sparsity: float) -> Picks:
    """A group's importance is the attention that its mean gets from the means of the block's pools."""
    means, bias = keys.key[keys.tokens :].float(), keys.bias[keys.tokens :].float()
    pools = query.unflatten(1, (-1, QUERY_POOL)).mean(2, dtype=torch.float32) * scale
    at_once = max(RANKED_SCORES // (pools.shape[1] * len(means)), 1)
    importance = torch.cat([(part @ means.T).add_(bias).softmax(2).sum(1) for part in pools.split(at_once)])
    kept = (round((1 - sparsity) * keys.tokens) - keys.tokens % KEY_GROUP) // KEY_GROUP
    return Picks(importance.argsort(dim=1, descending=True), max(kept, 1), keys.tokens)
