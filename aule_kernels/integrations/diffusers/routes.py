"""Two ways to take over the attention calls that a function makes."""

import functools
import inspect
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aule_kernels.api.sdpa import sdpa
from aule_kernels.core.errors import say_once
from aule_kernels.core.settings import Layer
from aule_kernels.integrations.diffusers import parallel
from aule_kernels.platform.torch_private import stock_sdpa

Function = Callable[..., Any]

ATTENTION_NAMES = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})


def names_used(function: object) -> set[str]:
    def walk(code: types.CodeType) -> set[str]:
        return set(code.co_names).union(*(walk(inner) for inner in code.co_consts if inspect.iscode(inner)))

    return walk(inspect.unwrap(function).__code__) if inspect.isfunction(function) else set()


class _CatchSdpa(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.caught = False

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # The method calls super(), which an older torch cannot compile inside a mode.
        if func is not stock_sdpa and func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self.caught = True
        return sdpa(self.layer, *args, **(kwargs or {}))


def run_watched(name: str, layer: Layer, function: Function, *args: Any, **kwargs: Any) -> Any:
    """The general route: right for any code, but every torch call in it takes a few microseconds more."""
    with _CatchSdpa(layer) as mode:
        result = function(*args, **kwargs)
    if not torch.compiler.is_compiling() and not mode.caught:
        message = "makes no softmax-attention call that can be taken over (slicing and linear attention make none)"
        say_once(logging.WARNING, f"{name} {message}, so it runs as before.")
    return result


def attend_by_token(
    layer: Layer, parallel_config: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> Any:
    """In diffusers' layout, (batch, length, heads, head_dim). `options` are SDPA's."""
    if mask is not None and mask.shape == (query.shape[0], key.shape[1]):
        mask = mask[:, None, None]
    if parallel_config is not None:
        return parallel.attention(layer, parallel_config, query, key, value, mask, *options)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return sdpa(layer, query, key, value, mask, *options).transpose(1, 2)


def _dispatcher(stock: Function, layer: Layer) -> Function:
    """Stands for diffusers' dispatch_attention_fn."""

    def dispatch_attention_fn(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        attention_kwargs: dict[str, Any] | None = None,
        *,
        backend: object = None,
        parallel_config: Any = None,
        **unknown: Any,
    ) -> Any:
        options = (dropout_p, is_causal, scale, enable_gqa)
        if (
            attention_kwargs
            or unknown
            or not (attn_mask is None or isinstance(attn_mask, Tensor))
            or (parallel_config is not None and not parallel.can_run(query, key, value))
        ):
            arguments = (query, key, value, attn_mask, *options, attention_kwargs)
            unknown.update(backend=backend, parallel_config=parallel_config)
            return run_watched("diffusers' attention back end", layer, stock, *arguments, **unknown)
        return attend_by_token(layer, parallel_config, query, key, value, attn_mask, *options)

    return dispatch_attention_fn


class _Functional:
    """torch.nn.functional, with another SDPA."""

    def __init__(self, attention: Function) -> None:
        self.scaled_dot_product_attention = attention

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.nn.functional, name)


class Rebound(NamedTuple):
    call: Function
    home: Mapping[str, Any]  # the original's globals
    copied: tuple[tuple[str, object], ...]  # those that it uses

    def is_current(self) -> bool:
        """False once another library has patched one of them, which the copy would hide."""
        for name, value in self.copied:  # noqa: SIM110 (a generator takes twice as long)
            if self.home[name] is not value:
                return False
        return True


def rebound(
    owner: type, layer: Layer, around: Callable[[Function, int], Function] = lambda attention, _: attention
) -> Rebound | None:
    """The fast route: a processor's own `__call__`, with Aule behind the two names that it calls attention by.

    The copy shares the original's code, so it stays right as diffusers changes. None if the processor is not
    diffusers' own, or could reach attention some other way. `around` may wrap each of the two, and is told which
    dimension holds its tokens.
    """
    call = inspect.getattr_static(owner, "__call__")
    if not inspect.isfunction(call) or hasattr(call, "__wrapped__") or not call.__module__.startswith("diffusers."):
        return None
    names, scope = names_used(call), call.__globals__
    helpers = [scope.get(name) or inspect.getattr_static(owner, name, None) for name in names - ATTENTION_NAMES]
    if not names & ATTENTION_NAMES or names & {"functional", "super"}:
        return None
    if any(names_used(getattr(helper, "__func__", helper)) & ATTENTION_NAMES for helper in helpers):
        return None

    copied = tuple((name, scope[name]) for name in sorted(names & scope.keys()))
    # Without __name__, or torch.compile would look these names up in the real module.
    scope = {name: value for name, value in scope.items() if name != "__name__"}
    if "scaled_dot_product_attention" in names:
        if scope.get("F") is not torch.nn.functional:
            return None
        scope["F"] = _Functional(around(functools.partial(sdpa, layer), 2))
    if "dispatch_attention_fn" in names:
        if "dispatch_attention_fn" not in scope:
            return None
        scope["dispatch_attention_fn"] = around(_dispatcher(scope["dispatch_attention_fn"], layer), 1)
    copy = types.FunctionType(call.__code__, scope, call.__name__, call.__defaults__, call.__closure__)
    copy.__kwdefaults__ = call.__kwdefaults__
    return Rebound(copy, call.__globals__, copied)
