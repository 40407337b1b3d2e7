"""From a trace to the formulas of what its buffers hold."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from aule_kernels.core.problem import Strides
from aule_kernels.core.prologue import NotFused
from aule_kernels.integrations.diffusers.fusion import operations
from aule_kernels.integrations.diffusers.fusion.formulas import Axes, Formulas, dense_strides, require, side_by_side
from aule_kernels.integrations.diffusers.fusion.trace import Leaf, Made, Operation, Value, resolved


class _Place(NamedTuple):
    """Where a view lies in its buffer."""

    axes: Axes
    start: int
    stop: int
    elements: tuple[NDArray[Any], ...]  # an index into one token of the buffer


class _Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    content: Formulas

    def _own_dim(self, dim: int | None, view: Value) -> int | None:
        if dim is None:
            return None
        found = [own for own, size in enumerate(view.shape) if size > 1 and view.strides[own] == self.strides[dim]]
        require(len(found) == 1, "reshapes across its tokens")
        return found[0]

    def place_of(self, view: Value) -> _Place:
        batch, token = self.content.axes
        axes = Axes(self._own_dim(batch, view), self._own_dim(token, view))
        offsets = view.offset + axes.indices(view.shape, view.strides)
        index = [offsets // max(stride, 1) % size for size, stride in zip(self.shape, self.strides, strict=True)]
        assert token is not None and axes.token is not None
        start = int(index[token].flat[0])
        is_whole_batch = batch is None or (not index[batch].any() and view.shape[axes.batch or 0] == self.shape[batch])
        require(is_whole_batch and (index[token] == start).all(), "reshapes across its tokens, or splits its batch")
        index[token] = index[token] - start
        return _Place(axes, start, start + view.shape[axes.token], tuple(index))

    def read(self, view: Value) -> Formulas:
        place = self.place_of(view)
        part = Formulas(place.axes, self.content.between(place.start, place.stop), view.is_complex)
        return part.with_terms(lambda terms: terms[place.elements])

    def written(self, view: Value, new: Formulas) -> "_Buffer":
        place, whole = self.place_of(view), self.content
        old, middle = self.read(view), []
        start = place.start
        for _, part in side_by_side(old, new):
            (held,) = whole.between(start, start := start + part.length)
            is_all = place.elements[0].size == held.terms[..., 0].size
            is_same = held.rows is None or (held.rows, held.first_token) == (part.rows, part.first_token)
            require(is_all or is_same, "mixes different rows, or their norms")
            terms = held.terms.copy()
            terms[place.elements] = part.terms
            middle.append(part._replace(terms=terms))
        stretches = whole.between(0, place.start) + middle + whole.between(place.stop, whole.bounds[-1])
        return self._replace(content=whole._replace(stretches=stretches))


class Interpreter:
    def __init__(self, steps: Sequence[Operation], values: Sequence[Value], token_dim: int) -> None:
        self.operations, self._values = operations.Operations(token_dim), values
        self._buffers: dict[int, _Buffer] = {}
        for step in steps:
            self._run(step)

    def read(self, value: Value) -> Formulas:
        return self._buffers[value.buffer].read(value)

    def _operand(self, given: Made | Leaf) -> Formulas | Leaf:
        return self.read(self._values[given.number]) if isinstance(given, Made) else given

    def _shape(self, given: Made | Leaf) -> tuple[int, ...]:
        return (given if isinstance(given, Leaf) else self._values[given.number]).shape

    def _copied(self, source: Made | Leaf, result: Value) -> Formulas:
        """A reshape keeps the order of the elements."""
        shape = self._shape(source)
        dense = _Buffer(tuple(shape), dense_strides(shape), self.operations.rows(self._operand(source)))
        require(math.prod(shape) == math.prod(result.shape), "converts between real and complex numbers")
        return dense.read(result._replace(strides=dense_strides(result.shape), offset=0))

    def _run(self, step: Operation) -> None:
        function, args, kwargs, _ = step.call
        name, result = function.__name__, step.results[0]
        require(result.dtype.is_floating_point, "makes whole numbers")
        if name in ("cat", "concat") and args:  # the columns that do not turn may be none
            args = ([each for each in args[0] if math.prod(self._shape(each))], *args[1:])
        if (meaning := operations.meaning_of(function)) is not None:
            try:
                given = inspect.signature(meaning).bind(
                    self.operations, *resolved(args, self._operand), **resolved(kwargs, self._operand)
                )
            except TypeError:
                raise NotFused(f"it calls {name} with arguments that Aule does not know") from None
            content = meaning(*given.args, **given.kwargs)
        elif result.buffer in self._buffers:  # a view
            require(result.dtype == self._values[result.buffer].dtype, "reads its numbers' bits")
            return
        else:
            require(function in operations.RESHAPES, f"copies its rows in {name}")
            content = self._copied(args[0], result)

        shapes = {stretch.terms.shape[:-1] for stretch in content.stretches}
        if function in operations.IN_PLACE:
            self._buffers[result.buffer] = self._buffers[result.buffer].written(result, content)
        else:
            fits = shapes == {content.axes.of_one_token(result.shape)} and content.is_complex == result.is_complex
            require(fits, f"broadcasts its rows in {name}")
            self._buffers[result.buffer] = _Buffer(result.shape, result.strides, content)
