"""The public functions. Each turns its arguments into `Tensors` and `Options`, and hands them to `dispatch`."""

from aule_kernels.api.attention import explain, flash_attention, scaled_dot_product_attention
from aule_kernels.api.backend_info import get_available_backends, get_backend_info, print_backend_info
from aule_kernels.api.host import Host
from aule_kernels.api.rotary import precompute_rope_frequencies

__all__ = [
    "Host",
    "explain",
    "flash_attention",
    "get_available_backends",
    "get_backend_info",
    "precompute_rope_frequencies",
    "print_backend_info",
    "scaled_dot_product_attention",
]
