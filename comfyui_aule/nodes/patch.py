"""The node that moves a model's attention onto Aule."""

from typing import Any

from comfyui_aule import runs
from comfyui_aule.nodes.widgets import (
    PatchNode,
    approximation_widgets,
    last_widgets,
    make_coverage,
    max_error_widget,
    settings_widgets,
)
from comfyui_aule.takeover.model import ModelPatch


def patched(model: Any, title: str, widgets: dict[str, Any], measures: bool = True) -> Any:
    clone = model.clone()
    ModelPatch(make_coverage(title, widgets), widgets, measures).add_to(clone)
    return clone


def _has_preferred_attention(model: Any) -> bool:
    """Newer checkpoints can ask for an int8 or sparse attention of their own, which any override suppresses."""
    return any(getattr(getattr(layer, "comfy_attention", None), "function", None) for layer in model.model.modules())


class AuleAttentionPatch(PatchNode):
    TITLE = "Aule Attention Patch"
    DESCRIPTION = "Runs this model's attention on Aule's kernels. Only the model that comes out is changed."
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, with its attention on Aule. Connect it to the sampler.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        model = ("MODEL", {"tooltip": "The model to speed up."})
        return {
            "required": {"model": model},
            "optional": settings_widgets() | approximation_widgets() | last_widgets() | max_error_widget(),
        }

    def patch(self, model: Any, **settings: Any) -> tuple[Any]:
        if _has_preferred_attention(model):
            runs.current().warn(
                f"This checkpoint asks for an approximate attention of its own. {self.TITLE} replaces that with "
                "exact attention, which may be slower. Aule Attention Compare shows which is faster."
            )
        return (patched(model, self.TITLE, settings),)
