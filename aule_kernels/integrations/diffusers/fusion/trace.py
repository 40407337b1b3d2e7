"""The record of what a layer does to its queries and keys, from its norms to their first use."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.problem import Strides

if TYPE_CHECKING:
    from aule_kernels.integrations.diffusers.fusion.recognition import Pass

Function = Callable[..., Any]

_LAYOUT_PROPERTIES = ("shape", "ndim", "dtype", "requires_grad", "layout", "is_nested", "is_sparse")
_LAYOUT_METHODS = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__")
# What can be asked of a tensor that has no values yet.
LAYOUT_QUERIES = frozenset(
    [getattr(Tensor, name).__get__ for name in _LAYOUT_PROPERTIES] + [getattr(Tensor, name) for name in _LAYOUT_METHODS]
)
DEVICE_QUERIES = frozenset(getattr(Tensor, name).__get__ for name in ("device", "is_cuda", "is_cpu", "is_meta"))


class Made(NamedTuple):
    """An argument that an earlier operation of the trace made."""

    number: int


class Leaf(NamedTuple):
    """An argument from outside the trace: a projection's output, a weight or a rotary table."""

    number: int
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    misalignment: int


class Call(NamedTuple):
    """With `Made` and `Leaf` in place of its tensors."""

    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None


class Value(NamedTuple):
    """A tensor that an operation made. A complex one is described as its real view."""

    number: int
    buffer: int  # the number of the value that allocated its memory
    shape: tuple[int, ...]
    strides: Strides
    offset: int
    dtype: torch.dtype
    like: Tensor  # on the meta device

    @property
    def is_complex(self) -> bool:
        return self.like.is_complex()


class Operation(NamedTuple):
    call: Call
    results: tuple[Value, ...]  # for an assignment, the part that is assigned to
    form: str  # what it returns: "tensor", "tuple", "argument", "nothing", or "leaf" for a view of one
    is_view: bool = False  # it computes nothing, so autocast does not matter to it


class Use(NamedTuple):
    """The step at which the layer first needs the values of some tensors."""

    used: list[int]
    passes: list["Pass"]
    leaves: dict[int, frozenset[int]]  # for each buffer so far, the leaves that it depends on


class Trace(NamedTuple):
    steps: list[Operation | Use]
    values: list[Value]

    def sources_of(self, buffers: set[int], stop: int | None = None) -> list[Operation]:
        """The operations before step `stop` that these buffers' content depends on."""
        needed, steps = set(buffers), []
        for step in reversed(self.steps[:stop]):
            if isinstance(step, Operation) and step.results and step.results[0].buffer in needed:
                steps.append(step)
                needed |= {self.values[each.number].buffer for each in references(step.call) if isinstance(each, Made)}
        return steps[::-1]

    def leaves_of(self, buffer: int) -> frozenset[int]:
        calls = [step.call for step in self.sources_of({buffer})]
        return frozenset(each.number for each in references(calls) if isinstance(each, Leaf))

    def begins_like(self, other: "Trace", steps: int) -> bool:
        """By their text, in which a `Made` is not a tuple of one number."""
        return repr([step[0] for step in self.steps[:steps]]) == repr([step[0] for step in other.steps[:steps]])


def references(given: Any) -> Iterator[Made | Leaf]:
    if isinstance(given, (Made, Leaf)):
        yield given
    elif isinstance(given, (tuple, list, dict)):
        for each in given.values() if isinstance(given, dict) else given:
            yield from references(each)


def resolved(given: Any, find: Callable[[Made | Leaf], Any]) -> Any:
    if isinstance(given, (Made, Leaf)):
        return find(given)
    if isinstance(given, dict):
        return {name: resolved(each, find) for name, each in given.items()}
    return type(given)(resolved(each, find) for each in given) if isinstance(given, (tuple, list)) else given


def tensors_among(given: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for each in given:
        if isinstance(each, Tensor):
            tensors.append(each)
        elif isinstance(each, (tuple, list)):
            tensors += tensors_among(each)
    return tensors


def can_be_a_leaf(tensor: Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.device == device and not (tensor.is_conj() or tensor.is_neg())


def autocast_on(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def reads_only_a_type(function: Function, args: tuple[Any, ...]) -> bool:
    """Of its second argument, as `rows.type_as(other)` does."""
    return (function is Tensor.type_as or function is Tensor.to) and len(args) == 2 and isinstance(args[1], Tensor)
