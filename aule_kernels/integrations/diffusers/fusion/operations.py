"""The torch operations that norms and rotations are made of, on formulas. Each has its torch function's signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from aule_kernels.integrations.diffusers.fusion.formulas import (
    NO_TABLE,
    Axes,
    Formulas,
    Stretch,
    Table,
    Terms,
    combined,
    negated,
    plain_terms,
    real_shape,
    require,
    side_by_side,
    summed,
)

if TYPE_CHECKING:
    from aule_kernels.integrations.diffusers.fusion.trace import Leaf

    Operand = Formulas | Leaf


def _named(names: str) -> list[Callable[..., Any]]:
    return [
        getattr(home, name) for name in names.split() for home in (torch, Tensor) if callable(getattr(home, name, None))
    ]


# Their results' shapes and strides say all that they do.
_VIEWS = _named("view reshape unflatten flatten transpose swapaxes permute movedim squeeze unsqueeze narrow select")
_VIEWS += _named("unbind chunk split __getitem__ view_as_real view_as_complex")
_CONVERSIONS = _named("to float half bfloat16 double contiguous")
# These copy where they cannot give a view.
RESHAPES = frozenset(_named("reshape flatten") + _CONVERSIONS)
_MOVES = frozenset(_VIEWS + _CONVERSIONS)
_PRODUCTS = _named("mul __mul__ __rmul__")
_SCALINGS = frozenset(_PRODUCTS + _named("mul_ __imul__"))
IN_PLACE = frozenset(_named("__setitem__ addcmul_ mul_ __imul__"))


# torch's own, unless another library has replaced them outright.
_WHOLE_NORMS = [
    norm
    for norm in (inspect.unwrap(functional.rms_norm), inspect.unwrap(functional.layer_norm))
    if norm.__module__ == functional.__name__
]


class Operations:
    """`token_dim` is where a norm's input is taken to have its tokens."""

    def __init__(self, token_dim: int) -> None:
        self._token_dim = token_dim
        self.tables: list[Table] = []

    def rows(self, given: "Operand", like: Formulas | None = None) -> Formulas:
        if isinstance(given, Formulas):
            return given
        if like is not None:
            require(len(given.shape) == like.ndim, "combines tensors whose tokens do not line up")
            return Formulas.of_rows(given, like.axes)
        require(self._token_dim < len(given.shape) - 1 and given.shape[self._token_dim] > 1, "has only one token")
        return Formulas.of_rows(given, Axes(0 if self._token_dim and given.shape[0] > 1 else None, self._token_dim))

    # The steps of a norm.

    def square(self, input: "Operand", exponent: float = 2) -> Formulas:
        require(exponent == 2, "has a norm of a kind that Aule does not know")
        return self.rows(input).mapped(
            lambda each: each._replace(rows=each.at("raw")._replace(stage="squared"), terms=plain_terms(each.columns))
        )

    def mean(self, input: Formulas, dim: int | Sequence[int], keepdim: bool = False) -> Formulas:
        require(
            keepdim and list(np.atleast_1d(dim) % input.ndim) == [input.ndim - 1], "normalises over several dimensions"
        )

        def variance(each: Stretch) -> Stretch:
            columns = each.columns
            first, width = columns[..., :1], columns.shape[-1]
            require(input.ndim - 1 not in input.axes, "normalises across its tokens")
            require((columns == first // width * width + np.arange(width)).all(), "normalises scattered columns")
            return each._replace(
                rows=each.at("squared")._replace(stage="variance", width=width), terms=plain_terms(first)
            )

        return input.mapped(variance)

    def rsqrt(self, input: Formulas) -> Formulas:
        return input.mapped(
            lambda each: each._replace(
                rows=each.at("variance")._replace(stage="scale"), terms=plain_terms(each.columns)
            )
        )

    def _normalised(self, rows: Formulas, scales: Formulas) -> Formulas:
        stretches = []
        for own, scale in side_by_side(rows, scales):
            source, norm = own.at("raw"), scale.at("scale")
            is_own = (source.leaf, source.axes, own.first_token) == (norm.leaf, norm.axes, scale.first_token)
            require(
                is_own and (own.columns // norm.width * norm.width == scale.columns).all(),
                "scales rows by other rows' variance",
            )
            stretches.append(own._replace(rows=norm._replace(stage="normalised")))
        return rows._replace(stretches=stretches)

    def _affine(self, input: Formulas, name: str, leaf: "Leaf | None") -> Formulas:
        """Apply a norm's weight or bias."""

        def apply(each: Stretch) -> Stretch:
            assert leaf is not None
            rows, (axes, entries) = each.at("normalised"), _broadcast(leaf, input)
            is_next = rows.bias is None and getattr(rows, name) is None and axes == (None, None)
            fits = entries.size == rows.width and entries.shape[-1] == each.columns.shape[-1]
            require(
                is_next and fits and (entries == each.columns % rows.width).all(),
                f"has a {name} that does not fit its norm",
            )
            return each._replace(rows=rows._replace(**{name: leaf}))  # type: ignore[arg-type]

        return input if leaf is None else input.mapped(apply)

    def rms_norm(
        self, input: "Operand", normalized_shape: Sequence[int], weight: "Leaf | None" = None, eps: float | None = None
    ) -> Formulas:
        require(len(normalized_shape) == 1, "normalises over several dimensions")
        rows = self.rows(input)
        eps = torch.finfo(torch.float32).eps if eps is None else eps  # if torch takes another, the check finds out
        scales = self.rsqrt(self.add(self.mean(self.square(rows), -1, keepdim=True), eps))
        return self._affine(self._normalised(rows, scales), "weight", weight)

    def layer_norm(
        self,
        input: "Operand",
        normalized_shape: Sequence[int],
        weight: "Leaf | None" = None,
        bias: "Leaf | None" = None,
        eps: float = 1e-5,
    ) -> Formulas:
        scaled = self.rms_norm(input, normalized_shape, weight, eps)
        centred = scaled.mapped(lambda each: each._replace(rows=each.at("normalised")._replace(centred=True)))
        return self._affine(centred, "bias", bias)

    # Products and sums.

    def _times_table(self, input: Formulas, leaf: "Leaf") -> Formulas:
        axes, entries = _broadcast(leaf, input)

        def product(terms: Terms, table: int, entries: NDArray[Any]) -> Terms:
            require((terms["table"][terms["sign"] != 0] == NO_TABLE).all(), "multiplies by two tables")
            terms = np.array(np.broadcast_to(terms, np.broadcast_shapes(terms.shape, (*entries.shape, 1))))
            terms["table"], terms["entry"] = table, entries[..., None]
            return terms

        stretches = []
        for each, start in zip(input.stretches, input.bounds, strict=False):
            if (table := Table(leaf, axes, start - each.first_token)) not in self.tables:
                self.tables.append(table)
            number = self.tables.index(table)
            if input.is_complex:
                real, imaginary = (product(each.terms, number, entries[..., part, None]) for part in (0, 1))
                terms = summed(real, np.stack([negated(imaginary[..., 1, :]), imaginary[..., 0, :]], -2))
            else:
                terms = product(each.terms, number, entries)
            stretches.append(each._replace(terms=terms))
        return input._replace(stretches=stretches)

    def mul(self, input: "Operand", other: "Operand") -> Formulas:
        if input is other or (not isinstance(input, Formulas) and input == other):
            return self.square(input)
        for scales, rows in ((input, other), (other, input)):
            if isinstance(scales, Formulas) and any(
                each.rows and each.rows.stage == "scale" for each in scales.stretches
            ):
                return self._normalised(self.rows(rows, like=scales), scales)
        rows, factor = (input, other) if isinstance(input, Formulas) else (other, input)
        require(isinstance(rows, Formulas) and not isinstance(factor, Formulas), "multiplies its rows by one another")
        assert isinstance(rows, Formulas) and not isinstance(factor, Formulas)
        is_weight = _broadcast(factor, rows)[0].token is None
        return self._affine(rows, "weight", factor) if is_weight else self._times_table(rows, factor)

    def add(self, input: "Operand", other: "Operand | float") -> Formulas:
        first, second = (input, other) if isinstance(input, Formulas) else (other, input)
        assert isinstance(first, Formulas)
        if isinstance(second, Formulas):
            return combined(summed, first, second)
        if isinstance(second, (int, float)):
            eps = second
            return first.mapped(
                lambda each: each._replace(
                    rows=(rows := each.at("variance"))._replace(eps=rows.eps + eps), terms=plain_terms(each.columns)
                )
            )
        return self._affine(first, "bias", second)

    def neg(self, input: Formulas) -> Formulas:
        return input.with_terms(negated)

    def sub(self, input: Formulas, other: Formulas) -> Formulas:
        require(isinstance(input, Formulas) and isinstance(other, Formulas), "subtracts something from its rows")
        return combined(summed, input, self.neg(other))

    def addcmul(self, input: Formulas, tensor1: "Operand", tensor2: "Operand", *, value: float = 1) -> Formulas:
        require(abs(value) == 1, "scales its rows")
        return (self.add if value == 1 else self.sub)(input, self.mul(tensor1, tensor2))

    def sum(self, input: Formulas, dim: int) -> Formulas:
        require(input.column_dim(dim) == input.ndim - 1, "sums over its heads")
        return input.with_terms(lambda terms: summed(*np.moveaxis(terms, -2, 0)))

    # Joins.

    def cat(self, tensors: Sequence["Operand"], dim: int = 0) -> Formulas:
        like = next(each for each in tensors if isinstance(each, Formulas))
        parts = [self.rows(each, like) for each in tensors]
        if dim % like.ndim != like.axes.token or like.is_complex:
            return combined(lambda *terms: np.concatenate(terms, like.column_dim(dim)), *parts)
        require(all(part.axes == like.axes for part in parts), "combines tensors whose tokens do not line up")
        return like._replace(stretches=[stretch for part in parts for stretch in part.stretches])

    def stack(self, tensors: Sequence[Formulas], dim: int = 0) -> Formulas:
        require(all(isinstance(each, Formulas) for each in tensors), "stacks its rows with something else")
        dim = tensors[0].column_dim(dim, added=1)
        axes = Axes(*(None if each is None else each + (each >= dim) for each in tensors[0].axes))
        return combined(lambda *terms: np.stack(terms, dim), *tensors)._replace(axes=axes)

    def empty_like(self, input: Formulas) -> Formulas:
        return input._replace(stretches=[Stretch(input.bounds[-1], None, 0, np.zeros_like(input.stretches[0].terms))])

    def assign(self, target: Formulas, index: object, value: "Operand") -> Formulas:
        require(not isinstance(value, (int, float)), "overwrites its rows with a number")
        return self.rows(value, like=target)


def _broadcast(leaf: "Leaf", rows: Formulas) -> tuple[Axes, NDArray[Any]]:
    """A weight's or a table's own axes, and its entries beside one token of the rows."""
    shape = real_shape(leaf)
    is_alike = leaf.dtype.is_complex if rows.is_complex else leaf.dtype.is_floating_point
    require(is_alike and 0 < len(shape) <= rows.ndim, "multiplies or adds a tensor that is no weight or rotary table")
    missing = rows.ndim - len(shape)
    axes = Axes(
        *(
            dim - missing if dim is not None and dim >= missing and shape[dim - missing] > 1 else None
            for dim in rows.axes
        )
    )
    return axes, axes.flat_indices(shape)[(None,) * missing]


_MEANINGS: dict[Callable[..., Any], Callable[..., Formulas]] = {
    function: getattr(Operations, meaning)
    for names, meaning in {
        "pow __pow__ square": "square",
        "mean": "mean",
        "rsqrt": "rsqrt",
        "rms_norm": "rms_norm",
        "mul __mul__ __rmul__ mul_ __imul__": "mul",
        "add __add__ __radd__": "add",
        "neg __neg__": "neg",
        "sub __sub__": "sub",
        "addcmul addcmul_": "addcmul",
        "sum": "sum",
        "cat concat": "cat",
        "stack": "stack",
        "empty_like": "empty_like",
        "__setitem__": "assign",
    }.items()
    for function in _named(names)
} | {norm: getattr(Operations, norm.__name__) for norm in _WHOLE_NORMS}
_STARTS = _MOVES.union(_PRODUCTS, _named("pow __pow__ square rms_norm"), _WHOLE_NORMS)


def meaning_of(function: Callable[..., Any]) -> Callable[..., Formulas] | None:
    """None for a view or a conversion."""
    return _MEANINGS.get(function)


def starts_a_norm(function: Callable[..., Any]) -> bool:
    return function in _STARTS


def is_known(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a trace goes on through this call. If not, it ends there, and what came before may still be fused."""
    if "out" in kwargs or (function not in _MEANINGS and function not in _MOVES):
        return False
    if function in (Tensor.__getitem__, Tensor.__setitem__):
        return not any(isinstance(each, (Tensor, list)) for each in (args[1] if type(args[1]) is tuple else args[1:2]))
    return function not in _SCALINGS or all(isinstance(each, Tensor) for each in args)
