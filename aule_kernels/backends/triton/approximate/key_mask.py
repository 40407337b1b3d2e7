"""A mask that is the same for every query, in the forms that the sparse passes read.

Heads are those of the keys, counted over the batch. A mean of keys weighs each by the exp of its bias, and the mean's
own bias is the log of those weights' sum.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aule_kernels.backends.sparse.forward import key_bias
from aule_kernels.core.problem import Problem


class SortedBias(NamedTuple):
    """Both None in a call with no mask."""

    keys: Any = None
    rows: Any = None  # as the dense kernel's keys lie: the front, and then the groups


def bias_of(problem: Problem, mask: Tensor) -> Tensor:
    """(heads, keys). Softmax ignores a shift, so the largest is made 0, and groups of such keys need no mask."""
    bias = key_bias(problem, mask.detach())[:, :: problem.group]
    return (bias - bias.amax(2, keepdim=True).nan_to_num_(neginf=0)).flatten(0, 1).contiguous()


def sorted_bias(bias: Tensor, order: Tensor, key_group: int) -> SortedBias:
    bias = bias.gather(1, order)
    leftover = bias.shape[1] % (2 * key_group)
    in_groups, left_over = bias.split([bias.shape[1] - leftover, leftover], 1)
    front = torch.cat([in_groups.unflatten(1, (-1, key_group)).logsumexp(2), left_over], 1)
    front = pad(front, (0, -front.shape[1] % (2 * key_group)), value=-math.inf)
    return SortedBias(bias, torch.cat([front, in_groups], 1))
