"""QK-norm and RoPE in one pass, for any layer whose torch operations amount to those.

The layer's own code runs once for each call. The first call of a kind is watched from its norms on (`watching`). Its
trace is turned into formulas (`interpreter`), which are recognised as a pass of the prologue kernel (`recognition`)
and checked. Later calls put those operations off, and run the pass in their place (`deferring`).
"""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from aule_kernels.core.scope import count_fusion, current_scope
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch import prologue
from aule_kernels.dispatch.hot_path import is_capturing, keep
from aule_kernels.integrations.diffusers.fusion.deferring import CHANGED, Deferrer, WriteGuard
from aule_kernels.integrations.diffusers.fusion.trace import Function, Trace
from aule_kernels.integrations.diffusers.fusion.watching import Watcher
from aule_kernels.platform import torch_private

Follower = Watcher | Deferrer

MAX_TRACES = 8  # of one kind of call
# Such names only say where to start looking.
_QK_NORM = re.compile(r"(?=.*norm)(.*_)?(q|k|query|key)(_.*)?")


@dataclasses.dataclass
class _Wait:
    """A refusal is not for good: the layer is watched again, after more calls each time."""

    reason: str
    refusals: int = 0
    calls_left: int = 0


@dataclasses.dataclass
class _Kind:
    """What is known of the calls that have the same code and the same shapes."""

    traces: list[Trace] = dataclasses.field(default_factory=list)
    idle: list[Deferrer] = dataclasses.field(default_factory=list)
    waits: dict[int | None, _Wait] = dataclasses.field(default_factory=dict)  # by a layer's id, or None for all

    def waiter(self, attn: nn.Module) -> int | None:
        return id(attn) if self.traces else None

    def deferrer(self, device: torch.device) -> Deferrer:
        try:
            deferrer = self.idle.pop()
        except IndexError:
            deferrer = Deferrer(device, self.traces)
        deferrer.begin()
        return deferrer

    def learn(self, follower: Follower, attn: nn.Module) -> None:
        waiter = self.waiter(attn)
        if isinstance(follower, Watcher) and not follower.refusal:
            steps = len(follower.trace.steps) + 1
            if any(known.begins_like(follower.trace, steps) for known in self.traces):
                self._refuse(waiter, CHANGED, 1)  # it left a trace that it keeps to when watched
                return
            self.traces, self.idle = [follower.trace, *self.traces][:MAX_TRACES], []
            self.waits = {each: wait for each, wait in self.waits.items() if wait.refusals and each != waiter}
        elif follower.refusal:
            self._refuse(waiter, follower.refusal, int(follower.refusal != CHANGED))
        if isinstance(follower, Deferrer) and follower.traces is self.traces:
            self.idle.append(follower)

    def _refuse(self, waiter: int | None, reason: str, weight: int) -> None:
        refusals = self.waits.get(waiter, _Wait(reason)).refusals + weight
        self.waits[waiter] = _Wait(reason, refusals, max(4**refusals - 4, 0))


_kinds: dict[Hashable, _Kind] = {}


@functools.lru_cache(256)
def _norm_names(children: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(_QK_NORM.fullmatch, children))


def _shapes(given: Any) -> Hashable:
    if isinstance(given, Tensor):
        return given.shape, given.stride(), given.dtype
    return tuple(map(_shapes, given)) if isinstance(given, (tuple, list)) else given is None


def _hook(norms: Sequence[nn.Module], follower: Follower) -> Iterator[RemovableHandle]:
    thread = threading.get_ident()

    def is_ours() -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == thread

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (
            (follower.before_norm(args[0]), *args[1:]) if is_ours() and args and isinstance(args[0], Tensor) else None
        )

    for norm in norms:
        yield norm.register_forward_pre_hook(before)
        if isinstance(follower, Watcher):
            yield norm.register_forward_hook(lambda *_: follower.after_norm() if is_ours() else None)


def _device_of(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
    return next((each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)


def norms_to_fuse(layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> list[nn.Module]:
    """Empty unless this call of a processor may be fused."""
    children = torch_private.children(args[0]) if args and isinstance(args[0], nn.Module) else {}
    if not (names := _norm_names(tuple(children))) or (device := _device_of(args, kwargs)) is None:
        return []
    is_eager = torch_private.CAN_BECOME and not torch_private.may_compile_callees()
    if not (is_eager and prologue.may_fuse(device, current_scope().settings(layer))):
        return []
    return [norm for name in names if (norm := children[name]) is not None]


def _follower(kind: _Kind, attn: nn.Module, device: torch.device) -> Follower | str:
    """Or the reason that this call gets none."""
    wait = kind.waits.get(kind.waiter(attn))
    if wait is None and kind.traces:
        return kind.deferrer(device)
    if wait and wait.calls_left:
        wait.calls_left -= 1
        return wait.reason
    if is_capturing(device):
        return "its first-use check cannot run in a capture"
    return "a part of it is compiled" if any(map(torch_private.is_compiled, attn.modules())) else Watcher(device)


def _kind_of(
    code: Hashable, norms: list[nn.Module], device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]
) -> _Kind:
    """Blanks must not reach code that has not been watched, which might read them without asking torch."""
    own_code = [
        (type(norm).forward, "forward" in vars(norm), torch_private.may_have_forward_hooks(norm)) for norm in norms
    ]
    compiled = [
        child is not None and torch_private.is_compiled(child) for child in torch_private.children(args[0]).values()
    ]
    key = (
        code,
        *own_code,
        *compiled,
        device,
        torch.is_autocast_enabled(device.type),
        *kwargs,
        _shapes((*args, *kwargs.values())),
    )
    return _kinds.get(key) or keep(_kinds, key, _Kind())


def run_fused(
    process: Function,
    code: Hashable,
    is_stock: bool,
    norms: list[nn.Module],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`process(*args, **kwargs)` is a processor's call. `code` changes whenever the functions that it names do.

    diffusers' own processors do not begin to overwrite their inputs after their first call, so they need no guard.
    """
    attn, device = args[0], _device_of(args, kwargs)
    assert device is not None
    kind = _kind_of(code, norms, device, args, kwargs)
    if isinstance(follower := _follower(kind, attn, device), str):
        count_fusion("", follower)
        return process(*args, **kwargs)
    mode = follower if isinstance(follower, Watcher) else contextlib.nullcontext() if is_stock else WriteGuard(follower)
    handles: list[RemovableHandle] = []
    try:
        handles += _hook(norms, follower)
        with mode:
            result = process(*args, **kwargs)
    finally:
        for handle in handles:
            handle.remove()
    follower.finish()
    count_fusion("" if follower.refusal else " and ".join(sorted(follower.fused)), follower.refusal)
    kind.learn(follower, attn)
    return result
