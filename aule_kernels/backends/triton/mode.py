"""How the dense kernels are asked for int8 or sparse attention, and which calls may have them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aule_kernels.backends.base import Approximation, Result
from aule_kernels.backends.triton.arguments import FLOATS, INTEGERS
from aule_kernels.core.problem import HALF_DTYPES, Problem
from aule_kernels.core.settings import Settings

KEY_BLOCK = 64  # keys that share an int8 scale, and that are kept or pooled together
QUERY_BLOCK = 192  # queries that share a list of key blocks
# Importance is judged between small pools, so that a few unusual tokens, such as text among pixels, get a vote.
QUERY_POOL, KEY_POOL = 32, 16
MAX_HEAD_DIM = 128
# Below these, the passes before the kernel cost more than they save.
MIN_INT8_LENGTH = 1024
MIN_SPARSE_LENGTH = 4096


class Aids(NamedTuple):
    """The tensors that a mode needs, beside the call's own."""

    query_scales: Any = None  # (batch, heads, queries)
    key_scales: Any = None  # (batch, key heads, key blocks)
    lists: Any = None  # (batch, heads, query blocks, 2 + listed): two counts, then the key blocks
    key_bias: Any = None  # (batch, key heads, keys)


class Mode(NamedTuple):
    """With `int8`, query and key are int8, and come with scales.

    With `listed`, each block of queries visits only the key blocks in its list: first those at the front of
    the keys, under one row of the mask, and then, unmasked, those at the end of its `listed` places.
    With `key_bias`, more blocks may follow those at the front, and are visited under that bias.
    """

    int8: bool = False
    listed: int = 0
    key_bias: bool = False

    @property
    def aids(self) -> Aids:
        """As a kernel's argument."""
        scales = FLOATS if self.int8 else None
        return Aids(scales, scales, INTEGERS if self.listed else None, FLOATS if self.key_bias else None)


EXACT, NO_AIDS = Mode(), Aids()
Dense = Callable[..., Result]  # of Tensors, and Aids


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
