"""The node that shows what ran."""

from collections.abc import Iterator
from typing import Any

from comfyui_aule import runs
from comfyui_aule.widgets import CATEGORY


def _upstream(graph: Any, node_id: str) -> Iterator[str]:
    """The nodes that feed this one, nearest first."""
    queue, seen = [node_id], {node_id}
    for current in queue:
        for link in graph.get_node(current)["inputs"].values():
            if isinstance(link, list) and len(link) == 2 and isinstance(link[0], str) and link[0] not in seen:
                seen.add(link[0])
                queue.append(link[0])
                yield link[0]


def _text(graph: Any, node_id: str) -> str:
    kinds = {source: graph.get_node(source)["class_type"] for source in _upstream(graph, node_id)}
    sections = [
        f"{kind} #{source}: {text}"
        for source, kind in reversed(kinds.items())
        if (run := runs.of_this_prompt(source))
        for text in run.texts
    ]
    if sections:
        return "\n\n".join(sections)
    if "AuleAttentionPatch" not in kinds.values():
        return (
            "WARNING: no attention ran on Aule. No Aule Attention Patch leads to this latent: "
            "it is missing, bypassed or muted. Put one between the model and the sampler."
        )
    return (
        "No attention ran in this run. Most likely nothing had changed, so ComfyUI reused the sampler's last result: "
        "change the seed to sample again. If it did sample, check that the patched model reaches the sampler."
    )


class AuleAttentionReport:
    DESCRIPTION = "Shows which back ends ran the attention of the samplers before it, and why any call fell back."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The report as text.",)
    OUTPUT_NODE = True
    FUNCTION = "report"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"latent": ("LATENT", {"tooltip": "The output of the sampler to report on."})},
            "hidden": {"graph": "DYNPROMPT", "node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        # A new NaN equals nothing, so the cache never shows an old report. math.nan would match by identity.
        return float("nan")

    def report(self, latent: Any, graph: Any, node_id: str) -> dict[str, Any]:
        text = _text(graph, node_id)
        if text.startswith("WARNING: "):
            runs.log.warning("Aule: %s", text.removeprefix("WARNING: "))
        return {"ui": {"text": [text]}, "result": (text,)}
