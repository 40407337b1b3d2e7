"""The settings as widgets. Saved workflows hold their values by position: add new ones last."""

from typing import Any

import comfy.model_management

import aule_kernels as aule
from comfyui_aule import runs
from comfyui_aule.takeover.coverage import Coverage

CATEGORY = "Aule"
TOGGLES = ("triton", "vulkan", "cpu", "triton_hopper", "vulkan_matrix", "fp16_sums")
EXACT: dict[str, Any] = {"precision": "exact", "sparsity": 0, "max_error": 0}  # whatever the environment says
VULKAN_WIDEST = 512  # of the heads that a shader takes

_TOOLTIPS = {
    "backend": "Which back end to try first. auto suits nearly everyone.",
    "fallback": "When the chosen back end cannot take a call, use the next one. Off, stop with the reason instead.",
    "triton": "Allow the Triton kernels (NVIDIA RTX 30 and later, Radeon RX 7000 and later). Turn off if they crash.",
    "vulkan": "Allow the Vulkan shaders (AMD, Intel, Apple and NVIDIA). Turn off if they crash.",
    "cpu": "Allow the NumPy kernel, for models that run on the CPU.",
    "triton_hopper": "Allow the kernel for H100 and H200 cards. Off, Triton uses its portable kernel.",
    "vulkan_matrix": "Allow the Vulkan shader for matrix units. Off, Vulkan uses its plain shader.",
    "vulkan_max_head_dim": "Wider attention heads go to the next back end. Flux and Wan need 128 to run on Vulkan.",
    "vulkan_device": "The Vulkan GPU to use: its number, or part of its name. Leave empty for the best one.",
}


def settings_widgets() -> dict[str, tuple[Any, dict[str, Any]]]:
    defaults = aule.Settings()
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "backend": (["auto", "triton", "vulkan", "cpu", "torch"], {}),
        "vulkan_max_head_dim": ("INT", {"min": 0, "max": VULKAN_WIDEST, "step": 8}),
        "vulkan_device": ("STRING", {}),
    }
    widgets = {}
    for name, tooltip in _TOOLTIPS.items():
        kind, limits = kinds.get(name, ("BOOLEAN", {}))
        widgets[name] = (kind, {"default": getattr(defaults, name), "tooltip": tooltip, **limits})
        widgets[name][1]["advanced"] = name != "backend"
    return widgets


def approximation_widgets() -> dict[str, tuple[Any, dict[str, Any]]]:
    start, end = aule.Settings().approximate_range

    def share(default: float, tooltip: str, most: float = 1.0, advanced: bool = True) -> tuple[str, dict[str, Any]]:
        return "FLOAT", {
            "default": default,
            "min": 0.0,
            "max": most,
            "step": 0.05,
            "tooltip": tooltip,
            "advanced": advanced,
        }

    precision = "int8 is faster on long sequences, for a very small error. It needs Triton or Vulkan."
    return {
        "precision": (["exact", "int8"], {"default": "exact", "tooltip": precision}),
        "sparsity": share(
            0.0,
            "For video: the share of attention to summarise. 0 is exact; try 0.8.",
            0.95,
            advanced=False,
        ),
        "approximate_start": share(start, "int8 and sparsity start this far into the run. Earlier steps stay exact."),
        "approximate_end": share(end, "int8 and sparsity stop this far into the run."),
    }


def last_widgets() -> dict[str, tuple[Any, dict[str, Any]]]:
    """Those that every patch node has after its own."""
    finite = "For a black picture: find the first NaN, redo that call in fp32, and report its cause. A little slower."
    sums = "Allow the kernel that sums short spans in fp16. It is as accurate, and runs on GeForce cards where it wins."
    return {
        "check_finite": ("BOOLEAN", {"default": False, "tooltip": finite, "advanced": True}),
        "fp16_sums": ("BOOLEAN", {"default": True, "tooltip": sums, "advanced": True}),
    }


def max_error_widget() -> dict[str, tuple[Any, dict[str, Any]]]:
    tooltip = "For video: each head gets as much sparsity as keeps its relative error under this. 0 is off; try 0.1."
    return {"max_error": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 1.0, "step": 0.01, "tooltip": tooltip})}


class PatchNode:
    CATEGORY = CATEGORY
    FUNCTION = "patch"


def _warn_of_a_wrong_device(owner: runs.Owner, host: aule.Host) -> None:
    with host.running():
        reason = aule.get_backend_info()["vulkan"]["reason"] if host.settings.vulkan_device else None
    if aule.Cause.of(reason) is aule.Cause.NO_SUCH_VULKAN_DEVICE:
        runs.current().warn(f"{owner} cannot use Vulkan: its {reason}. Correct that widget, or empty it.")


def make_coverage(title: str, widgets: dict[str, Any]) -> Coverage:
    """For the node that is running."""
    owner, settings = runs.Owner(title, runs.current().node_id or None), dict(widgets)
    if settings.keys() & {"approximate_start", "approximate_end"}:
        start, end = aule.Settings().approximate_range
        start, end = settings.pop("approximate_start", start), settings.pop("approximate_end", end)
        if start > end:
            raise aule.AuleError(
                f"{owner}: approximate_start ({start}) is after approximate_end ({end}). Lower it, or swap them."
            )
        settings["approximate_range"] = (start, end)
    host = aule.Host(cancel=comfy.model_management.throw_exception_if_processing_interrupted, **settings)
    _warn_of_a_wrong_device(owner, host)
    return Coverage(host, owner)
