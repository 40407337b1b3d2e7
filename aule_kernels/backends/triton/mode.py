"""How the dense kernels are asked for int8 or sparse attention, and which calls may have them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from aule_kernels.backends.base import Approximation, Result
from aule_kernels.backends.sparse import ranking
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, Pointer
from aule_kernels.core.problem import HALF_DTYPES, Problem
from aule_kernels.core.settings import Settings

KEY_BLOCK = 64  # keys that share an int8 scale in a dense call
GROUP = ranking.GROUP  # of a sparse call's queries, and of its keys
# From here on, groups of keys are twice as large. They are still alike, and half as many means take half the time.
COARSE_LENGTH = 24_000
MAX_HEAD_DIM = 128
# Below these, the passes before the kernel cost more than they save.
MIN_INT8_LENGTH = 1024
MIN_SPARSE_LENGTH = 4096
ORDER = Pointer(torch.int64, aligned=False)  # as torch sorts


class Aids(NamedTuple):
    """The tensors that a mode needs, beside the call's own."""

    query_scales: Any = None  # (batch, heads, queries)
    key_scales: Any = None  # (batch, key heads, key blocks), or in a sparse call for each group
    lists: Any = None  # (batch, heads, query blocks, 2 + listed)
    key_bias: Any = None  # (batch, key heads, keys)
    out_rows: Any = None  # (batch, heads, queries): where each query's output goes


class Mode(NamedTuple):
    """With `int8`, query and key are int8, and come with scales.

    With `listed`, each block of `list_rows` queries visits only the groups of `key_group` keys in its list.
    A list starts with two even counts: of the groups that are masked, which come first, and of them all. Those at the
    front of the keys are under the block's row of the mask. With `key_bias`, others may follow, under that bias.
    """

    int8: bool = False
    listed: int = 0
    list_rows: int = 0
    key_group: int = 0
    key_bias: bool = False

    @property
    def aids(self) -> Aids:
        """As a kernel's argument."""
        scales, bias = FLOATS if self.int8 else None, FLOATS if self.key_bias else None
        return Aids(scales, scales, INTEGERS, bias, ORDER) if self.listed else Aids(scales, scales)


EXACT, NO_AIDS = Mode(), Aids()
Dense = Callable[..., Result]  # of Tensors, and Aids


def key_group(problem: Problem, settings: Settings) -> int:
    """`max_error` keeps small groups, with which it has been judged."""
    return GROUP if problem.keys < COARSE_LENGTH or settings.max_error else 2 * GROUP


def approximation(problem: Problem, settings: Settings) -> Approximation:
    width = max(problem.head_dim, problem.value_dim)
    _, per_head, per_query, _ = problem.mask.strides if problem.mask else (0, 0, 0, 0)
    shared = {
        "it needs fp16 or bf16": problem.dtype not in HALF_DTYPES,
        f"head_dim {width} is above {MAX_HEAD_DIM}": width > MAX_HEAD_DIM,
        "it is inference-only": problem.needs_grad,
        "the call needs an exact log-sum-exp": problem.needs_lse,
        **dict.fromkeys((f"no support for {extra}" for extra in problem.extras), True),
    }
    own = {
        "int8": {"the call is short": min(problem.queries, problem.keys) < MIN_INT8_LENGTH},
        "sparse": {
            "the call is short, or cross-attention": min(problem.queries, problem.keys) < MIN_SPARSE_LENGTH,
            "the call is causal, or has a mask for each query": problem.banded or per_query != 0,
            "heads that share their keys have masks of their own": problem.group > 1 and per_head != 0,
        },
    }
    return Approximation.of(
        {
            name: next((why for why, holds in (shared | own[name]).items() if holds), None)
            for name in settings.approximations
        }
    )
