"""Aule, standing in for SageAttention."""

from aule_kernels.sageattention import *  # noqa: F403
from aule_kernels.sageattention import API_VERSION

__version__ = API_VERSION
