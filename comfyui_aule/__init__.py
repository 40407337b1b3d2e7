"""The ComfyUI nodes. They use only the public API of aule_kernels."""

from comfyui_aule.compare import AuleAttentionCompare
from comfyui_aule.controlnet import AuleControlNetPatch
from comfyui_aule.patch import AuleAttentionPatch
from comfyui_aule.report import AuleAttentionReport
from comfyui_aule.vae import AuleVAEPatch

_NODES = {
    AuleAttentionPatch: "Aule Attention Patch",
    AuleAttentionReport: "Aule Attention Report",
    AuleAttentionCompare: "Aule Attention Compare",
    AuleVAEPatch: "Aule VAE Patch",
    AuleControlNetPatch: "Aule ControlNet Patch",
}
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _NODES.items()}
