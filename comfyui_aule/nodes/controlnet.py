"""The node that moves a ControlNet's attention onto Aule. A ControlNet runs outside its model."""

from typing import Any

from torch import nn

from comfyui_aule import runs
from comfyui_aule.nodes.widgets import PatchNode, last_widgets, make_coverage, settings_widgets
from comfyui_aule.takeover.coverage import Coverage


class _OnAule:
    """Stands in for the network during one call. `get_control` also runs the ControlNets that come before it."""

    def __init__(self, network: nn.Module, coverage: Coverage) -> None:
        self._network, self._coverage = network, coverage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._coverage.entered() as use:
            result = self._network(*args, **kwargs)
        if not use.backends:
            runs.current().warn(f"{self._coverage.owner} did nothing: this ControlNet made no attention calls.")
        return result


def _patched_class(stock: Any, coverage: Coverage) -> type:
    def get_control(control: Any, *args: Any, **kwargs: Any) -> Any:
        network = control.control_model
        control.control_model = _OnAule(network, coverage)
        try:
            return runs.in_its_context(stock.get_control, control, *args, **kwargs)
        finally:
            control.control_model = network

    def copy(control: Any) -> Any:
        """Every Apply ControlNet node copies, and ComfyUI's copies name their class outright."""
        duplicate = stock.copy(control)
        duplicate.__class__ = type(control)
        return duplicate

    return type(stock.__name__, (stock,), {"get_control": get_control, "copy": copy, "aule_stock_class": stock})


class AuleControlNetPatch(PatchNode):
    TITLE = "Aule ControlNet Patch"
    DESCRIPTION = "Runs this ControlNet's attention on Aule's kernels. Put it before Apply ControlNet."
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The same ControlNet, with its attention on Aule.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        control_net = ("CONTROL_NET", {"tooltip": "The ControlNet to patch."})
        return {"required": {"control_net": control_net}, "optional": settings_widgets() | last_widgets()}

    def patch(self, control_net: Any, **settings: Any) -> tuple[Any]:
        coverage = make_coverage(self.TITLE, settings)
        if not hasattr(control_net, "control_model"):
            runs.current().warn(f"{coverage.owner} does nothing: this adapter has no attention. You can remove it.")
            return (control_net,)
        clone = control_net.copy()
        clone.__class__ = _patched_class(getattr(clone, "aule_stock_class", type(clone)), coverage)
        return (clone,)
