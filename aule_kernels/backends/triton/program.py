"""A Triton kernel with its signature written out, so that it compiles and launches without the JIT.

The JIT inspects every argument of every call, which takes longer than a small kernel runs, and it
specialises on values, so that a new length can mean a new compile. Here lengths are never specialised,
and the same description compiles for any card, present or not.
"""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.launch import Describe, Launch, launcher, prebuild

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
_compiled: dict[Hashable, Any] = {}
_compile_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class PerCall:
    """An argument that is passed at each launch: a pointer or a tensor descriptor. Descriptors come first."""

    type_name: str
    divisor: int = 1
    describe: Describe | None = None


@dataclasses.dataclass(frozen=True)
class Wide:
    """A 64-bit integer, of which the compiler knows only a divisor."""

    value: int
    divisor: int = 1


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Hashable


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A config record inside a kernel, where a shape must be made of constexprs and not of bare ints."""

    _config: Any

    def __getattr__(self, name: str) -> Any:
        if name not in dir(self.__dict__.get("_config")) or name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self._config, name))


class Layout(NamedTuple):
    """The strides of a 4-D tensor, as kernels name them."""

    batch: Any
    head: Any
    row: Any
    column: Any


def pointer(dtype: torch.dtype, aligned: bool = True) -> PerCall:
    return PerCall(f"*{_TYPE_NAMES[dtype]}", 16 if aligned else 1)


def descriptor(dtype: torch.dtype, block: Sequence[int], shared_layout: object, describe: Describe) -> PerCall:
    return PerCall(f"tensordesc<{_TYPE_NAMES[dtype]}{list(block)},{shared_layout!r}>", describe=describe)


def layout(strides: Sequence[int], dtype: torch.dtype, vectors: bool = True) -> Layout:
    """Tell the compiler what it needs for 16-byte loads, where the strides allow them."""
    vector = 16 // dtype.itemsize if vectors else 1
    divisor = vector if strides[3] == 1 and all(stride % vector == 0 for stride in strides[:3]) else 1
    batch, head, row = (Wide(stride, divisor) for stride in strides[:3])
    return Layout(batch, head, row, Constant(1) if strides[3] == 1 else Wide(strides[3]))


def _rebuilt(like: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def _values(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return _rebuilt(argument, [_values(item) for item in argument])
    return argument.value if isinstance(argument, (Wide, Constant)) else argument


def target_of(card: Card) -> GPUTarget:
    if card.is_amd:
        return GPUTarget("hip", card.arch, 64 if card.arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(card.arch[2:]), 32)


@dataclasses.dataclass(frozen=True)
class Program:
    """`per_call` describes the kernel's first arguments, None for one that is absent. `fixed` are the rest."""

    kernel: Any
    blocks: int
    per_call: Sequence[PerCall | None]
    fixed: Sequence[Any]
    options: Mapping[str, Any]

    @functools.cached_property
    def _signature(self) -> tuple[tuple[Any, ...], dict[Any, Any], dict[Any, Any]]:
        constants: dict[Any, Any] = {}
        hints: dict[Any, Any] = {}

        def type_of(argument: Any, path: tuple[int, ...]) -> Any:
            if isinstance(argument, tuple):
                return _rebuilt(argument, [type_of(item, (*path, i)) for i, item in enumerate(argument)])
            if argument is None or isinstance(argument, Constant):
                value = _values(argument)
                constants[path] = _Fields(value) if dataclasses.is_dataclass(value) else value
                return "constexpr"
            if isinstance(argument, (PerCall, Wide)):
                if argument.divisor > 1:
                    hints[path] = [["tt.divisibility", argument.divisor]]
                return argument.type_name if isinstance(argument, PerCall) else "i64"
            return "fp32" if isinstance(argument, float) else "i32"

        return type_of((*self.per_call, *self.fixed), ()), constants, hints

    @property
    def _named_types(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self._signature[0], strict=True))

    def compile(self, card: Card) -> Any:
        _, constants, hints = self._signature
        source_type = ASTSource
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            source_type = GluonASTSource
        source = source_type(self.kernel, self._named_types, constants, hints)
        # With its scale fused into the subtraction, a large score differs from itself as the row's peak,
        # by enough to overflow. Kernels ask for a fused multiply-add where it is safe.
        return triton.compile(source, target=target_of(card), options={"enable_fp_fusion": False, **self.options})

    def load(self, card: Card, device: torch.device) -> Launch:
        """The function that launches it on `device`'s current stream, given the per-call arguments."""
        fixed = _values(tuple(self.fixed))
        if card.is_interpreter:
            return functools.partial(self._interpret, fixed)
        describers = [argument.describe for argument in self.per_call if argument and argument.describe]
        key = (self.kernel, device, repr((self._signature, self.options)))
        with _compile_lock, torch.cuda.device(device):
            if key not in _compiled:
                with ThreadPoolExecutor(1, "aule-build") as thread:  # if it fails, loading does that work, and says why
                    thread.submit(prebuild, target_of(card).backend, self._named_types, len(describers))
                    _compiled[key] = self.compile(card)
            kernel = _compiled[key]
            kernel[self.blocks, 1, 1]  # loads it, or raises OutOfResources
        return launcher(kernel, self.blocks, device.index, describers, fixed)

    def _interpret(self, fixed: tuple[Any, ...], *arguments: Any) -> None:
        # The interpreter patches triton.language while it runs, and computes with NumPy.
        with _compile_lock, np.errstate(all="ignore"):
            self.kernel[(self.blocks,)](*arguments, *fixed)
