"""RoPE for (batch, length, heads, head_dim), or for packed (tokens, heads, head_dim)."""

import torch
from torch import Tensor

from aule_kernels.api.arguments import check_rank
from aule_kernels.core.rotary import check_tables, rotate


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Each sequence's positions start at its offset. Tokens past the table stay as they are, as in FlashAttention."""
    check_rank(
        "x", x, ("batch", "length", "heads", "head_dim") if cu_seqlens is None else ("tokens", "heads", "head_dim")
    )
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    known_offset = 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    check_tables("cos and sin", cos, sin, longest + known_offset, x.shape[-1])

    offsets = (
        seqlen_offsets.to(x.device)
        if isinstance(seqlen_offsets, Tensor)
        else x.new_full((), known_offset, dtype=torch.int64)
    )
    if cu_seqlens is None:
        positions = torch.arange(longest, device=x.device) + offsets[..., None]
    else:
        tokens = torch.arange(len(x), device=x.device)
        sequences = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
        positions = tokens + (offsets - cu_seqlens[:-1])[sequences]
    rows = positions.clamp(0, len(cos) - 1)
    turned = rotate(x, cos[rows].unsqueeze(-2), sin[rows].unsqueeze(-2), interleaved)
    turned = torch.where((rows == positions)[..., None, None], turned, x)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb
