"""How the dense kernels are asked for int8 or sparse attention, and which calls may have them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from aule_kernels.backends import fast_modes
from aule_kernels.backends.base import Approximation, Result
from aule_kernels.backends.sparse import ranking
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, Layout, Pointer, Wide
from aule_kernels.core.problem import HALF_DTYPES, Problem
from aule_kernels.core.settings import Settings

KEY_BLOCK = 64  # keys that share an int8 scale in a dense call
GROUP = ranking.GROUP  # of a sparse call's queries, and of its keys
# From here on, groups of keys are twice as large. They are still alike, and half as many means take half the time.
COARSE_LENGTH = 24_000
# Below these, the passes before the kernel cost more than they save.
MIN_INT8_LENGTH = 1024
MIN_SPARSE_LENGTH = 4096
MIN_INT8_CROSS_KEYS = 256  # where the kernel rounds its own queries, so that only the keys need a pass
ORDER = Pointer(torch.int64, aligned=False)  # as torch sorts


class Aids(NamedTuple):
    """The tensors that a mode needs, beside the call's own."""

    query_scales: Any = None  # (batch, heads, queries)
    key_scales: Any = None  # (batch, key heads, key blocks), or in a sparse call for each group
    key_offsets: Any = None  # (batch, key heads, key blocks, keys in a block)
    frames: Any = None  # (batch, key heads, floats in a frame)
    lists: Any = None  # (batch, heads, query blocks, 2 + listed)
    key_bias: Any = None  # (batch, key heads, keys)
    out_rows: Any = None  # (batch, heads, queries): where each query's output goes


def list_layout(counts: Sequence[int], length: int) -> Layout:
    """Of lists for so many batch entries, heads and blocks. A count of 1 stands for all."""
    (batch, heads, blocks), pitch = counts, length + 2
    steps = (heads * blocks * pitch * (batch > 1), blocks * pitch * (heads > 1), pitch * (blocks > 1))
    return Layout(Wide(steps[0]), Wide(steps[1]), Wide(steps[2]), None)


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
        of_int8 = Aids(*[FLOATS] * 4) if self.int8 else Aids()
        bias = FLOATS if self.key_bias else None
        return of_int8._replace(lists=INTEGERS, key_bias=bias, out_rows=ORDER) if self.listed else of_int8

    def list_layout(self, problem: Problem) -> Layout | None:
        if not self.listed:
            return None
        return list_layout((problem.batch, problem.heads, -(-problem.queries // self.list_rows)), self.listed)


EXACT, NO_AIDS = Mode(), Aids()
Dense = Callable[..., Result]  # of Tensors, and Aids


def key_group(problem: Problem, settings: Settings) -> int:
    """`max_error` keeps small groups, with which it has been judged."""
    return GROUP if max(problem.keys, problem.stands_for_keys) < COARSE_LENGTH or settings.max_error else 2 * GROUP


def approximation(problem: Problem, settings: Settings, has_8bit: bool = False) -> Approximation:
    is_long_cross = has_8bit and problem.queries >= MIN_INT8_LENGTH
    shortest_int8 = min(MIN_INT8_CROSS_KEYS, MIN_INT8_LENGTH) if is_long_cross else MIN_INT8_LENGTH
    in_16_bits = {"it needs fp16 or bf16": problem.dtype not in HALF_DTYPES}
    masks_differ = problem.group > 1 and problem.mask is not None and problem.mask.strides[1] != 0
    sparse = in_16_bits | {"heads that share their keys have masks of their own": masks_differ}
    objections = {
        "int8": fast_modes.objection("int8", problem, shortest_int8, in_16_bits),
        "sparse": fast_modes.objection("sparse", problem, MIN_SPARSE_LENGTH, sparse),
    }
    return Approximation.of({name: objections[name] for name in settings.approximations})
