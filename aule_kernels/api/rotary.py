"""RoPE as Aule-Attention has it: whole heads, split in halves, with positions from 0."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from aule_kernels.api.arrays import as_tensor
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Options, Tensors, check_call, dense_like
from aule_kernels.core.prologue import NotFused, Recipe, Stream
from aule_kernels.core.rotary import check_tables, rotate
from aule_kernels.core.scope import current_scope
from aule_kernels.dispatch import prologue


def _check_even(head_dim: int) -> None:
    if head_dim <= 0 or head_dim % 2:
        raise InputError(f"RoPE turns pairs of columns, so head_dim must be even and positive, not {head_dim}.")


def precompute_rope_frequencies(
    seq_len: int,
    head_dim: int,
    base: float = 10000.0,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """`rot_cos` and `rot_sin` for `flash_attention`, each (seq_len, head_dim / 2). By default on the GPU, if any."""
    _check_even(head_dim)
    if seq_len < 0 or not base > 0:
        raise InputError(f"seq_len must be 0 or more, and base above 0, not {seq_len} and {base}.")
    # In fp32, the angle of position 100,000 would be off by a hundredth.
    positions, pairs = (torch.arange(count, dtype=torch.float64, device="cpu") for count in (seq_len, head_dim // 2))
    angles = torch.outer(positions, base ** (-2 * pairs / head_dim))
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    return angles.cos().to(dtype).to(device), angles.sin().to(dtype).to(device)


def _rotated(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[: rows.shape[2]], sin[: rows.shape[2]]
    if not torch.compiler.is_compiling() and prologue.may_fuse(rows.device, current_scope().settings(), rows, cos, sin):
        with contextlib.suppress(NotFused):
            stream = Stream(rows.transpose(1, 2), cos=cos[None, :, None], sin=sin[None, :, None])
            out = dense_like(rows, rows.shape).transpose(1, 2)
            return prologue.fused_prologue([stream], [Recipe(interleaved=False)], out).transpose(1, 2)
    return rotate(rows, cos, sin, interleaved=False)


def with_rope(tensors: Tensors, options: Options, rot_cos: Any, rot_sin: Any) -> Tensors:
    if rot_cos is None and rot_sin is None:
        return tensors
    check_call(tensors, options)
    query, key, value, *others = tensors
    head_dim = query.shape[3]
    _check_even(head_dim)
    cos, sin = (
        (table.squeeze(tuple(range(table.ndim - 2))) if table.ndim > 2 else table).to(query.device)
        for table in (as_tensor("rot_cos", rot_cos), as_tensor("rot_sin", rot_sin))
    )
    check_tables("rot_cos and rot_sin", cos, sin, max(query.shape[2], key.shape[2]), head_dim)
    if 2 * cos.shape[1] != head_dim:
        raise InputError(f"rot_cos and rot_sin have {cos.shape[1]} columns, but need half of head_dim {head_dim}.")
    return Tensors(_rotated(query, cos, sin), _rotated(key, cos, sin), value, *others)
