"""A call of a kind that has been watched. While the layer repeats a known trace, its operations are only noted.

Each returns a blank. When the values are first needed, one pass computes them, and the blanks become real. If the
layer leaves the trace, the noted operations run after all, just as it gave them.

A model makes hundreds of these calls in a step, so they must cost the CPU less than the launches that they save.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aule_kernels.core.prologue import NotFused, Stream
from aule_kernels.dispatch import prologue
from aule_kernels.integrations.diffusers.fusion.blank import NOT_PUT_OFF, Blank
from aule_kernels.integrations.diffusers.fusion.recognition import Pass
from aule_kernels.integrations.diffusers.fusion.trace import (
    Function,
    Leaf,
    Made,
    Operation,
    Trace,
    Use,
    Value,
    autocast_on,
    can_be_a_leaf,
    references,
    resolved,
)
from aule_kernels.integrations.diffusers.fusion.writes import overwriting
from aule_kernels.platform import torch_private
from aule_kernels.platform.modes import unpatched

CHANGED = "its operations differ from those of earlier calls"

_NO_MEMORY = torch.empty(0, device="meta")


class Launcher:
    """A pass, planned for the layouts that its trace guarantees."""

    def __init__(self, found: Pass, leaves: Mapping[int, Tensor], out: Tensor) -> None:
        self._run = prologue.planned(
            found.streams(leaves), found.recipes, out.as_strided(found.out_shape, found.out_strides)
        )
        self._starts = [
            [each and (each.leaf, each.of(leaves).data_ptr() - leaves[each.leaf].data_ptr()) for each in windows]
            for windows in found.windows
        ]

    def __call__(self, leaves: Mapping[int, Tensor], out: Tensor) -> None:
        def start_of(number: int, skipped_bytes: int) -> Tensor:
            """A launch reads only a tensor's address, so a view's shape does not matter."""
            leaf = torch.view_as_real(leaves[number]) if leaves[number].is_complex() else leaves[number]
            skipped = skipped_bytes // leaf.element_size()
            return leaf.as_strided((1,), (1,), leaf.storage_offset() + skipped) if skipped else leaf

        self._run([Stream._make([each and start_of(*each) for each in own]) for own in self._starts], out)


class Deferrer:
    """It serves one call at a time, and keeps its blanks for the next, since making one takes as long as a launch."""

    def __init__(self, device: torch.device, traces: Sequence[Trace]) -> None:
        self.device, self._device_type, self.traces = device, device.type, traces
        self._launchers: dict[int, Launcher] = {}  # by the id of a pass
        self._blanks: list[Blank] = []

    def begin(self) -> None:
        self.refusal, self._trace = "", self.traces[0]
        self.fused: set[str] = set()
        self.leaves: dict[int, Tensor] = {}  # those that a blank may still need
        self._done = self._handed_out = 0  # steps, and blanks

    def _new_blank(self) -> Blank:
        blank = _NO_MEMORY.as_subclass(Blank)
        blank.deferrer, blank.like = self, _NO_MEMORY
        return blank

    def _blank(self, like: Tensor, number: int | None) -> Blank:
        if self._handed_out == len(self._blanks):
            self._blanks.append(self._new_blank())
        blank = self._blanks[self._handed_out]
        blank.like, blank.number, blank.place = like, number, self._handed_out
        self._handed_out += 1
        return blank

    def _become(self, blank: Blank, real: Tensor) -> None:
        self._blanks[blank.place] = self._new_blank()
        torch_private.become(blank, real)

    def _live_blanks(self) -> list[Blank]:
        """Those that the layer still holds. The others let go of the norm's input that they may stand for."""
        blanks, live = self._blanks, []
        for index in range(self._handed_out):
            if sys.getrefcount(blanks[index]) > 2:  # the list's, and the argument
                live.append(blanks[index])
            else:
                blanks[index].like = _NO_MEMORY
        return live

    def before_norm(self, rows: Tensor) -> Tensor:
        return self._blank(rows, None) if type(rows) is Tensor and not self.refusal else rows

    def _is_leaf(self, leaf: Leaf, given: Any, seen: dict[int, Tensor]) -> bool:
        if type(given) is Blank and given.number is None:
            given = given.like
        if (known := seen.get(leaf.number, self.leaves.get(leaf.number))) is not None:
            return known is given
        seen[leaf.number] = given
        return (
            isinstance(given, Tensor)
            and can_be_a_leaf(given, self.device)
            and (leaf.number, given.shape, given.stride(), given.dtype, given.data_ptr() & 15) == leaf
        )

    def _are(self, expected: Sequence[Any], given: Sequence[Any], seen: dict[int, Tensor]) -> bool:
        if len(expected) != len(given):
            return False
        for want, got in zip(expected, given):  # noqa: B905
            if want is got:
                continue
            kind = type(want)
            if kind is Made:
                is_same = type(got) is Blank and got.number == want.number and got.deferrer is self
            elif kind is Leaf:
                is_same = self._is_leaf(want, got, seen)
            elif kind is tuple or kind is list:
                is_same = isinstance(got, kind) and self._are(want, got, seen)
            else:
                is_same = type(got) is kind and got == want
            if not is_same:
                return False
        return True

    def _next_step(self, fits: Callable[[Any], bool]) -> Any:
        """In any trace that begins as this call has. That one is its trace from now on."""
        own, done = self._trace, self._done
        for trace in (own, *self.traces):
            if done < len(trace.steps) and fits(trace.steps[done]) and (trace is own or trace.begins_like(own, done)):
                self._trace = trace
                return trace.steps[done]
        return None

    def _repeats(
        self, step: Any, function: Function, args: Sequence[Any], kwargs: dict[str, Any], seen: dict[int, Tensor]
    ) -> bool:
        if type(step) is not Operation:
            return False
        expected, positional, named, autocast = step.call
        seen.clear()
        return (
            expected is function
            and self._are(positional, args, seen)
            and (
                not (named or kwargs)
                or ([*named] == [*kwargs] and self._are([*named.values()], [*kwargs.values()], seen))
            )
            and (step.is_view or (autocast is autocast_on(self._device_type) and not torch.is_grad_enabled()))
        )

    def put_off(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the call returns, if it is the trace's next step."""
        steps = self._trace.steps
        seen: dict[int, Tensor] = {}
        step: Any = steps[self._done] if self._done < len(steps) else None
        if not self._repeats(step, function, args, kwargs, seen):
            step = self._next_step(
                functools.partial(self._repeats, function=function, args=args, kwargs=kwargs, seen=seen)
            )
        if step is None:
            return NOT_PUT_OFF
        self._done += 1
        self.leaves |= seen
        if step.form == "tensor":
            return self._blank(step.results[0].like, step.results[0].number)
        if step.form == "tuple":
            return tuple([self._blank(value.like, value.number) for value in step.results])
        if step.form == "leaf":
            views = function(*resolved(step.call.args, self._leaf), **resolved(step.call.kwargs, self._leaf))
            return tuple(map(self.before_norm, views)) if isinstance(views, tuple) else self.before_norm(views)
        return args[0] if step.form == "argument" else None

    def _leaf(self, leaf: Made | Leaf) -> Tensor:
        return self.leaves[leaf.number]

    def _computed(self, found: Pass, root: Value) -> Tensor:
        memory = torch.empty(math.prod(root.shape), dtype=root.dtype, device=self.device)
        if (launcher := self._launchers.get(id(found))) is None:
            launcher = self._launchers[id(found)] = Launcher(found, self.leaves, memory)
        launcher(self.leaves, memory)
        return memory

    def _run_passes(self, use: Use) -> None:
        values = self._trace.values
        waiting = [(blank, values[blank.number]) for blank in self._live_blanks() if blank.number is not None]
        for found in use.passes:
            memory = self._computed(found, values[found.buffer])
            for blank, value in waiting:
                if value.buffer == found.buffer:
                    view = memory.as_strided(value.shape, value.strides, value.offset)
                    self._become(blank, torch.view_as_complex(view) if value.is_complex else view)
            waiting = [each for each in waiting if each[1].buffer != found.buffer]
            self.leaves = {number: self.leaves[number] for _, value in waiting for number in use.leaves[value.buffer]}
            self.fused |= found.work
        self._done += 1

    def fill(self, blanks: list[Blank]) -> None:
        used = [blank.number for blank in blanks if blank.number is not None]
        for blank in blanks:
            if type(blank) is Blank and blank.number is None:
                self._become(blank, blank.like.detach())
        if not used:
            return
        try:
            if (use := self._next_step(lambda step: type(step) is Use and step.used == used)) is None:
                raise NotFused(CHANGED)
            self._run_passes(use)
        except NotFused as refusal:
            self.give_up(str(refusal))

    def _replay(self) -> None:
        """Run the operations that the remaining blanks stand for, and free each result after its last use."""
        if not (blanks := self._live_blanks()):
            self.leaves = {}
            return
        results: dict[int, Tensor] = {}
        wanted = {blank.number for blank in blanks if blank.number is not None}
        steps = self._trace.sources_of(
            {self._trace.values[number].buffer for number in wanted}, self._done if wanted else 0
        )
        last_uses = {each.number: step for step in steps for each in references(step.call) if isinstance(each, Made)}

        def find(each: Made | Leaf) -> Tensor:
            return results[each.number] if isinstance(each, Made) else self._leaf(each)

        for step in steps:
            function, args, kwargs, autocast = step.call
            with torch.autocast(self._device_type, autocast, enabled=autocast is not None), torch.no_grad():
                made = function(*resolved(args, find), **resolved(kwargs, find))
            if step.form in ("tensor", "tuple"):
                tensors = made if step.form == "tuple" else (made,)
                results |= {value.number: each for value, each in zip(step.results, tensors, strict=True)}
            results = {
                number: each
                for number, each in results.items()
                if number in wanted or last_uses.get(number) is not step
            }
        for blank in blanks:
            self._become(blank, (blank.like if blank.number is None else results[blank.number]).detach())
        self.leaves = {}

    def give_up(self, reason: str) -> None:
        self.refusal = reason
        self._replay()

    def finish(self) -> None:
        """The layer may have kept a blank, as a cache of keys does."""
        if not self.fused:
            self.refusal = self.refusal or CHANGED
        self._replay()


class WriteGuard(TorchFunctionMode):
    """Blanks see only the calls that they take part in. This sees the others, at a few microseconds each."""

    def __init__(self, deferrer: Deferrer) -> None:
        super().__init__()
        self._deferrer = deferrer

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if (leaves := self._deferrer.leaves) and (reason := overwriting(func, args, kwargs, leaves.values())):
            self._deferrer.give_up(reason)
        return unpatched(func)(*args, **kwargs)
