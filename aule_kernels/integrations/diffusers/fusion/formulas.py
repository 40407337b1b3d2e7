"""A tensor as formulas: each element sums at most two terms, each a column of a norm's input times a table's entry.

Tokens differ only in their position, so one token of one batch entry stands for a whole stretch of them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aule_kernels.core.prologue import NotFused

if TYPE_CHECKING:
    from aule_kernels.integrations.diffusers.fusion.trace import Leaf

MAX_COLUMNS = 2**16
NO_TABLE = -1
# A column or an entry is an index into a flattened leaf, at its first token. A sign of 0 is no term.
TERM = np.dtype([("sign", "i1"), ("column", "i8"), ("table", "i2"), ("entry", "i8")])

Terms = NDArray[Any]


def require(holds: object, what: str) -> None:
    if not holds:
        raise NotFused(f"it {what}")


class Axes(NamedTuple):
    """The dimensions that hold a tensor's batch and its tokens. None where it does not vary along them."""

    batch: int | None
    token: int | None

    def of_one_token(self, shape: Sequence[int]) -> tuple[int, ...]:
        one = tuple(1 if dim in self else size for dim, size in enumerate(shape))
        require(math.prod(one) <= MAX_COLUMNS, "has too many columns in a token")
        return one

    def indices(self, shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
        grids = np.indices(self.of_one_token(shape), sparse=True)
        return np.asarray(sum(grid * stride for grid, stride in zip(grids, strides, strict=True)))

    def flat_indices(self, shape: Sequence[int]) -> NDArray[Any]:
        return self.indices(shape, dense_strides(shape))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def real_shape(leaf: "Leaf") -> tuple[int, ...]:
    return (*leaf.shape, 2) if leaf.dtype.is_complex else tuple(leaf.shape)


class Table(NamedTuple):
    leaf: "Leaf"
    axes: Axes
    shift: int  # from a token of the rows to its token here


class Rows(NamedTuple):
    """A norm's input, and how far through the norm it has come."""

    leaf: "Leaf"
    axes: Axes
    stage: str = "raw"  # and then "squared", "variance", "scale" and "normalised"
    width: int = 0  # the columns that share a variance
    eps: float = 0.0
    centred: bool = False
    weight: "Leaf | None" = None
    bias: "Leaf | None" = None


class Stretch(NamedTuple):
    length: int
    rows: Rows | None  # None until something is written
    first_token: int  # of the rows
    terms: Terms  # in the tensor's shape for one token, and then a last dimension of two

    @property
    def columns(self) -> NDArray[Any]:
        """For a stretch that nothing has rotated or negated."""
        first, second = self.terms[..., 0], self.terms[..., 1]
        is_plain = (first["sign"] == 1).all() and (first["table"] == NO_TABLE).all() and not second["sign"].any()
        require(is_plain, "normalises or weighs what it has already rotated")
        return first["column"]

    def at(self, stage: str) -> Rows:
        require(self.rows and self.rows.stage == stage, "has a norm of a kind that Aule does not know")
        assert self.rows is not None
        return self.rows


def plain_terms(columns: NDArray[Any]) -> Terms:
    terms = np.zeros((*columns.shape, 2), TERM)
    terms["table"], terms["sign"][..., 0], terms["column"][..., 0] = NO_TABLE, 1, columns
    return terms


def summed(*addends: Terms) -> Terms:
    terms = np.concatenate(np.broadcast_arrays(*addends), -1)
    terms = np.take_along_axis(terms, np.argsort(terms["sign"] == 0, -1, kind="stable"), -1)
    require(not terms["sign"][..., 2:].any(), "mixes more than two columns")
    return terms[..., :2]


def negated(terms: Terms) -> Terms:
    terms = terms.copy()
    terms["sign"] *= -1
    return terms


class Formulas(NamedTuple):
    axes: Axes
    stretches: list[Stretch]
    is_complex: bool = False  # the real and imaginary parts then lie along one more dimension

    @classmethod
    def of_rows(cls, leaf: "Leaf", axes: Axes) -> "Formulas":
        require(axes.token is not None and leaf.dtype.is_floating_point, "has only one token, or no real numbers")
        assert axes.token is not None
        terms = plain_terms(axes.flat_indices(leaf.shape))
        return cls(axes, [Stretch(leaf.shape[axes.token], Rows(leaf, axes), 0, terms)])

    @property
    def ndim(self) -> int:
        return self.stretches[0].terms.ndim - 1

    @property
    def bounds(self) -> list[int]:
        return list(itertools.accumulate((stretch.length for stretch in self.stretches), initial=0))

    def between(self, start: int, stop: int) -> list[Stretch]:
        require(0 <= start <= stop <= self.bounds[-1], "reshapes across its tokens")
        return [
            stretch._replace(length=length, first_token=stretch.first_token + max(start - first, 0))
            for stretch, first in zip(self.stretches, self.bounds, strict=False)
            if (length := min(stop, first + stretch.length) - max(start, first)) > 0
        ]

    def mapped(self, change: Callable[[Stretch], Stretch]) -> "Formulas":
        return self._replace(stretches=list(map(change, self.stretches)))

    def with_terms(self, change: Callable[[Terms], Terms]) -> "Formulas":
        return self.mapped(lambda stretch: stretch._replace(terms=change(stretch.terms)))

    def column_dim(self, dim: int, added: int = 0) -> int:
        dim %= self.ndim + added
        require(not self.is_complex and (added or dim not in self.axes), "mixes its tokens, or joins complex numbers")
        return dim


def side_by_side(*given: Formulas) -> Iterator[tuple[Stretch, ...]]:
    """Their stretches, cut to the same tokens."""
    layouts = {(each.axes, each.ndim, each.is_complex, each.bounds[-1]) for each in given}
    require(len(layouts) == 1, "combines tensors whose tokens do not line up")
    for start, stop in itertools.pairwise(sorted({bound for each in given for bound in each.bounds})):
        yield tuple(each.between(start, stop)[0] for each in given)


def combined(join: Callable[..., Terms], *given: Formulas) -> Formulas:
    """`join` takes the terms of each."""
    stretches = []
    for parts in side_by_side(*given):
        require(len({(part.rows, part.first_token) for part in parts}) == 1, "mixes different rows, or their norms")
        stretches.append(parts[0]._replace(terms=join(*(part.terms for part in parts))))
    return given[0]._replace(stretches=stretches)
