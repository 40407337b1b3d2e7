"""QK-norm and RoPE in one pass, with diffusers' own processor still doing the rest.

The processor runs with no rotary tables, on a layer whose norms only note what they were given. At its attention call,
one pass does all that was put off. So the order of the streams and the place of each norm come from the processor's
own code, and `families.py` needs to describe only the tables.
"""

import contextvars
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from aule_kernels.core.errors import raise_if_blameless, summarise
from aule_kernels.core.prologue import NotFused, are_alike
from aule_kernels.core.scope import count_fusion, current_scope
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch import prologue
from aule_kernels.dispatch.routes import is_capturing
from aule_kernels.integrations.diffusers.fusion import families
from aule_kernels.integrations.diffusers.fusion.deferred import DeferringLayer, finish
from aule_kernels.integrations.diffusers.routes import Function, rebound

# Takes an attention call: the function that it was for, the dimension of its tokens, and then its arguments.
Handler = Callable[..., Any]

_handler: contextvars.ContextVar[Handler] = contextvars.ContextVar("aule_attention_handler")
# For each layer and kind of call that has been compared: why it is not fused, or "".
_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, str]] = weakref.WeakKeyDictionary()


def _intercepted(attention: Function, token_dim: int) -> Function:
    return lambda *args, **kwargs: _handler.get()(attention, token_dim, *args, **kwargs)


def _attend(attention: Function, token_dim: int, *args: Any, **kwargs: Any) -> Any:
    return attention(*args, **kwargs)


def _are_same(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, (tuple, list)):
        return isinstance(ours, (tuple, list)) and len(ours) == len(theirs) and all(map(_are_same, ours, theirs))
    if isinstance(theirs, Tensor):
        return isinstance(ours, Tensor) and are_alike(ours, theirs)
    return ours is theirs or (not isinstance(ours, Tensor) and bool(ours == theirs))


def _dtypes(result: Any) -> list[Any]:
    return [getattr(each, "dtype", None) for each in (result if isinstance(result, tuple) else (result,))]


class Fusion:
    """For one class of processor, under one layer of settings."""

    def __init__(self, owner: type, family: families.Family, layer: Layer) -> None:
        self._owner, self._family, self._layer, self._stock = owner, family, layer, owner.__call__
        self._names = list(inspect.signature(self._stock).parameters)[1:]
        self._code = rebound(owner, layer, _intercepted)

    @classmethod
    def of(cls, owner: type, layer: Layer) -> "Fusion | None":
        family = families.family_of(owner)
        return cls(owner, family, layer) if family else None

    def _run(self, processor: Any, given: dict[str, Any], handler: Handler) -> Any:
        assert self._code is not None
        token = _handler.set(handler)
        try:
            return self._code.call(processor, **given)
        finally:
            _handler.reset(token)

    def _run_fused(self, processor: Any, given: dict[str, Any], layer: DeferringLayer, attend: Handler) -> Any:
        argument = self._family.argument
        rotary = given.get(argument)

        def handler(attention: Function, token_dim: int, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            query, key = (finish(each, token_dim, self._family, rotary) for each in (query, key))
            return attend(attention, token_dim, query, key, *args, **kwargs)

        changes = {"attn": layer} if rotary is None else {"attn": layer, argument: None}
        return self._run(processor, given | changes, handler)

    def _verdict(self, processor: Any, given: dict[str, Any], layer: DeferringLayer) -> str:
        """Compare what reaches attention, and what comes of its result. Its own queries stand in for that result."""
        theirs: list[Any] = []
        ours: list[Any] = []

        def noting(calls: list[Any]) -> Handler:
            def handler(
                _: Function, __: int, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
            ) -> Any:
                calls.append((query, key, value, *args, *kwargs.values()))
                return theirs[len(calls) - 1][0].to(value.dtype)

            return handler

        want = self._run(processor, given, noting(theirs))
        try:
            got = self._run_fused(processor, given, layer, noting(ours))
        except NotFused as refusal:
            return str(refusal)
        except Exception as error:
            raise_if_blameless(error)
            return f"its processor does more with queries or keys than Aule knows ({summarise(error)})"
        is_same = _are_same(ours, theirs) and _are_same(got, want) and _dtypes(got) == _dtypes(want)
        return "" if is_same else "the result differed from its own processor's at first use"

    def _require_fit(self, processor: Any, given: dict[str, Any], layer: DeferringLayer) -> None:
        if self._code is None or self._owner.__call__ is not self._stock or not self._code.is_current():
            raise NotFused("its processor has been replaced or patched")
        families.require_stock_rotation(self._code.call)
        states = given["hidden_states"]
        autocast = torch.is_autocast_enabled(states.device.type)
        kind = (
            self._owner,
            states.dtype,
            states.device,
            autocast,
            *(name for name in given if given[name] is not None),
        )
        verdicts = _verdicts.setdefault(given["attn"], {})
        if kind not in verdicts:
            if is_capturing(states.device):
                raise NotFused("its first-use comparison cannot run in a capture")
            verdicts[kind] = self._verdict(processor, given, layer)
        if verdicts[kind]:
            raise NotFused(verdicts[kind])

    def attempt(self, processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The processor's result, or None if this call is not fused."""
        given = dict(zip(self._names, args, strict=False), **kwargs)
        states = given.get("hidden_states")
        if "attn" not in given or not isinstance(states, Tensor):
            return None
        if not prologue.may_fuse(states.device, current_scope().settings(self._layer)):
            return None
        try:
            layer = DeferringLayer(given["attn"])
            has_rope = given.get(self._family.argument) is not None
            if not (fused := " and ".join(["QK-norm"] * layer.has_norms + ["RoPE"] * has_rope)):
                return None
            self._require_fit(processor, given, layer)
            result = self._run_fused(processor, given, layer, _attend)
        except NotFused as refusal:
            count_fusion("", str(refusal))
            return None
        count_fusion(fused, "")
        return result
