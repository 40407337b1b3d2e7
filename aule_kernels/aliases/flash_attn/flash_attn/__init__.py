"""Aule, standing in for FlashAttention."""

from aule_kernels.flash_attn import API_VERSION

from .flash_attn_interface import *  # noqa: F403

__version__ = API_VERSION
