"""Aule under Aule-Attention's import name. It is one file, so that project's package wins if both are installed."""

from aule_kernels import *  # noqa: F403
from aule_kernels import __version__, flash_attention  # noqa: F401

attention = flash_attention
