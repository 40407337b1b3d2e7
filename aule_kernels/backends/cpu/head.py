"""One head of one sequence as NumPy arrays, and the scores of a tile of it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aule_kernels.backends.tiling import Segment, cut
from aule_kernels.core import dropout
from aule_kernels.core.problem import UNBOUNDED, Problem, Tensors

Floats = NDArray[np.float32]


class Softmax(NamedTuple):
    """Sums over keys, with weights of exp(score - row_max)."""

    out: Floats  # not yet divided by row_sum
    row_sum: Floats
    row_max: Floats | float


# exp() of anything lower is subnormal or near it, and subnormals slow a matrix product a hundredfold.
LOWEST_EXPONENT = np.float32(-69)
_LOWEST_WEIGHT = np.exp(np.full(1, LOWEST_EXPONENT))[0]


def floats(tensor: Tensor) -> Floats:
    """A view if it is fp32. NumPy has no bfloat16, and converts fp16 slowly."""
    return tensor.detach().float().numpy()


def exp_in_place(exponents: Floats) -> Floats:
    """For exponents of 0 or less. Negligible weights, and masked ones, become exactly 0."""
    np.maximum(exponents, LOWEST_EXPONENT, out=exponents)
    np.exp(exponents, out=exponents)
    exponents -= _LOWEST_WEIGHT
    return exponents


def finite_max(row_max: Floats) -> Floats:
    """A row that has seen no key has a maximum of -inf, and -inf minus -inf is NaN."""
    return np.where(row_max == -np.inf, np.float32(0), row_max)


class Head:
    def __init__(self, problem: Problem, tensors: Tensors, segment: Segment, index: int) -> None:
        self.problem, self.segment, self.index = problem, segment, index
        self.seed = tensors.seed
        self.mask = self.slope = None
        if tensors.mask is not None:
            self.mask = tensors.mask.detach().expand(*problem.out_shape[:3], problem.keys)[segment.batch, index]
        if tensors.slopes is not None:
            slopes = tensors.slopes.expand(problem.sequences or problem.batch, problem.heads)
            self.slope = np.float32(slopes[segment.entry, index].item())

    def of_queries(self, rows: range) -> tuple[int, int, slice]:
        return self.segment.batch, self.index, cut(self.segment.queries[cut(rows)])

    @property
    def of_keys(self) -> tuple[int, int, slice]:
        return self.segment.batch, self.index // self.problem.group, cut(self.segment.keys)

    def _ahead(self, rows: range, keys: range) -> NDArray[np.int32]:
        positions = np.arange(rows.start, rows.stop, dtype=np.int32) + self.segment.shift
        return np.arange(keys.start, keys.stop, dtype=np.int32) - positions[:, None]

    def _mask_tile(self, rows: range, keys: range) -> Tensor:
        assert self.mask is not None
        return self.mask[cut(rows) if self.mask.stride(0) else slice(1), cut(keys)]

    @property
    def key_bias(self) -> Floats | None:
        """An additive mask's first row."""
        return floats(self.mask[0]) if self.mask is not None and self.mask.is_floating_point() else None

    def cap(self, scores: Floats) -> None:
        if softcap := self.problem.softcap:
            scores /= softcap
            np.tanh(scores, out=scores)
            scores *= softcap

    def add_bias(self, scores: Floats, rows: range, keys: range) -> None:
        if self.slope is not None:
            scores -= self.slope * np.abs(self._ahead(rows, keys)).astype(np.float32)
        if self.problem.mask and self.problem.mask.additive:
            scores += floats(self._mask_tile(rows, keys))

    def hide(self, tile: Floats, rows: range, keys: range, fill: float = -math.inf) -> None:
        """Overwrite what the band and a bool mask exclude."""
        problem = self.problem
        if not self.segment.sees_all(problem, rows, keys):
            ahead = self._ahead(rows, keys)
            if problem.right != UNBOUNDED:
                np.copyto(tile, fill, where=ahead > problem.right)
            if problem.left != UNBOUNDED:
                np.copyto(tile, fill, where=ahead < -problem.left)
        if problem.mask and not problem.mask.additive:
            allowed: NDArray[Any] = self._mask_tile(rows, keys).numpy()
            if not allowed.all():
                np.copyto(tile, fill, where=~allowed)

    def keep(self, rows: range, keys: range) -> Floats | None:
        """Dropout's factors."""
        if self.seed is None:
            return None
        stream = torch.tensor(self.segment.entry * self.problem.heads + self.index)
        probability = self.problem.dropout_p
        return floats(dropout.kept(self.seed, probability, stream, rows, keys) * dropout.rescale(probability))
