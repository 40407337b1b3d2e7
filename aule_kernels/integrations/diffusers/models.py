"""Switching a model's attention modules to Aule, and back."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from torch import nn

from aule_kernels.core.errors import InputError, UnsupportedError, say_once
from aule_kernels.core.settings import Layer, Role, make_layer, with_role
from aule_kernels.integrations.diffusers import diffusers_private
from aule_kernels.integrations.diffusers.steps import remove_saved_hooks
from aule_kernels.integrations.diffusers.takeover import ATTENTION_NAMES, may_enter_a_mode, names_used, run_watched
from aule_kernels.integrations.diffusers.twins import original_of, twin_of

Target = TypeVar("Target")

_STATE = "_aule"
# In a component's name, or in that of the package that its class is from.
_DENOISERS = re.compile("unet|transformer|controlnet|prior|denoiser")


@dataclasses.dataclass
class _Routed:
    """Kept on a module while its processors go through Aule."""

    layer: Layer
    # The processor that an AuleProcessor displaced. Setting it again undoes that, as with any processor.
    displaced: object = None


class AuleProcessor(nn.Module):
    """For `model.set_attn_processor(AuleProcessor(**settings))`, on any diffusers model.

    Each layer keeps the processor that it had, with the attention inside it on Aule. So do processors that
    are set later, by an IP-Adapter for one. `aule.disable(model)` undoes it.
    """

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self.layer = make_layer(settings)
        try:
            from diffusers.models import attention, attention_processor
        except ImportError as error:
            raise UnsupportedError(f"AuleProcessor needs diffusers, which does not import: {error}") from error
        for owner in (*vars(attention).values(), *vars(attention_processor).values()):
            if isinstance(owner, type) and "set_processor" in vars(owner):
                _expect_aule_processors(owner)
                # In `layer.set_processor(AuleProcessor())`, Python has looked the method up already.
                for layer_class in _with_subclasses(owner):
                    if issubclass(layer_class, nn.Module):
                        _watch_processors(layer_class)

    def __call__(self, attn: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{type(attn).__name__} dropped its own processor before AuleProcessor could wrap it. "
            "Load the model again, and call aule_kernels.enable(model) instead."
        )


def _with_subclasses(owner: type) -> Iterator[type]:
    yield owner
    subclasses: list[type] = type.__subclasses__(owner)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _expect_aule_processors(owner: Any) -> None:
    """diffusers discards the old processor without showing it to the new one, so we must see it first."""
    stock = owner.set_processor
    if getattr(stock, "expects_aule", False):
        return

    @functools.wraps(stock)
    def set_processor(module: nn.Module, processor: object, *args: Any, **kwargs: Any) -> Any:
        if isinstance(processor, AuleProcessor):
            _watch_processors(type(module))
        return stock(module, processor, *args, **kwargs)

    set_processor.expects_aule = True  # type: ignore[attr-defined]
    owner.set_processor = set_processor


def _watch_processors(owner: Any) -> None:
    """Catch every assignment to `processor`: loaders and guiders make them too, some without `set_processor`.

    This changes nothing for a module that has never been given to Aule.
    """
    if getattr(owner.__setattr__, "watches_processors", False):
        return
    own = vars(owner).get("__setattr__")

    def set_attribute(module: Any, name: str, value: Any) -> None:
        if name == "processor":
            value = _incoming(module, value)
        if own is None:
            super(owner, module).__setattr__(name, value)
        else:
            own(module, name, value)

    set_attribute.watches_processors = True  # type: ignore[attr-defined]
    owner.__setattr__ = set_attribute


def _incoming(module: Any, processor: Any) -> Any:
    if isinstance(processor, AuleProcessor):
        if (current := getattr(module, "processor", None) or diffusers_private.default_processor(module)) is None:
            return processor
        vars(module)[_STATE] = _Routed(processor.layer, original_of(current))
        return twin_of(current, processor.layer)
    if (state := vars(module).get(_STATE)) is None or processor is None:
        return processor
    if processor is state.displaced:
        del vars(module)[_STATE]
        return processor
    return twin_of(processor, state.layer)


class _RoutedForward:
    """For a module that calls attention itself, with no processor, as the Wan and Qwen VAEs do."""

    def __init__(self, module: nn.Module, layer: Layer) -> None:
        self.module = module
        self.layer: Layer | None = layer
        self.inner = vars(module).get("forward")  # offloading hooks put theirs here too

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 saved its layers with no role."""
        vars(self).update(state, layer=state["layer"] and with_role(state["layer"]))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, arguments = (self.inner, args) if self.inner else (type(self.module).forward, (self.module, *args))
        if self.layer is None or not may_enter_a_mode(self.module, *args):
            return forward(*arguments, **kwargs)
        return run_watched(type(self.module).__name__, self.layer, forward, *arguments, **kwargs)


def _calls_attention(module: nn.Module) -> bool:
    owners = [owner for owner in type(module).__mro__ if not owner.__module__.startswith(("torch.", "builtins"))]
    return any(names_used(member) & ATTENTION_NAMES for owner in owners for member in vars(owner).values())


def _modules(target: object) -> Iterator[tuple[nn.Module, Role]]:
    if isinstance(target, nn.Module):
        models = {target: not hasattr(type(target), "decode")}
    elif isinstance(components := getattr(target, "components", None), dict):
        models = {
            component: bool(_DENOISERS.search(f"{name} {type(component).__module__.rpartition('.')[0]}"))
            for name, component in components.items()
            if isinstance(component, nn.Module) and not hasattr(component, "config_class")  # not transformers'
        }
    else:
        raise InputError(f"Expected a diffusers pipeline or a torch module, not {type(target).__name__}.")
    for model, is_denoiser in models.items():
        yield from [(module, Role.DENOISER if is_denoiser else Role.OTHER_MODEL) for module in model.modules()]


def enable(target: Target, **settings: object) -> Target:
    """Move a model's attention onto Aule, or that of a pipeline's denoiser, ControlNets and VAE."""
    layer = make_layer(settings)
    disable(target)
    processors: set[int] = set()  # an IP-Adapter's processor is a module too, and comes after its owner
    found = False
    for module, role in _modules(target):
        if callable(processor := getattr(module, "processor", None)):
            _watch_processors(type(module))
            vars(module)[_STATE] = _Routed(with_role(layer, role))
            module.processor = processor  # type: ignore[assignment]
            processors.add(id(processor))
        elif id(module) not in processors and _calls_attention(module):
            vars(module)["forward"] = vars(module)[_STATE] = _RoutedForward(module, with_role(layer, role))
        found |= _STATE in vars(module)
    if not found:
        say_once(logging.WARNING, f"found no attention in {type(target).__name__}, so nothing has changed.")
    return target


def disable(target: Target) -> Target:
    """Undo `enable` or `AuleProcessor`."""
    for module, _ in _modules(target):
        remove_saved_hooks(module)
        if unfused := getattr(module, "original_attn_processors", None):  # which `unfuse_qkv_projections` sets back
            unfused.update({name: original_of(processor) for name, processor in unfused.items()})
        state = vars(module).pop(_STATE, None)
        if isinstance(state, _RoutedForward):
            state.layer = None  # if a later hook has wrapped it, it stays there and does nothing
            if id(vars(module).get("forward")) == id(state):
                del vars(module)["forward"]
                vars(module).update({"forward": state.inner} if state.inner else {})
        elif (processor := getattr(module, "processor", None)) is not original_of(processor):
            module.processor = original_of(processor)
    return target
