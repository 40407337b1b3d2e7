"""A Triton kernel with its signature written out, so that it compiles and launches without the JIT.

The JIT inspects every argument of every call, which takes longer than a small kernel runs, and it
specialises on values, so that a new length can mean a new compile. Here lengths are never specialised,
and the same description compiles for any card, present or not.
"""

import contextlib
import dataclasses
import functools
import gc
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from aule_kernels.backends.triton.runtime import cuda_driver, launch
from aule_kernels.backends.triton.runtime.arguments import (
    Path,
    Pointer,
    Wide,
    check_records,
    leaves,
    map_leaves,
    type_name,
    value_of,
)
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.launch import Launch
from aule_kernels.backends.triton.runtime.stand_in import reassembled, shared_to_ask
from aule_kernels.backends.triton.runtime.triton_private import gluon_source_type, hash_callees_first
from aule_kernels.backends.triton.runtime.yields import with_yields
from aule_kernels.platform import forks

# The compiler's options for a kernel that validates indices. It keeps assertions only under `debug`.
ASSERTING = {"num_warps": 4, "debug": True, "sanitize_overflow": False}

_compiled: dict[Hashable, Any] = {}
_functions: dict[Hashable, Any] = {}
_locks: defaultdict[Hashable, Any] = defaultdict(forks.lock)
_hash_lock, _interpreter_lock = forks.lock(), forks.lock()


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A config record inside a kernel, where a shape must be made of constexprs and not of bare ints."""

    _config: Any

    def __getattr__(self, name: str) -> Any:
        if name not in dir(self.__dict__.get("_config")) or name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self._config, name))


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    """The interpreter leaves its tensors in reference cycles, where they would count towards a model's peak memory."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def target_of(card: Card) -> GPUTarget:
    if card.is_amd:
        return GPUTarget("hip", card.arch, 64 if card.arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(card.arch[2:]), 32)


@dataclasses.dataclass(frozen=True)
class Program:
    """`arguments` describes each of the kernel's parameters by name. `options` are the compiler's."""

    kernel: Any
    blocks: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]
    yield_period: int = 0  # on Hopper: see yields.py

    @functools.cached_property
    def ordered(self) -> dict[str, Any]:
        """The arguments, in the kernel's own order."""
        if wrong := set(self.arguments) ^ set(self.kernel.arg_names):
            raise TypeError(f"{self.kernel.__name__}'s parameters and its arguments differ in {sorted(wrong)}")
        return {name: self.arguments[name] for name in self.kernel.arg_names}

    @functools.cached_property
    def _signature(self) -> tuple[dict[str, Any], dict[Path, Any], dict[Path, Any]]:
        """The arguments' types, the values of the constant ones, and what is known of the others."""
        constants, hints = {}, {}
        # The innermost first: Triton 3.6 fixes a record's type when it sets one of its constants.
        for path, argument in sorted(leaves(tuple(self.ordered.values())), key=lambda leaf: -len(leaf[0])):
            if type_name(argument) == "constexpr":
                value = value_of(argument)
                constants[path] = _Fields(value) if dataclasses.is_dataclass(value) else value
            elif isinstance(argument, Pointer):
                hints[path] = [["tt.divisibility", 16]] * argument.aligned + [["tt.pointer_range", 32]] * argument.small
            elif isinstance(argument, Wide) and argument.divisor > 1:
                hints[path] = [["tt.divisibility", argument.divisor]]
        return {name: map_leaves(type_name, argument) for name, argument in self.ordered.items()}, constants, hints

    @property
    def is_gluon(self) -> bool:
        return type(self.kernel).__name__.startswith("Gluon")

    def compile(self, card: Card) -> Any:
        with _hash_lock:
            for function in (*map(value_of, self.arguments.values()), self.kernel):
                if isinstance(function, triton.JITFunction):
                    hash_callees_first(function)
        key = (self.kernel, card.arch, repr((self._signature, self.options)))
        with _locks[key]:
            if key not in _compiled:
                source = (gluon_source_type() if self.is_gluon else ASTSource)(self.kernel, *self._signature)
                # With its scale fused into the subtraction, a large score differs from itself as the row's maximum,
                # by enough to overflow. Kernels ask for a fused multiply-add where it is safe.
                options = {"enable_fp_fusion": False, **self.options}
                _compiled[key] = triton.compile(source, target=target_of(card), options=options)
        return _compiled[key]

    def cubin(self, card: Card) -> Any:
        """What NVIDIA's driver loads."""
        compiled = self.compile(card)
        if self.yield_period:
            return with_yields(compiled.asm["cubin"], self.yield_period)
        with _locks[compiled.hash]:
            return reassembled(compiled, card) if card.played_by else compiled.asm.get("cubin")

    def load(self, card: Card, device: torch.device) -> Launch:
        """The function that launches it on `device`'s current stream."""
        if card.is_interpreter:
            for name, argument in self.arguments.items():  # the interpreter would run what cannot compile
                check_records(name, argument)
            return self._interpret
        compiled = self.compile(card)
        metadata = compiled.metadata
        if metadata.shared > card.shared_memory:
            raise OutOfResources(metadata.shared, card.shared_memory, "shared memory")
        if card.is_amd:
            return launch.through_triton(compiled, self.blocks, device.index, self.ordered)
        shared = shared_to_ask(metadata.shared, card)
        with _locks[key := (compiled.hash, device)]:
            if key not in _functions:
                launch.check_parameters(compiled, self.ordered)
                _functions[key] = cuda_driver.load_function(device.index, self.cubin(card), metadata.name, shared)
        grid = launch.Grid(self.blocks, metadata.num_warps, shared)
        return launch.through_driver(_functions[key], grid, device.index, self.ordered)

    def _interpret(self, **given: Any) -> None:
        # The interpreter patches triton.language while it runs, and computes with NumPy.
        with _interpreter_lock, np.errstate(all="ignore"), _collecting_once():
            self.kernel[(self.blocks,)](*launch.positional(self.ordered)(given))


def compile_all(card: Card, *programs: Program | None) -> None:
    if not card.is_interpreter:
        with ThreadPoolExecutor(thread_name_prefix="aule-compile") as threads:
            list(threads.map(lambda program: program and program.cubin(card), programs))


def load_all(card: Card, device: torch.device, *programs: Program | None) -> list[Any]:
    """The launch of each program, or None for None. They compile side by side."""

    def load(program: Program | None) -> Launch | None:
        return program.load(card, device) if program else None

    with ThreadPoolExecutor(thread_name_prefix="aule-compile") as threads:
        return list(threads.map(load, programs))
