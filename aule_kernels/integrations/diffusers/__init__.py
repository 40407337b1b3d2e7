"""Aule in diffusers models.

A model's own processor knows its projections, norms and rotary embeddings, so we keep it, and take over only
the attention call inside it. docs/diffusers.md explains the design.
"""

from aule_kernels.integrations.diffusers.backend import register_diffusers
from aule_kernels.integrations.diffusers.models import AuleProcessor, disable, enable

__all__ = ["AuleProcessor", "disable", "enable", "register_diffusers"]
