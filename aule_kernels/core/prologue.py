"""What a DiT does to its queries or keys before attention: normalise each stream, rotate it, and join the streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.rotary import pairs_of


class NotFused(Exception):
    """Why the one-pass kernel does not take some work."""


class Stream(NamedTuple):
    """The text's tokens, say, or the image's. A table may broadcast over batch and heads, and end before the tokens."""

    rows: Tensor  # (batch, tokens, heads, head_dim)
    weight: Tensor | None = None
    bias: Tensor | None = None
    cos: Tensor | None = None  # (batch, tokens, heads, pairs or columns)
    sin: Tensor | None = None


class Recipe(NamedTuple):
    eps: float | None = None  # None for no norm
    centred: bool = False  # a layer norm, and not RMS
    across_heads: bool = False
    interleaved: bool = True
    per_column: bool = False  # the tables have an entry for each column that turns, and not for each pair

    def pairs(self, stream: Stream) -> int:
        return 0 if stream.cos is None else stream.cos.shape[3] // (1 + self.per_column)


def check_stream(stream: Stream, recipe: Recipe, first: Tensor) -> None:
    """`first` is the first stream's rows."""
    rows, weight, bias, cos, sin = stream
    if rows.ndim != 4 or (rows.shape[0], *rows.shape[2:], rows.dtype) != (
        first.shape[0],
        *first.shape[2:],
        first.dtype,
    ):
        raise NotFused("the streams differ in shape or dtype")
    if any(each is not None and (each.device != first.device or not each.is_floating_point()) for each in stream):
        raise NotFused("a weight or table is on another device, or is not floating point")
    batch, tokens, heads, head_dim = rows.shape
    width = heads * head_dim if recipe.across_heads else head_dim
    if any(each is not None and (each.shape != (width,) or not each.is_contiguous()) for each in (weight, bias)):
        raise NotFused("a norm's weights do not fit the heads")
    if cos is not None and not (
        sin is not None
        and cos.shape == sin.shape
        and cos.ndim == 4
        and cos.shape[0] in (1, batch)
        and cos.shape[1] <= tokens
        and cos.shape[2] in (1, heads)
        and 0 < 2 * recipe.pairs(stream) <= head_dim
    ):
        raise NotFused("the rotary tables do not fit the tokens")


def plain_prologue(stream: Stream, recipe: Recipe) -> Tensor:
    """The definition for one stream, with one rounding at the end."""
    x = stream.rows.to(torch.promote_types(stream.rows.dtype, torch.float32))
    if recipe.eps is not None:
        x = x.flatten(2) if recipe.across_heads else x
        x = x - x.mean(-1, keepdim=True) if recipe.centred else x
        x = x * (x.square().mean(-1, keepdim=True) + recipe.eps).rsqrt()
        x = x if stream.weight is None else x * stream.weight
        x = (x if stream.bias is None else x + stream.bias).reshape(stream.rows.shape)
    if stream.cos is not None and stream.sin is not None:
        tokens, width = stream.cos.shape[1], 2 * recipe.pairs(stream)
        (first, second), side = pairs_of(x[:, :tokens, :, :width], recipe.interleaved)
        tables = stream.cos, stream.sin
        cos, sin = (pairs_of(each, recipe.interleaved)[0] if recipe.per_column else (each, each) for each in tables)
        turned = torch.stack((first * cos[0] - second * sin[0], second * cos[1] + first * sin[1]), side).flatten(-2)
        x = torch.cat((torch.cat((turned.to(x.dtype), x[:, :tokens, :, width:]), 3), x[:, tokens:]), 1)
    return x.to(stream.rows.dtype)


def are_alike(got: Tensor, want: Tensor) -> bool:
    """Row by row, within what a few roundings explain."""
    if got.shape != want.shape or not (got.is_floating_point() and want.is_floating_point()):
        return got.shape == want.shape and torch.equal(got, want)
    allowed = max(2 * torch.finfo(got.dtype).eps, 1e-5)
    error, size = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (got - want, want))
    return bool((error <= allowed * size).all()) or torch.equal(got, want)
