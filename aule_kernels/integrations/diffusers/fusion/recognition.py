"""From formulas to the prologue kernel's streams and recipes, if that is what they say."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aule_kernels.core.prologue import NotFused, Recipe, Stream
from aule_kernels.integrations.diffusers.fusion.formulas import (
    NO_TABLE,
    Axes,
    Stretch,
    Table,
    Terms,
    real_shape,
    require,
)
from aule_kernels.integrations.diffusers.fusion.interpreter import Interpreter
from aule_kernels.integrations.diffusers.fusion.trace import Leaf, Operation, Value

_UNKNOWN_ROTATION = "has a rotation of a kind that Aule does not know"
# Where a norm's input may have its tokens. If a trace makes sense for one of these, that reading is right.
_TOKEN_DIMS = (1, 2, 0)


class Window(NamedTuple):
    """A view of a leaf, in the leaf's coordinates, so that it also fits a copy with other strides."""

    leaf: int
    shape: tuple[int, ...]
    origin: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]  # for each dimension

    def of(self, leaves: Mapping[int, Tensor]) -> Tensor:
        leaf = leaves[self.leaf]
        leaf = torch.view_as_real(leaf) if leaf.is_complex() else leaf
        offset, *strides = np.dot((self.origin, *self.steps), leaf.stride()).tolist()
        return leaf.as_strided(self.shape, strides, leaf.storage_offset() + offset)


class Pass(NamedTuple):
    """All that one buffer holds, as the work of the prologue kernel."""

    buffer: int
    out_shape: tuple[int, ...]  # (batch, tokens, heads, head_dim)
    out_strides: tuple[int, ...]
    windows: list[tuple[Window | None, ...]]  # for each stream, those of its fields
    recipes: list[Recipe]
    work: set[str]  # as reports name it

    def streams(self, leaves: Mapping[int, Tensor]) -> list[Stream]:
        return [Stream._make(window and window.of(leaves) for window in each) for each in self.windows]

    @property
    def leaves(self) -> set[int]:
        return {window.leaf for each in self.windows for window in each if window}


def _window(leaf: Leaf, axes: Axes, first_token: int, tokens: int, entries: NDArray[Any]) -> Window | None:
    """(batch, tokens, heads, columns), from one token's entries by head. None unless they are evenly spaced."""
    shape = real_shape(leaf)
    entries = entries[:1] if (entries == entries[0]).all() else entries
    places = np.stack(np.unravel_index(entries, shape), -1)
    origin = places[0, 0]
    head_step, column_step = (
        places[min(1, len(places) - 1), 0] - origin,
        places[0, min(1, places.shape[1] - 1)] - origin,
    )
    heads, columns = np.indices(entries.shape)[..., None]
    if (places != origin + heads * head_step + columns * column_step).any() or min(*head_step, *column_step) < 0:
        return None
    batch_step, token_step = (np.arange(len(shape)) == dim for dim in axes)
    steps = np.stack([batch_step, token_step, head_step, column_step]).tolist()
    sizes = (1 if axes.batch is None else shape[axes.batch], tokens, *entries.shape)
    return Window(leaf.number, sizes, tuple((origin + first_token * token_step).tolist()), tuple(map(tuple, steps)))


def _vector(leaf: Leaf | None) -> Window | None:
    if leaf is None:
        return None
    step = tuple(int(dim == len(leaf.shape) - 1) for dim in range(len(leaf.shape)))
    return Window(leaf.number, (leaf.shape[-1],), (0,) * len(step), (step,))


def _only(values: NDArray[Any]) -> int:
    require((values == values.flat[0]).all(), _UNKNOWN_ROTATION)
    return int(values.flat[0])


def _rotation(
    stretch: Stretch, own: Terms, other: Terms, tables: Sequence[Table]
) -> tuple[dict[str, Window], dict[str, Any]]:
    """The stream's tables and the recipe's fields. The terms are (heads, the columns that turn)."""
    width = own.shape[1]
    require(width % 2 == 0, _UNKNOWN_ROTATION)
    interleaved = bool(other["column"][0, 0] == own["column"][0, 1])
    sides = (np.s_[:, 0::2], np.s_[:, 1::2]) if interleaved else (np.s_[:, : width // 2], np.s_[:, width // 2 :])
    for side, opposite in (sides, sides[::-1]):
        require((other["column"][side] == own["column"][opposite]).all(), _UNKNOWN_ROTATION)

    def window(terms: Terms) -> Window | None:
        if (terms["table"] != terms["table"].flat[0]).any() or terms["table"].flat[0] == NO_TABLE:
            return None
        leaf, axes, shift = tables[_only(terms["table"])]
        return _window(leaf, axes, stretch.first_token + shift, stretch.length, terms["entry"])

    recipe = {"interleaved": interleaved, "signs": tuple(_only(other["sign"][side]) for side in sides)}
    if width > 2 and (cos := window(own)) and (sin := window(other)):
        return {"cos": cos, "sin": sin}, recipe | {"per_column": True}
    windows: dict[str, Window] = {}
    for name, terms in (("cos", own), ("sin", other)):
        first, second = (window(terms[side]) for side in sides)
        require(first and second, _UNKNOWN_ROTATION)
        assert first is not None and second is not None
        windows |= {name: first} | ({} if second == first else {f"second_{name}": second})
    return windows, recipe


def _stream(stretch: Stretch, heads: int, tables: Sequence[Table]) -> tuple[tuple[Window | None, ...], Recipe]:
    rows, terms = stretch.rows, stretch.terms.reshape(heads, -1, 2)
    require(rows and rows.stage in ("raw", "normalised"), "uses a norm's statistics")
    assert rows is not None
    turns = terms["sign"][..., 1] != 0
    width = int(turns[0].sum())
    require((turns == (np.arange(terms.shape[1]) < width)).all(), _UNKNOWN_ROTATION)
    # A column that turns has two terms. Its own is the one that comes in order.
    lowest = np.where(turns, terms["column"].min(-1), terms["column"][..., 0]).min(1, keepdims=True)
    columns = lowest + np.arange(terms.shape[1])
    is_second = turns & (terms["column"][..., 1] == columns)
    own, other = (np.where(is_second, terms[..., 1 - side], terms[..., side]) for side in (0, 1))
    is_in_place = (own["column"] == columns).all() and (own["sign"] == 1).all()
    require(is_in_place and (own["table"][:, width:] == NO_TABLE).all(), _UNKNOWN_ROTATION)

    windows, recipe = _rotation(stretch, own[:, :width], other[:, :width], tables) if width else ({}, {})
    source = _window(rows.leaf, rows.axes, stretch.first_token, stretch.length, columns)
    require(source and source.shape[2] == heads, "reorders or repeats its heads")
    if rows.stage == "normalised":
        by_norm = columns.reshape(-1, rows.width) if rows.width in (columns.size, columns.shape[1]) else None
        require(
            by_norm is not None
            and (by_norm % rows.width == np.arange(rows.width)).all()
            and np.ptp(by_norm, 1).max() < rows.width,
            "has a norm that does not fit its heads",
        )
        recipe |= {"eps": rows.eps, "centred": rows.centred, "across_heads": rows.width != columns.shape[1]}
    fields = {"rows": source, "weight": _vector(rows.weight), "bias": _vector(rows.bias), **windows}
    return tuple(fields.get(name) for name in Stream._fields), Recipe(**recipe)


def _pass(interpreter: Interpreter, whole: Value) -> Pass:
    content = interpreter.read(whole)
    batch, token = content.axes
    inner = [dim for dim, size in enumerate(whole.shape) if size > 1 and dim not in content.axes]
    require(
        len(inner) in (1, 2) and whole.strides[inner[-1]] == 1, "lays its heads out in a way that Aule does not know"
    )
    dims = (batch, token, inner[0] if len(inner) == 2 else None, inner[-1])
    shape, strides = (
        tuple(otherwise if dim is None else each[dim] for dim in dims)
        for each, otherwise in ((whole.shape, 1), (whole.strides, 0))
    )
    windows, recipes = zip(
        *(_stream(each, shape[2], interpreter.operations.tables) for each in content.stretches), strict=True
    )
    work = {"QK-norm" for each in recipes if each.eps is not None} | {
        "RoPE" for each in windows if Stream._make(each).cos
    }
    return Pass(whole.buffer, shape, strides, list(windows), list(recipes), work)


def recognise(steps: Sequence[Operation], values: Sequence[Value], buffer: int) -> Pass:
    """`steps` are those that the buffer's content depends on."""
    size = np.prod(values[buffer].shape)
    views = [each for each in reversed(values) if each.buffer == buffer and np.prod(each.shape) == size]
    refusals = []  # as text: an exception would hold the layer's tensors, through its traceback
    for token_dim in _TOKEN_DIMS:
        try:
            interpreter = Interpreter(steps, values, token_dim)
        except NotFused as refusal:
            refusals.append(str(refusal))
            continue
        for whole in views:  # the last is the likeliest to show the heads
            try:
                return _pass(interpreter, whole)
            except NotFused as refusal:
                refusals.append(str(refusal))
    raise NotFused(refusals[0])
