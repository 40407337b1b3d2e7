"""Fast, exact attention for diffusion models, on any GPU.

Importing this package patches nothing, prints nothing and touches no GPU.
"""

from aule_kernels import flash_attn as flash_attn
from aule_kernels import sageattention as sageattention
from aule_kernels.api import (
    Host,
    explain,
    flash_attention,
    get_available_backends,
    get_backend_info,
    precompute_rope_frequencies,
    print_backend_info,
    scaled_dot_product_attention,
)
from aule_kernels.core.errors import AuleError
from aule_kernels.core.reasons import Cause
from aule_kernels.core.scope import configure, record
from aule_kernels.core.settings import Settings
from aule_kernels.integrations.aliases import alias_flash_attn, alias_sageattention
from aule_kernels.integrations.diffusers import AuleProcessor, disable, enable, register_diffusers
from aule_kernels.integrations.torch import install, replacing_sdpa, uninstall
from aule_kernels.integrations.transformers import register_transformers
from aule_kernels.platform.system import VERSION

__version__ = VERSION

__all__ = [
    "AuleError",
    "AuleProcessor",
    "Cause",
    "Host",
    "Settings",
    "alias_flash_attn",
    "alias_sageattention",
    "configure",
    "disable",
    "enable",
    "explain",
    "flash_attention",
    "get_available_backends",
    "get_backend_info",
    "install",
    "precompute_rope_frequencies",
    "print_backend_info",
    "record",
    "register_diffusers",
    "register_transformers",
    "replacing_sdpa",
    "scaled_dot_product_attention",
    "uninstall",
]
