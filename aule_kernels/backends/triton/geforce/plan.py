"""Programs and launches for the GeForce kernel."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.blocks.framing import Framing
from aule_kernels.backends.triton.geforce import convert, forward, fp16_spans, fp16_tiles, int8_tiles
from aule_kernels.backends.triton.geforce.config import Config, Converted
from aule_kernels.backends.triton.mode import NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.portable import plan as portable
from aule_kernels.backends.triton.portable.config import Tile
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Constant, Pointer
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.memory import allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Tensors

# The converted copies take at most this share of a large output. Beside a smaller one, they may take this many bytes.
COPIES_SHARE, LARGE_OUTPUT = 0.45, 256 * 2**20
WARP_LOAD_BYTES = 32 * 16


class Accumulator(NamedTuple):
    attempt: Any
    values: torch.dtype | None  # what the pass converts them to, if there is a pass
    takes_rest: bool = False  # apart from a sparse call's summaries


ACCUMULATORS = {
    "fp16 tiles": Accumulator(fp16_tiles.attempt, None),
    "fp16 spans": Accumulator(fp16_spans.attempt, torch.float16),
    "int8 tiles": Accumulator(int8_tiles.attempt, torch.int8, takes_rest=True),
}


class Plan(NamedTuple):
    problem: Problem
    card: Card
    mode: Mode
    tile: Tile
    int8_scores: bool
    accumulator: Accumulator

    @property
    def framing(self) -> Framing:
        return Framing(self.problem, self.mode, self.int8_scores, self.accumulator.values)

    @property
    def dtypes(self) -> Converted:
        keys = torch.int8 if self.int8_scores else torch.float16
        return Converted(keys, self.accumulator.values, *[torch.float32] * 3)

    def arguments(self) -> dict[str, Any]:
        tile, values = self.tile, self.accumulator.values
        common = portable.forward_arguments(self.problem, self.card, tile, self.mode)
        # Its own loop has first call on shared memory, and is short of registers.
        own = {"scaled_keys": tile.keys, "fp32_stages": 1, "sweep_bytes": tile.warps * WARP_LOAD_BYTES}
        shared = dataclasses.replace(common["C"].value, **own)
        config = Config(
            **vars(portable.with_parts(shared, self.int8_scores)),
            converted=values is not None,
            int8_scores=self.int8_scores,
            int8_values=values == torch.int8,
            takes_rest=self.accumulator.takes_rest and not self.mode.listed,
            ptx=not (self.card.is_amd or self.card.is_interpreter),
        )
        converted = Converted(*map(Pointer, self.dtypes)) if values else None
        return common | {"Frames": FLOATS if values else None, "converted": converted, "C": Constant(config)}

    def lengths(self) -> Converted:
        """For one key head."""
        config, tiles = self.arguments()["C"].value, triton.cdiv(self.problem.keys, self.tile.keys)
        keys = tiles * config.keys
        return Converted(keys * config.key_pitch, keys * config.value_pitch, keys * self.int8_scores, tiles, tiles)

    def head_groups(self) -> list[range]:
        """Of key heads, counted over the batch. They take turns in one set of copies."""
        problem, heads = self.problem, self.problem.batch * self.problem.kv_heads
        if self.accumulator.values is None:
            return [range(heads)]
        output = math.prod(problem.out_shape) * problem.dtype.itemsize
        room = output * COPIES_SHARE if output >= LARGE_OUTPUT else LARGE_OUTPUT
        each = sum(length * dtype.itemsize for length, dtype in zip(self.lengths(), self.dtypes, strict=True))
        size = math.ceil(heads / math.ceil(heads / max(room // each, 1)))
        return [range(first, min(first + size, heads)) for first in range(0, heads, size)]

    def programs(self, heads: range) -> tuple[Program, Program | None]:
        """The kernel, and the pass before it."""
        problem, common = self.problem, self.arguments() | {"first_head": heads.start}
        blocks = len(heads) * problem.group * triton.cdiv(problem.queries, self.tile.rows)
        attempt = {"ATTEMPT": Constant(self.accumulator.attempt)}
        main = Program(forward.attention, blocks, common | attempt, self.tile.options)
        if self.accumulator.values is None:
            return main, None
        arguments = {name: common[name] for name in convert.convert.arg_names if name in common}
        arguments |= {"Seen": self.framing.seen_argument, "scale": problem.scale * math.log2(math.e)}
        tiles = len(heads) * triton.cdiv(problem.keys, self.tile.keys)
        return main, Program(convert.convert, tiles, arguments, {"num_warps": 4})


def programs(
    problem: Problem, card: Card, mode: Mode, tile: Tile, int8_scores: bool, accumulator: str
) -> list[Program | None]:
    plan = Plan(problem, card, mode, tile, int8_scores, ACCUMULATORS[accumulator])
    (main, rewrite), listing = plan.programs(range(1)), portable.listing_of(problem, tile, mode)
    return [main, rewrite, rewrite and plan.framing.program, listing.program if listing else None]


def prepare(problem: Problem, card: Card, mode: Mode, tile: Tile, int8_scores: bool, accumulator: str) -> Dense:
    plan = Plan(problem, card, mode, tile, int8_scores, ACCUMULATORS[accumulator])
    framing, groups = plan.framing, plan.head_groups()
    turns = [load_all(card, problem.device, *plan.programs(heads)) for heads in groups]
    new_output = allocator(problem.device, problem.dtype, problem.out_shape, problem.out_strides)

    def as_given(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        turns[0][0](inputs=tensors, aids=aids, Out=(out := new_output()))
        return out, None

    if plan.accumulator.values is None:
        return portable.with_listing(as_given, problem, card, tile, mode)
    find_frames, new_frames = framing.program.load(card, problem.device), scratch_allocator(problem, framing.floats)
    buffers = zip(plan.lengths(), plan.dtypes, strict=True)
    new_buffers = [scratch_allocator(problem, length * len(groups[0]), dtype) for length, dtype in buffers]

    def converting(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        out, frames, seen = new_output(), new_frames(), framing.seen(tensors, aids)
        query = tensors.query if int8_scores else None
        find_frames(Query=query, Key=tensors.key, Value=tensors.value, Seen=seen, Frames=frames)
        converted = Converted(*[new() for new in new_buffers])
        for attend, rewrite in turns:
            rewrite(inputs=tensors, Seen=seen, Frames=frames, converted=converted)
            attend(inputs=tensors, Frames=frames, converted=converted, aids=aids, Out=out)
        return out, None

    return portable.with_listing(converting, problem, card, tile, mode)
