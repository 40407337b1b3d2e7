"""The ComfyUI nodes. They use only the public API of aule_kernels."""

from typing import Any

from comfyui_aule.nodes.compare import AuleAttentionCompare
from comfyui_aule.nodes.controlnet import AuleControlNetPatch
from comfyui_aule.nodes.patch import AuleAttentionPatch
from comfyui_aule.nodes.report import AuleAttentionReport
from comfyui_aule.nodes.vae import AuleVAEPatch
from comfyui_aule.takeover.hooks import join

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "join"]

_NODES: list[Any] = [AuleAttentionPatch, AuleAttentionReport, AuleAttentionCompare, AuleVAEPatch, AuleControlNetPatch]
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: node.TITLE for node in _NODES}
