"""The ComfyUI nodes. They use only the public API of aule_kernels."""

from typing import Any

from comfyui_aule.compare import AuleAttentionCompare
from comfyui_aule.controlnet import AuleControlNetPatch
from comfyui_aule.hooks import join
from comfyui_aule.patch import AuleAttentionPatch
from comfyui_aule.report import AuleAttentionReport
from comfyui_aule.vae import AuleVAEPatch

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "join"]

_NODES: list[Any] = [AuleAttentionPatch, AuleAttentionReport, AuleAttentionCompare, AuleVAEPatch, AuleControlNetPatch]
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: node.TITLE for node in _NODES}
