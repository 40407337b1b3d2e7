"""A mask that is the same for every query, in the forms that the sparse passes read.

Heads are those of the keys, counted over the batch. A mean of keys weighs each by the exp of its bias, and the mean's
own bias is the log of those weights' sum.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aule_kernels.backends.sparse import key_bias
from aule_kernels.backends.triton.mode import KEY_BLOCK, KEY_POOL
from aule_kernels.core.problem import Problem


class SortedBias(NamedTuple):
    """All None in a call with no mask."""

    keys: Any = None  # filled up to whole blocks with -inf
    pools: Any = None
    rows: Any = None  # as the dense kernel's keys lie: the front, and then the whole blocks


def bias_of(problem: Problem, mask: Tensor) -> Tensor:
    """(heads, keys). Softmax ignores a shift, so the largest is made 0, and blocks of such keys need no mask."""
    bias = key_bias(problem, mask.detach())[:, :: problem.group]
    return (bias - bias.amax(2, keepdim=True).nan_to_num_(neginf=0)).flatten(0, 1).contiguous()


def _filled(bias: Tensor, multiple: int) -> Tensor:
    return pad(bias, (0, -bias.shape[1] % multiple), value=-math.inf)


def _of_means(bias: Tensor, size: int) -> Tensor:
    return _filled(bias, size).reshape(len(bias), -1, size).logsumexp(2)


def sorted_bias(bias: Tensor, order: Tensor) -> SortedBias:
    bias = bias.gather(1, order)
    leftover = bias.shape[1] % KEY_BLOCK
    in_blocks, left_over = bias.split([bias.shape[1] - leftover, leftover], 1)
    front = _filled(torch.cat([_of_means(in_blocks, KEY_BLOCK), left_over], 1), KEY_BLOCK)
    return SortedBias(_filled(bias, KEY_BLOCK), _of_means(bias, KEY_POOL), torch.cat([front, in_blocks], 1))
