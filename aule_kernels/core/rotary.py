"""Rotary position embedding (RoPE), written plainly."""

import torch
from torch import Tensor

from aule_kernels.core.errors import InputError


def check_tables(names: str, cos: Tensor, sin: Tensor, positions: int, head_dim: int) -> None:
    """A table has a row for each position, and a column for each pair of a head's columns that it turns."""
    if cos.ndim != 2 or cos.shape != sin.shape:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise InputError(f"{names} must both be (positions, rotary_dim / 2), but have shapes {shapes}.")
    if not cos.is_floating_point() or cos.dtype != sin.dtype:
        raise InputError(f"{names} must have one floating-point dtype, not {cos.dtype} and {sin.dtype}.")
    if cos.shape[0] < positions:
        raise InputError(f"{names} have {cos.shape[0]} positions, but this call needs {positions}.")
    if not 0 < 2 * cos.shape[1] <= head_dim:
        raise InputError(f"{names} have {cos.shape[1]} columns, but need 1 to half of head_dim {head_dim}.")


def pairs_of(rows: Tensor, interleaved: bool) -> tuple[tuple[Tensor, ...], int]:
    """The first and the second column of each pair, and the dimension along which to stack them again."""
    shape, side = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    return rows.unflatten(-1, shape).unbind(side), side


def rotate(rows: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn each pair of columns by its angle, in fp32 or better. `cos` and `sin` broadcast over the rows.

    A pair is two neighbours if `interleaved`, and otherwise a column of each half. Further columns stay as they are.
    """
    width, exact = 2 * cos.shape[-1], torch.promote_types(rows.dtype, torch.float32)
    (x, y), side = pairs_of(rows[..., :width].to(exact), interleaved)
    turned = torch.stack((x * cos - y * sin, y * cos + x * sin), side).flatten(-2).to(rows.dtype)
    return turned if width == rows.shape[-1] else torch.cat((turned, rows[..., width:]), -1)
