"""Models such as OmniGen2 import this whenever `flash_attn` is there."""

import torch
from torch import Tensor


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """Rounded once, as FlashAttention's is."""
    dtype = torch.result_type(x, y)
    return (torch.nn.functional.silu(x.to(torch.promote_types(dtype, torch.float32))) * y).to(dtype)
