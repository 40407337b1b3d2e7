"""The node that races the back ends on the user's own model."""

from typing import Any

import comfy.model_management
import comfy.utils

import aule_kernels as aule
from comfyui_aule import chart
from comfyui_aule.measure import TIMED_RUNS, Step, measure_step
from comfyui_aule.patch import patched, unpatched
from comfyui_aule.widgets import CATEGORY, settings_widgets

MIB = 2**20


def _usable(device_type: str) -> list[str]:
    needs = {"triton": "cuda", "cpu": "cpu"}
    return [name for name in aule.get_available_backends() if needs.get(name, device_type) == device_type]


def _present(steps: dict[str, Step], notes: dict[str, str]) -> tuple[str, Any]:
    stock = steps["stock"]
    errors = [float((step.output - stock.output).norm() / stock.output.norm()) for step in steps.values()]
    panels = [
        chart.Panel(
            "Time per step",
            [step.seconds for step in steps.values()],
            [f"{step.seconds * 1e3:.1f} ms ({stock.seconds / step.seconds:.2f}x)" for step in steps.values()],
        ),
        chart.Panel(
            "Peak memory",
            [step.peak_bytes for step in steps.values()],
            [f"{step.peak_bytes / MIB:.0f} MiB" for step in steps.values()],
        ),
        chart.Panel("Error against stock", errors, [f"{error:.1e}" for error in errors]),
    ]
    rows = [("", *(panel.title for panel in panels), "Calls per step")]
    rows += [(name, *(panel.labels[i] for panel in panels), notes.get(name, "")) for i, name in enumerate(steps)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name}: {note}" for name, note in notes.items() if name not in steps]
    return "\n".join(lines), chart.draw(list(steps), panels)


class AuleAttentionCompare:
    DESCRIPTION = "Runs a step of your model with stock attention and with each back end: time, memory and error."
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
                "model": ("MODEL", {"tooltip": "The model to measure, patched or not."}),
                "conditioning": ("CONDITIONING", {"tooltip": "Any prompt for this model."}),
                "latent": ("LATENT", {"tooltip": "A latent of the size that you work at."}),
            },
            "optional": {name: settings_widgets()[name] for name in ("vulkan_max_head_dim", "vulkan_device")},
        }

    def compare(self, model: Any, conditioning: Any, latent: dict[str, Any], **settings: Any) -> dict[str, Any]:
        with aule.configure(**settings):
            backends = _usable(model.load_device.type)
        runs_each = 1 + TIMED_RUNS
        bar = comfy.utils.ProgressBar((1 + len(backends)) * runs_each)

        def progress() -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update(1)

        stock = unpatched(model)
        steps: dict[str, Step] = {}
        notes: dict[str, str] = {}
        steps["stock"] = measure_step(stock, conditioning, latent, progress)
        for name in backends:
            try:
                with aule.record() as report:
                    step = measure_step(patched(stock, {"backend": name, **settings}), conditioning, latent, progress)
            except comfy.model_management.OOM_EXCEPTION as error:
                if "memory" not in str(error).lower():
                    raise
                notes[name] = "ran out of memory."
                continue
            if name in report.calls:
                steps[name] = step
                notes[name] = ", ".join(f"{ran} {count // runs_each}" for ran, count in report.calls.items())
            else:  # its time would be some other back end's
                notes[name] = f"took no calls ({next(iter(report.fallbacks), 'the patch does not reach this model')})."
        table, image = _present(steps, notes)
        return {"ui": {"text": [table]}, "result": (image, table)}
