"""The node that moves a ControlNet's attention onto Aule. ComfyUI does not pass it the model's attention hook."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

import aule_kernels as aule
from comfyui_aule import runs
from comfyui_aule.override import KEY, Override
from comfyui_aule.widgets import CATEGORY, last_widgets, make_host, settings_widgets

_OPTIONS = "transformer_options"


def _options_position(block: type[nn.Module]) -> int | None:
    """Where a block's forward takes the options, or None if it does not."""
    names = list(inspect.signature(block.forward).parameters)[1:]
    if _OPTIONS in names:
        return names.index(_OPTIONS)
    return 2**31 if block.__name__ == "JointBlock" else None  # SD3's takes them through **kwargs


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that take the options. They pass them down themselves."""
    for child in module.children():
        yield from _blocks(child) if _options_position(type(child)) is None else (child,)


class _OnAule:
    """Stands in for the network during one call. Its layers are shared with the unpatched ControlNet."""

    def __init__(self, network: nn.Module, host: aule.Host, override: Override) -> None:
        self._network, self._host, self._override = network, host, override

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def _add_override(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = _options_position(type(block))
        if position is not None and position < len(args):
            return (*args[:position], {**(args[position] or {}), KEY: self._override}, *args[position + 1 :]), kwargs
        return args, {**kwargs, _OPTIONS: {**(kwargs.get(_OPTIONS) or {}), KEY: self._override}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._host.running(), contextlib.ExitStack() as hooks:
            for block in _blocks(self._network):
                hooks.enter_context(block.register_forward_pre_hook(self._add_override, with_kwargs=True))
            result = self._network(*args, **kwargs)
        if not self._override.reached:
            self._override.reached = True  # say it once
            runs.log.warning("Aule: this ControlNet sent no attention calls, so Aule ControlNet Patch does nothing.")
        return result


def _patched_class(stock: Any, host: aule.Host) -> type:
    override = Override()

    def get_control(control: Any, *args: Any, **kwargs: Any) -> Any:
        network = control.control_model
        control.control_model = _OnAule(network, host, override)
        try:
            return stock.get_control(control, *args, **kwargs)
        finally:
            control.control_model = network

    def copy(control: Any) -> Any:
        """Every Apply ControlNet node copies, and ComfyUI's copies name their class outright."""
        duplicate = stock.copy(control)
        duplicate.__class__ = type(control)
        return duplicate

    return type(stock.__name__, (stock,), {"get_control": get_control, "copy": copy})


class AuleControlNetPatch:
    DESCRIPTION = "Runs this ControlNet's attention on Aule's kernels. Put it before Apply ControlNet."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The same ControlNet, with its attention on Aule.",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        control_net = ("CONTROL_NET", {"tooltip": "The ControlNet to patch."})
        return {"required": {"control_net": control_net}, "optional": settings_widgets() | last_widgets()}

    def patch(self, control_net: Any, **settings: Any) -> tuple[Any]:
        host = make_host(settings)
        if not hasattr(control_net, "control_model"):
            runs.log.warning("Aule: this adapter has no attention to patch, so Aule ControlNet Patch does nothing.")
            return (control_net,)
        clone = control_net.copy()
        stock = getattr(clone, "aule_stock_class", type(clone))
        clone.__class__ = _patched_class(stock, host)
        type(clone).aule_stock_class = stock
        return (clone,)
