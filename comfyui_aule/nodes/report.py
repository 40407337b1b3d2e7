"""The node that shows what ran."""

from typing import Any

from comfyui_aule import comfyui_private, runs
from comfyui_aule.nodes.widgets import CATEGORY
from comfyui_aule.results import texts


class AuleAttentionReport:
    TITLE = "Aule Attention Report"
    DESCRIPTION = "Shows which back ends ran this workflow's attention, and why any call fell back or went round Aule."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The report as text, up to the moment that this node runs.",)
    OUTPUT_NODE = True
    FUNCTION = "report"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        images = "Connect the decoded pictures if the text output should cover VAE Decode. The canvas always does."
        return {
            "required": {"latent": ("LATENT", {"tooltip": "The output of the last sampler."})},
            "optional": {"images": ("IMAGE", {"tooltip": images})},
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        # A new NaN equals nothing, so the cache never shows an old report. math.nan would match by identity.
        return float("nan")

    def report(self, latent: Any, node_id: str, images: Any = None) -> dict[str, Any]:
        prompt = next(comfyui_private.prompts(), None)
        if prompt is None or prompt.id != runs.current().prompt_id:
            text = "WARNING: this ComfyUI does not show Aule its runs. The console says what ran."
        else:
            text = texts.report(prompt, [node_id])
        if text.startswith("WARNING: "):
            runs.log.warning("Aule: %s", text.splitlines()[0].removeprefix("WARNING: "))
        return {"ui": {"text": [text]}, "result": (text,)}
