"""The first call of a kind. The layer's own operations run, once, and the kernel is checked against their result."""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aule_kernels.core.errors import raise_hidden_interrupt, summarise
from aule_kernels.core.prologue import NotFused, Stream, are_alike
from aule_kernels.dispatch.prologue import fused_prologue
from aule_kernels.integrations.diffusers.fusion import operations, trace
from aule_kernels.integrations.diffusers.fusion.recognition import Pass, recognise
from aule_kernels.integrations.diffusers.fusion.trace import Call, Function, Leaf, Made, Operation, Trace, Use, Value
from aule_kernels.integrations.diffusers.fusion.writes import memory_of, overwriting, shares_memory
from aule_kernels.platform.modes import unpatched

CHECKED_TOKENS = 16  # of each stream

_CONSTANTS = (int, float, bool, str, type(None), type(...), slice, torch.dtype, torch.device, torch.memory_format)


def _sampled(stream: Stream, step: int) -> Stream:
    return Stream._make(each if each is None or each.ndim == 1 else each[:, ::step] for each in stream)


def _agrees(streams: Sequence[Stream], found: Pass, own: Tensor) -> bool:
    """On a few tokens from all over each stream."""
    lengths = [stream.rows.shape[1] for stream in streams]
    steps = [max(length // CHECKED_TOKENS, 1) for length in lengths]
    want = torch.cat([part[:, ::step] for part, step in zip(own.split(lengths, 1), steps, strict=True)], 1)
    got = torch.empty_like(want, memory_format=torch.contiguous_format)
    return are_alike(fused_prologue(list(map(_sampled, streams, steps)), found.recipes, got), want)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Numbers:
    """Of tensors, which it holds weakly, so that they are freed as early as without Aule."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def __setitem__(self, tensor: Tensor, number: int) -> None:
        self._by_id[id(tensor)] = weakref.ref(tensor), number

    def __delitem__(self, tensor: Tensor) -> None:
        del self._by_id[id(tensor)]

    def get(self, tensor: Tensor) -> int | None:
        found = self._by_id.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def items(self) -> list[tuple[Tensor, int]]:
        return [(tensor, number) for held, number in self._by_id.values() if (tensor := held()) is not None]

    def __iter__(self) -> Iterator[Tensor]:
        yield from (tensor for tensor, _ in self.items())


class Watcher(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.trace = device, Trace([], [])
        self.refusal = ""  # once there is one, it only passes calls on
        self.fused: set[str] = set()
        self._made, self._leaves, self._leaf_numbers = _Numbers(), _Numbers(), itertools.count()
        self._copies: dict[int, Tensor] = {}  # of the leaves. In the CPU's memory, or they would raise the peak
        self._norm_inputs: list[Tensor] = []  # and its views. Empty outside a norm and its hooks
        self._settled: set[int] = set()

    def before_norm(self, rows: Tensor) -> Tensor:
        self._norm_inputs = [rows]
        return rows

    def after_norm(self) -> None:
        self._norm_inputs = []

    def _is_recordable(self, given: Any) -> bool:
        if isinstance(given, Tensor):
            return self._made.get(given) is not None or trace.can_be_a_leaf(given, self.device)
        return (
            all(map(self._is_recordable, given))
            if type(given) in (tuple, list, torch.Size)
            else type(given) in _CONSTANTS
        )

    def _described(self, given: Any) -> Any:
        if isinstance(given, (tuple, list)):
            return (list if type(given) is list else tuple)(map(self._described, given))
        if not isinstance(given, Tensor):
            return given
        if (number := self._made.get(given)) is not None:
            return Made(number)
        if (number := self._leaves.get(given)) is None:
            number = self._leaves[given] = next(self._leaf_numbers)
            self._copies[number] = given.detach().cpu()
        return Leaf(number, given.shape, given.stride(), given.dtype, given.data_ptr() & 15)

    def _value(self, result: Tensor, given: Sequence[tuple[Tensor, int]]) -> Value:
        real, values = _real(result), self.trace.values
        viewed = (values[number].buffer for each, number in given if memory_of(each) == memory_of(result))
        buffer = next(viewed, len(values))
        is_dense = real.untyped_storage().nbytes() == real.numel() * real.element_size()
        if result.device != self.device or (buffer == len(values) and not is_dense):
            self.refusal = "it moves its queries or keys"
        like = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
        return Value(
            len(values), buffer, tuple(real.shape), real.stride(), int(real.storage_offset()), real.dtype, like
        )

    def _record(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        described, named = self._described(args), {name: self._described(each) for name, each in kwargs.items()}
        call = Call(function, described, named, trace.autocast_on(self.device.type))
        given, result = self._made.items(), function(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if function in operations.IN_PLACE:
            target = args[0][args[1]] if result is None else result
            step = Operation(call, (self._value(target, given),), "nothing" if result is None else "argument")
        elif shares_memory(results, self._leaves):
            step = Operation(call, (), "leaf")
            self._norm_inputs += results
        elif args and result is args[0]:
            step = Operation(call, (), "argument")
        else:
            for tensor in results:
                self._made[tensor] = len(self.trace.values)
                self.trace.values.append(self._value(tensor, given))
            made = tuple(self.trace.values[-len(results) :])
            step = Operation(call, made, "tuple" if results is result else "tensor", made[0].buffer != made[0].number)
        self.trace.steps.append(step)
        return result

    def _checked(self, tensor: Tensor, buffer: int) -> Pass:
        """The layer's own result is then overwritten, so that this call rounds as later ones will."""
        found = recognise(self.trace.sources_of({buffer}), self.trace.values, buffer)
        streams = found.streams({number: self._copies[number].to(self.device) for number in found.leaves})
        own = _real(tensor).as_strided(found.out_shape, found.out_strides, 0)
        if not _agrees(streams, found, own):
            raise NotFused("the pass differed from the layer's own result, or that was not finite")
        fused_prologue(streams, found.recipes, own)
        return found

    def _settle(self, used: list[tuple[Tensor, int]]) -> None:
        values = self.trace.values
        buffers = {values[number].buffer: tensor for tensor, number in used}
        try:
            passes = [self._checked(tensor, buffer) for buffer, tensor in buffers.items()]
        except Exception as error:  # known operations can be put together in ways that no formula describes
            raise_hidden_interrupt(error)
            self.refusal = str(error) if isinstance(error, NotFused) else f"it cannot be checked ({summarise(error)})"
            return
        leaves = {buffer: self.trace.leaves_of(buffer) for buffer in {value.buffer for value in values}}
        self.trace.steps.append(Use([number for _, number in used], passes, leaves))
        self._settled |= buffers.keys()
        self.fused = self.fused.union(*(found.work for found in passes))
        for tensor, number in self._made.items():
            if values[number].buffer in buffers:
                del self._made[tensor]

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in trace.LAYOUT_QUERIES or func in trace.DEVICE_QUERIES:
            return func(*args, **kwargs)
        func = unpatched(func)
        if self.refusal:
            return func(*args, **kwargs)
        if trace.reads_only_a_type(func, args):
            func, args = Tensor.to, (args[0], args[1].device, args[1].dtype)

        tensors = trace.tensors_among((*args, *kwargs.values()))
        if used := [(tensor, number) for tensor in tensors if (number := self._made.get(tensor)) is not None]:
            goes_on = func not in operations.IN_PLACE or used[0][0] is tensors[0]
        else:
            goes_on = operations.starts_a_norm(func) and any(each is args[0] for each in self._norm_inputs if args)
        goes_on = goes_on and operations.is_known(func, args, kwargs) and not torch.is_grad_enabled()
        if goes_on and self._is_recordable((*args, *kwargs.values())):
            return self._record(func, args, kwargs)
        if used and self._norm_inputs:  # a hook must see the norm's own result
            self.refusal = f"its norm, or a hook on it, calls {getattr(func, '__name__', func)}"
        elif used:
            self._settle(used)
        self.refusal = self.refusal or overwriting(func, args, kwargs, self._leaves)
        return func(*args, **kwargs)

    def finish(self) -> None:
        """A tensor that came to nothing was read by code that torch does not show us, and must never be put off."""
        used = {step.results[0].buffer for step in self.trace.sources_of(self._settled)}
        if any(value.buffer not in used and math.prod(value.shape) for value in self.trace.values):
            self.refusal = self.refusal or "it hands its queries or keys to code that Aule cannot follow"
        if not self.fused:
            self.refusal = self.refusal or "its norm is not made of operations that Aule knows"
