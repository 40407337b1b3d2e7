"""The node that races the back ends and the fast modes on the user's own model, and says which to choose."""

from typing import Any

import comfy.model_management
import comfy.utils

import aule_kernels as aule
from comfyui_aule import runs
from comfyui_aule.nodes.measure import TIMED_RUNS, Step, measure_step
from comfyui_aule.nodes.patch import patched
from comfyui_aule.nodes.widgets import CATEGORY, EXACT, TOGGLES, VULKAN_WIDEST, settings_widgets
from comfyui_aule.results import chart
from comfyui_aule.takeover import model as model_patch

MIB = 2**20
MARGIN = 1.03  # a smaller gain is noise
WIDE_VULKAN = f"vulkan {VULKAN_WIDEST}"
# Each row's widgets. The fast modes apply to every step here, since only one is run.
EXACT_ROWS: dict[str, dict[str, Any]] = {
    "auto": {"backend": "auto"},
    "triton": {"backend": "triton"},
    "vulkan": {"backend": "vulkan"},
    WIDE_VULKAN: {"backend": "vulkan", "vulkan_max_head_dim": VULKAN_WIDEST},
    "cpu": {"backend": "cpu"},
    "torch": {"backend": "torch"},
}
FAST_ROWS: dict[str, dict[str, Any]] = {
    "int8": {"backend": "triton", "precision": "int8"},
    "sparse": {"backend": "auto", "sparsity": 0.8},
}


def _why_missing(backend: str, device_type: str, available: dict[str, dict[str, Any]]) -> str | None:
    if {"triton": "cuda", "cpu": "cpu"}.get(backend, device_type) != device_type:
        return f"the {backend} back end cannot run a model on {device_type}"
    return available.get(backend, {}).get("reason")


def _why_idle(name: str, report: Any) -> str | None:
    """Its time would be some other row's."""
    if name in FAST_ROWS:
        ran = any(f"+{name}" in kernel for kernel in report.kernels)
    else:
        ran = EXACT_ROWS[name]["backend"] in report.calls or (name == "auto" and bool(report.calls))
    reasons = sorted(report.fallbacks, key=lambda reason: not reason.startswith(name.split()[0]))
    return None if ran else f"it took no calls ({reasons[0] if reasons else 'the patch does not reach this model'})"


def _error(step: Step, stock: Step) -> float:
    return float((step.output - stock.output).norm() / stock.output.norm())


def verdict(steps: dict[str, Step]) -> str:
    def widgets(row: dict[str, Any]) -> str:
        return ", ".join(f"{name} = {value}" for name, value in row.items())

    def gain(name: str) -> str:
        return f"{steps['stock'].seconds / steps[name].seconds:.2f}x"

    best = "stock"
    for name in EXACT_ROWS:  # a later row must win clearly, so that the defaults take a tie
        if name in steps and steps[name].seconds * MARGIN < steps[best].seconds:
            best = name
    if best == "stock":
        lines = ["Verdict: no exact setting is clearly faster than stock for this model and size."]
    else:
        lines = [
            f"Verdict: on Aule Attention Patch, choose {widgets(EXACT_ROWS[best])}. A step is {gain(best)} as fast."
        ]
    for name, row in FAST_ROWS.items():
        if name in steps and steps[name].seconds * MARGIN < steps[best].seconds:
            error = _error(steps[name], steps["stock"])
            lines += [f"If an error of {error:.1%} in a step is acceptable, {widgets(row)} gives {gain(name)}."]
    return "\n".join(lines)


def _present(steps: dict[str, Step], notes: dict[str, str]) -> tuple[str, Any]:
    stock = steps["stock"]
    seconds, errors = [step.seconds for step in steps.values()], [_error(step, stock) for step in steps.values()]
    panels = [chart.Panel("Time per step", seconds, [f"{s * 1e3:.1f} ms ({stock.seconds / s:.2f}x)" for s in seconds])]
    if peaks := [step.peak_bytes for step in steps.values() if step.peak_bytes is not None]:
        panels += [chart.Panel("Peak memory", peaks, [f"{peak / MIB:.0f} MiB" for peak in peaks])]
    panels += [chart.Panel("Error against stock", errors, [f"{error:.1e}" for error in errors])]
    rows = [("", *(panel.title for panel in panels), "Calls per step")]
    rows += [(name, *(panel.labels[i] for panel in panels), notes.get(name, "")) for i, name in enumerate(steps)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"No {name} row: {note}." for name, note in notes.items() if name not in steps]
    return "\n".join([*lines, "", verdict(steps)]), chart.draw(list(steps), panels)


class AuleAttentionCompare:
    TITLE = "Aule Attention Compare"
    DESCRIPTION = "Runs a step of your model with stock attention and with each of Aule's, and says which to choose."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("IMAGE", "STRING")
    RETURN_NAMES = ("chart", "table")
    OUTPUT_TOOLTIPS = ("The results as a chart. Connect a Preview Image node.", "The results as text.")
    OUTPUT_NODE = True
    FUNCTION = "compare"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The model to measure. What its patch switches off stays off."}),
                "conditioning": ("CONDITIONING", {"tooltip": "Any prompt for this model."}),
                "latent": ("LATENT", {"tooltip": "A latent of the size that you work at."}),
            },
            "optional": {name: settings_widgets()[name] for name in ("vulkan_max_head_dim", "vulkan_device")},
        }

    def compare(self, model: Any, conditioning: Any, latent: dict[str, Any], **settings: Any) -> dict[str, Any]:
        if patch := model_patch.patch_of(model):
            settings |= {name: patch.widgets[name] for name in TOGGLES if name in patch.widgets}
        with aule.configure(**settings):
            available = aule.get_backend_info()
        rows, runs_each = EXACT_ROWS | FAST_ROWS, 1 + TIMED_RUNS
        bar = comfy.utils.ProgressBar((1 + len(rows)) * runs_each)

        def progress() -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update(1)

        model_patch.remove_from(stock := model.clone())
        steps = {"stock": measure_step(stock, conditioning, latent, progress)}
        notes: dict[str, str] = {}
        is_vulkan_limited = False
        for name, row in rows.items():
            if name == WIDE_VULKAN and not is_vulkan_limited:
                continue
            if missing := _why_missing(row["backend"], model.load_device.type, available):
                notes[name] = missing
                continue
            widgets = EXACT | {"approximate_start": 0} | settings | row
            try:
                with aule.record() as report:
                    step = measure_step(
                        patched(stock, self.TITLE, widgets, measures=False), conditioning, latent, progress
                    )
            except comfy.model_management.OOM_EXCEPTION as error:
                if "memory" not in str(error).lower():
                    raise
                notes[name] = "it ran out of memory"
                continue
            is_vulkan_limited = aule.Cause.ABOVE_VULKAN_LIMIT in map(aule.Cause.of, report.fallbacks)
            idle = _why_idle(name, report)
            notes[name] = idle or ", ".join(f"{ran} {count // runs_each}" for ran, count in report.calls.items())
            steps |= {} if idle else {name: step}
        table, image = _present(steps, notes)
        runs.current().table = table
        return {"ui": {"text": [table]}, "result": (image, table)}
