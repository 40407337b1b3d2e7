"""Programs and launches for the GeForce kernel."""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.geforce import convert, forward
from aule_kernels.backends.triton.geforce.config import Config, Converted
from aule_kernels.backends.triton.mode import NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.portable import plan as portable
from aule_kernels.backends.triton.portable.config import Tile
from aule_kernels.backends.triton.runtime.arguments import Constant, Pointer
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.memory import allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.core.problem import Problem, Tensors


class Plan(NamedTuple):
    main: Program
    convert: Program | None
    config: Config


def _dtypes(config: Config) -> Converted:
    keys, values = (torch.int8 if narrow else torch.float16 for narrow in (config.int8_scores, config.int8_values))
    return Converted(keys, values, *[torch.float32] * 5)


def make_plan(problem: Problem, card: Card, mode: Mode, tile: Tile, int8_scores: bool, int8_values: bool) -> Plan:
    common = portable.forward_arguments(problem, card, tile, mode)
    # Its own loop has first call on shared memory.
    shared = dataclasses.replace(common["C"].value, scaled_keys=tile.keys, fp32_stages=1)
    config = Config(
        **vars(portable.with_parts(shared, int8_scores)),
        converted=int8_scores or problem.dtype == torch.bfloat16,
        int8_scores=int8_scores,
        int8_values=int8_values,
        ptx=not (card.is_amd or card.is_interpreter),
    )
    converted = Converted(*map(Pointer, _dtypes(config))) if config.converted else None
    common |= {"converted": converted, "C": Constant(config)}
    blocks = problem.batch * problem.heads * triton.cdiv(problem.queries, tile.rows)
    main = Program(forward.attention, blocks, common, tile.options)
    if not config.converted:
        return Plan(main, None, config)
    arguments = {name: common[name] for name in ("inputs", "converted", "layouts", "shape")}
    # Its sample's rows lie far apart.
    arguments |= {
        "scale": problem.scale * math.log2(math.e),
        "C": Constant(dataclasses.replace(config, wide_offsets=True)),
    }
    whole_keys = problem.keys // tile.keys * tile.keys
    blocks = problem.batch * problem.kv_heads * triton.cdiv(whole_keys, convert.PASS_KEYS.value)
    return Plan(main, Program(convert.convert, blocks, arguments, {"num_warps": 4, "num_stages": 1}), config)


def _lengths(problem: Problem, plan: Plan) -> Converted:
    assert plan.convert is not None
    config, heads = plan.config, problem.batch * problem.kv_heads
    tiles = heads * (problem.keys // config.keys)
    return Converted(
        keys=tiles * config.keys * config.key_pitch,
        value_tiles=tiles * config.keys * config.value_pitch,
        frames=heads * config.frame_pitch,
        key_scales=tiles,
        value_scales=tiles,
        key_peaks=plan.convert.blocks,
        value_peaks=plan.convert.blocks,
    )


def programs(
    problem: Problem, card: Card, mode: Mode, tile: Tile, int8_scores: bool, int8_values: bool
) -> list[Program | None]:
    plan, listing = (
        make_plan(problem, card, mode, tile, int8_scores, int8_values),
        portable.listing_of(problem, tile, mode),
    )
    return [plan.main, plan.convert, listing.program if listing else None]


def prepare(problem: Problem, card: Card, mode: Mode, tile: Tile, int8_scores: bool, int8_values: bool) -> Dense:
    plan = make_plan(problem, card, mode, tile, int8_scores, int8_values)
    attend, rewrite = load_all(card, problem.device, plan.main, plan.convert)
    new_output = allocator(problem.device, problem.dtype, problem.out_shape, problem.out_strides)
    buffers = zip(_lengths(problem, plan), _dtypes(plan.config), strict=True) if plan.convert else ()
    new_buffers = [scratch_allocator(problem, length, dtype) for length, dtype in buffers]
    has_whole_tiles = plan.convert is not None and plan.convert.blocks > 0

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        out, converted = new_output(), Converted(*[new() for new in new_buffers]) if new_buffers else None
        if has_whole_tiles:
            rewrite(inputs=tensors, converted=converted)
        attend(inputs=tensors, converted=converted, aids=aids, Out=out)
        return out, None

    return portable.with_listing(run, problem, card, tile, mode)
