"""One launch for each stream, all writing into the joint sequence."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import triton
from torch import Tensor

from aule_kernels.backends.triton.portable.plan import padded
from aule_kernels.backends.triton.prologue import kernel
from aule_kernels.backends.triton.runtime.arguments import Constant, Layout, Pointer, layout
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.prologue import NotFused, Recipe, Stream

MAX_TILE = 2**14
MAX_CHUNKS = 3
MAX_WARPS = 16  # on AMD's CDNA, a warp has 64 threads
WARP_VALUES = 256  # in a chunk


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    chunks: int
    chunk_heads: int
    head_dim: int
    depth: int
    normalised: bool
    centred: bool
    across_heads: bool
    pairs: int
    interleaved: bool
    per_column: bool
    first_sign: int
    second_sign: int
    angles_by_head: bool
    emulate_bfloat16: bool


class Shape(NamedTuple):
    tokens: int
    first_token: int  # in the joint sequence


def _layout(tensor: Tensor | None) -> Layout | None:
    if tensor is None:
        return None
    batch, token, head, column = (
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return layout((batch, head, token, column), tensor.dtype)


def make_program(stream: Stream, recipe: Recipe, out: Tensor, first_token: int, card: Card) -> Program:
    batch, tokens, heads, head_dim = stream.rows.shape
    depth = padded(head_dim)
    if heads * depth > MAX_TILE:
        raise NotFused(f"{heads} heads of {head_dim} are too many for one thread block")
    chunk_heads = max(int(triton.next_power_of_2(triton.cdiv(heads, MAX_CHUNKS))), WARP_VALUES // depth)
    config = Config(
        heads=heads,
        chunks=triton.cdiv(heads, chunk_heads),
        chunk_heads=chunk_heads,
        head_dim=head_dim,
        depth=depth,
        normalised=recipe.eps is not None,
        centred=recipe.centred,
        across_heads=recipe.across_heads,
        pairs=recipe.pairs(stream),
        interleaved=recipe.interleaved,
        per_column=recipe.per_column,
        first_sign=recipe.signs[0],
        second_sign=recipe.signs[1],
        angles_by_head=stream.cos is not None and stream.cos.shape[2] > 1,
        emulate_bfloat16=card.is_interpreter,
    )
    arguments = {
        "stream": Stream._make(
            None if each is None else Pointer(each.dtype, each.data_ptr() % 16 == 0) for each in stream
        ),
        "layouts": Stream._make(_layout(each) if each is not None and each.ndim == 4 else None for each in stream),
        "Out": Pointer(out.dtype, out.data_ptr() % 16 == 0),
        "out_layout": _layout(out),
        "shape": Shape(tokens, first_token),
        "eps": float(recipe.eps or 0),
        "C": Constant(config),
    }
    warps = min(chunk_heads * depth // WARP_VALUES, MAX_WARPS)
    return Program(kernel.normalise_and_rotate, batch * tokens, arguments, {"num_warps": warps})


def prepare(
    streams: Sequence[Stream], recipes: Sequence[Recipe], out: Tensor, card: Card
) -> Callable[[Sequence[Stream], Tensor], None]:
    starts = itertools.accumulate((stream.rows.shape[1] for stream in streams), initial=0)
    programs = [
        make_program(stream, recipe, out, start, card)
        for stream, recipe, start in zip(streams, recipes, starts, strict=False)
    ]
    launches = load_all(card, out.device, *programs)

    def run(streams: Sequence[Stream], out: Tensor) -> None:
        for launch, stream in zip(launches, streams, strict=True):
            launch(stream=stream, Out=out)

    return run
