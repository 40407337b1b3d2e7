"""Two ways to take over the attention calls that a function makes."""

import dis
import functools
import inspect
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aule_kernels.api.sdpa import has_subclass, sdpa
from aule_kernels.core.errors import say_once
from aule_kernels.core.settings import Layer
from aule_kernels.integrations.diffusers import parallel
from aule_kernels.integrations.diffusers.fusion.blank import as_one_operation
from aule_kernels.platform.modes import unpatched
from aule_kernels.platform.torch_private import is_compiled, may_compile_callees, stock_sdpa

Function = Callable[..., Any]

ATTENTION_NAMES = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})

_sdpa_as_one = as_one_operation(sdpa)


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
            return (func if torch.compiler.is_compiling() else unpatched(func))(*args, **(kwargs or {}))
        self.caught = True
        return (sdpa if torch.compiler.is_compiling() else _sdpa_as_one)(self.layer, *args, **(kwargs or {}))


def may_enter_a_mode(*given: Any) -> bool:
    """torch's compiler recurses without end if it meets a tensor subclass, such as a GGUF weight, under a mode."""
    modules = [each for each in given if isinstance(each, nn.Module)]
    parts = (part for module in modules for part in module.modules())
    if not (torch.compiler.is_compiling() or may_compile_callees() or any(map(is_compiled, parts))):
        return True
    return not (has_subclass(*given) or any(has_subclass(*each.parameters(), *each.buffers()) for each in modules))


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


class _Namespace:
    """A module of torch's, with some names replaced."""

    def __init__(self, module: types.ModuleType, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Rebound(NamedTuple):
    call: Function
    copied: tuple[tuple[Mapping[str, Any], str, object], ...]  # the globals that it uses, each after its home
    is_complete: bool  # it can reach attention in no other way

    def is_current(self) -> bool:
        """False once another library has patched one of them, which the copy would hide."""
        for home, name, value in self.copied:  # noqa: SIM110 (a generator takes twice as long)
            if home[name] is not value:
                return False
        return True


class _Rebinder:
    def __init__(self, layer: Layer, around: Callable[[Function], Function]) -> None:
        self._layer, self._around = layer, around
        self._sdpa = around(functools.partial(sdpa, layer))
        self._functional = _Namespace(nn.functional, scaled_dot_product_attention=self._sdpa)
        self.copied: list[tuple[Mapping[str, Any], str, object]] = []
        self.is_complete = True

    def _global(self, name: str, value: Any, names: set[str], callers: tuple[Function, ...]) -> Any:
        calls_sdpa = "scaled_dot_product_attention" in names
        if name == "dispatch_attention_fn":
            return self._around(_dispatcher(value, self._layer))
        if value is stock_sdpa:
            return self._sdpa
        if value is nn.functional and calls_sdpa:
            return self._functional
        if value is torch and calls_sdpa and "functional" in names:
            return _Namespace(torch, nn=_Namespace(nn, functional=self._functional))
        return self.copy(value, callers) if names_used(value) & ATTENTION_NAMES and value not in callers else value

    def copy(self, function: Any, callers: tuple[Function, ...] = ()) -> Function:
        names, home = names_used(function), function.__globals__
        # A copy would write to its own globals.
        if hasattr(function, "__wrapped__") or any(
            each.opname == "STORE_GLOBAL" for each in dis.get_instructions(function)
        ):
            self.is_complete = False
            return function  # type: ignore[no-any-return]
        used = {name: home[name] for name in sorted(names & home.keys())}
        self.copied += [(home, name, value) for name, value in used.items()]
        self.is_complete &= function.__module__.startswith("diffusers.") and not names & {"functional", "super"}
        self.is_complete &= ("dispatch_attention_fn" in used) == ("dispatch_attention_fn" in names)
        self.is_complete &= "scaled_dot_product_attention" not in names or used.get("F") is nn.functional
        # Without __name__, or torch.compile would look these names up in the real module.
        scope = {name: value for name, value in home.items() if name != "__name__"}
        scope |= {name: self._global(name, value, names, (*callers, function)) for name, value in used.items()}
        copy = types.FunctionType(
            function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


def rebound(
    owner: type, layer: Layer, around: Callable[[Function], Function] = lambda attention: attention
) -> Rebound | None:
    """The fast route: a processor's own `__call__`, with Aule behind the names that it calls attention by.

    The copy shares the original's code, so it stays right as diffusers changes. `around` may wrap the attention.
    """
    call = inspect.getattr_static(owner, "__call__")
    if not inspect.isfunction(call):
        return None
    rebinder, names = _Rebinder(layer, around), names_used(call)
    copy, methods = rebinder.copy(call), [inspect.getattr_static(owner, name, None) for name in names]
    in_methods = any(names_used(getattr(method, "__func__", method)) & ATTENTION_NAMES for method in methods)
    calls_attention = any(name in ATTENTION_NAMES for _, name, _ in rebinder.copied) or bool(names & ATTENTION_NAMES)
    return Rebound(copy, tuple(rebinder.copied), rebinder.is_complete and calls_attention and not in_methods)
