"""What a DiT does to its queries or keys before attention: normalise each stream, rotate it, and join the streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.rotary import pairs_of


class NotFused(Exception):
    """Why the one-pass kernel does not take some work."""


class Stream(NamedTuple):
    """The text's tokens, say, or the image's. A table may broadcast over batch and heads."""

    rows: Tensor  # (batch, tokens, heads, head_dim)
    weight: Tensor | None = None
    bias: Tensor | None = None
    cos: Tensor | None = None  # (batch, tokens, heads, pairs or columns)
    sin: Tensor | None = None
    second_cos: Tensor | None = None  # for each pair's second column, if it has entries of its own
    second_sin: Tensor | None = None

    @property
    def tables(self) -> list[Tensor]:
        return [table for table in self[3:] if table is not None]


class Recipe(NamedTuple):
    eps: float | None = None  # None for no norm
    centred: bool = False  # a layer norm, and not RMS
    across_heads: bool = False
    interleaved: bool = True
    per_column: bool = False  # the tables have an entry for each column that turns, and not for each pair
    signs: tuple[int, int] = (-1, 1)  # of the sine, in a pair's first and second column

    def pairs(self, stream: Stream) -> int:
        return 0 if stream.cos is None else stream.cos.shape[3] // (1 + self.per_column)


def check_stream(stream: Stream, recipe: Recipe, out: Tensor) -> None:
    batch, tokens, heads, head_dim = stream.rows.shape
    if (batch, heads, head_dim) != (out.shape[0], *out.shape[2:]):
        raise NotFused("the streams differ in shape")
    if any(each is not None and (each.device != out.device or not each.is_floating_point()) for each in stream):
        raise NotFused("a weight or table is on another device, or is not floating point")
    width = heads * head_dim if recipe.across_heads else head_dim
    if any(each is not None and (each.shape != (width,) or not each.is_contiguous()) for each in stream[1:3]):
        raise NotFused("a norm's weights do not fit the heads")
    for table in stream.tables:
        is_alike = table.shape[1:] == (tokens, *stream.tables[0].shape[2:]) and table.shape[2] in (1, heads)
        if not (is_alike and table.shape[0] in (1, batch) and 0 < 2 * recipe.pairs(stream) <= head_dim):
            raise NotFused("the rotary tables do not fit the tokens")


def plain_prologue(stream: Stream, recipe: Recipe) -> Tensor:
    """The definition for one stream, before its one rounding."""
    x = stream.rows.to(torch.promote_types(stream.rows.dtype, torch.float32))
    if recipe.eps is not None:
        x = x.flatten(2) if recipe.across_heads else x
        x = x - x.mean(-1, keepdim=True) if recipe.centred else x
        x = x * (x.square().mean(-1, keepdim=True) + recipe.eps).rsqrt()
        x = x if stream.weight is None else x * stream.weight
        x = (x if stream.bias is None else x + stream.bias).reshape(stream.rows.shape)
    if stream.cos is not None and stream.sin is not None:
        width = 2 * recipe.pairs(stream)
        (first, second), side = pairs_of(x[..., :width], recipe.interleaved)
        cos, sin = (
            pairs_of(table, recipe.interleaved)[0] if recipe.per_column else (table, table if own is None else own)
            for table, own in ((stream.cos, stream.second_cos), (stream.sin, stream.second_sin))
        )
        turned = first * cos[0] + recipe.signs[0] * second * sin[0], second * cos[1] + recipe.signs[1] * first * sin[1]
        x = torch.cat((torch.stack(turned, side).flatten(-2).to(x.dtype), x[..., width:]), 3)
    return x


def are_alike(got: Tensor, want: Tensor) -> bool:
    """Row by row, within what a few roundings explain."""
    allowed = max(2 * torch.finfo(got.dtype).eps, 1e-5)
    error, size = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (got - want, want))
    return bool((error <= allowed * size).all())
