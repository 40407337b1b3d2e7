"""How a kernel's arguments are described to the compiler and the launcher.

A plain int is 32 bits, a float is fp32, None is an argument that is absent, and a tuple may hold any of these.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_TYPE_NAMES = {
    torch.bool: "u1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}

Path = tuple[int, ...]  # an argument's position, then its position in each tuple that holds it


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A tensor that is given at each launch."""

    dtype: torch.dtype
    aligned: bool = True  # it starts on a 16-byte boundary
    small: bool = False  # it spans under 2 GiB, so an AMD card can use buffer loads, whose offsets are 32 bits


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A tensor that is given at each launch, and that Hopper's copy engine (TMA) moves a block at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    swizzle_bytes: int
    shared_layout: object


@dataclasses.dataclass(frozen=True)
class Wide:
    """A 64-bit integer, of which the compiler knows only a divisor."""

    value: int
    divisor: int = 1


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Hashable


class Layout(NamedTuple):
    """The strides of a 4-D tensor, as kernels name them."""

    batch: Any
    head: Any
    row: Any
    column: Any


FLOATS, INTEGERS = Pointer(torch.float32), Pointer(torch.int32)


def layout(strides: Sequence[int], dtype: torch.dtype, vectors: bool = True) -> Layout:
    """Tell the compiler what it needs for 16-byte loads, where the strides allow them."""
    vector = 16 // dtype.itemsize if vectors else 1
    divisor = vector if strides[3] == 1 and all(stride % vector == 0 for stride in strides[:3]) else 1
    batch, head, row = (Wide(stride, divisor) for stride in strides[:3])
    return Layout(batch, head, row, Constant(1) if strides[3] == 1 else Wide(strides[3]))


def is_small(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> bool:
    return (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * dtype.itemsize < 2**31


def constants(**values: Hashable) -> dict[str, Constant]:
    return {name: Constant(value) for name, value in values.items()}


def type_name(argument: Any) -> str:
    """As Triton spells it in a signature."""
    match argument:
        case None | Constant():
            return "constexpr"
        case Pointer():
            return f"*{_TYPE_NAMES[argument.dtype]}"
        case Descriptor():
            return f"tensordesc<{_TYPE_NAMES[argument.dtype]}{list(argument.block)},{argument.shared_layout!r}>"
        case Wide():
            return "i64"
    return "fp32" if isinstance(argument, float) else "i32"


def value_of(argument: Any) -> Any:
    return argument.value if isinstance(argument, (Wide, Constant)) else argument


def leaves(arguments: tuple[Any, ...], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for position, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from leaves(argument, (*path, position))
        else:
            yield (*path, position), argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return function(argument)
    items = [map_leaves(function, item) for item in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)


def check_records(name: str, record: Any) -> None:
    """When Triton 3.6 passes a record to a function, it loses an inner record's constants unless the outer has one."""
    if isinstance(record, tuple):
        depths = {len(path) for path, leaf in leaves(record) if type_name(leaf) == "constexpr"}
        if depths and 1 not in depths:
            raise TypeError(f"{name} holds a record with a constant, so it needs a field that is None or a constant")
