"""The settings as widgets. Saved workflows hold their values by position: add new ones last."""

from typing import Any

import comfy.model_management

import aule_kernels as aule

CATEGORY = "Aule"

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
        "vulkan_max_head_dim": ("INT", {"min": 0, "max": 512, "step": 8}),
        "vulkan_device": ("STRING", {}),
    }
    widgets = {}
    for name, tooltip in _TOOLTIPS.items():
        kind, limits = kinds.get(name, ("BOOLEAN", {}))
        widgets[name] = (kind, {"default": getattr(defaults, name), "tooltip": tooltip, **limits})
    return widgets


def make_host(settings: dict[str, Any]) -> aule.Host:
    return aule.Host(cancel=comfy.model_management.throw_exception_if_processing_interrupted, **settings)
