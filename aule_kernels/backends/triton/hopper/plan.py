"""Tiles, schedule and launch for the Hopper forward kernel, by rules over the shape."""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.blocks.listing import Listing
from aule_kernels.backends.triton.hopper import forward, passes
from aule_kernels.backends.triton.hopper.config import ROWS, Config, Layouts, Schedule, Shape
from aule_kernels.backends.triton.hopper.operands import SWIZZLE_BYTES, descriptor
from aule_kernels.backends.triton.mode import EXACT, KEY_BLOCK, NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.runtime.arguments import (
    FLOATS,
    INTEGERS,
    Descriptor,
    Layout,
    Pointer,
    constants,
    layout,
)
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.memory import allocator, lse_allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import Program, load_all
from aule_kernels.backends.triton.runtime.triton_private import gluon_source_type
from aule_kernels.core.problem import Problem, Strides, Tensors

gluon_source_type()  # without it this module must not import, so that the kernel steps aside

# By padded head_dim. Each fills the 227 KiB of shared memory or the register file, whichever ends first.
CONFIGS = {
    64: Config(64, 64, keys=128, consumers=3, query_stages=2, key_stages=4, value_stages=4, query_in_registers=False),
    128: Config(128, 128, keys=128, consumers=2, query_stages=2, key_stages=3, value_stages=2, query_in_registers=True),
    256: Config(256, 256, keys=64, consumers=2, query_stages=1, key_stages=3, value_stages=2, query_in_registers=False),
    512: Config(512, 256, keys=32, consumers=2, query_stages=1, key_stages=2, value_stages=2, query_in_registers=False),
}
# 192 queries share each tile of keys, which cuts the traffic from L2 by a third. That is 4 to 10% faster on long
# sequences and 20% slower on a grid that does not fill the card. Transformers, with heads over 96 wide, have the first
# kind, and a UNet's inner layers have the second. Choosing by length would compile anew for a new length.
TALL: dict[str, Any] = {
    "keys": KEY_BLOCK,
    "consumers": 3,
    "key_stages": 4,
    "value_stages": 4,
    "query_in_registers": False,
}
# int8 scores leave the tensor cores waiting on each tile's fixed costs, so heads of 128 take tiles twice as long.
# The registers then hold scores or weights, not both, and only the other consumers' products overlap a softmax.
LONG: dict[str, Any] = {"keys": 2 * KEY_BLOCK, "key_stages": 2, "value_stages": 2, "overlapped": False}
# Splitting the last round costs a trip through memory and a launch: about this many tiles of 128 x 128 x 128.
SPLIT_COST = 7
MERGE_ROWS = 16


class Plan(NamedTuple):
    main: Program
    merge: Program | None
    part_floats: int
    listing: Listing | None  # of a mask's tiles

    @property
    def programs(self) -> list[Program | None]:
        return [self.main, self.merge, self.listing.program if self.listing else None]


def _descriptors(problem: Problem, config: Config) -> dict[str, Descriptor]:
    per_key = (problem.batch, problem.kv_heads, problem.keys)
    scored = torch.int8 if config.int8 else problem.dtype

    def of_keys(width: int, strides: Strides, columns: int, dtype: torch.dtype) -> Descriptor:
        block = (
            (config.keys // config.tile_groups, min(columns, SWIZZLE_BYTES // dtype.itemsize))
            if config.sparse
            else (config.keys, columns)
        )
        return descriptor((*per_key, width), strides, *block, dtype)

    return {
        "Q": descriptor((*problem.out_shape[:3], problem.head_dim), problem.query_strides, ROWS, config.depth, scored),
        "K": of_keys(problem.head_dim, problem.key_strides, config.depth, scored),
        "V": of_keys(problem.value_dim, problem.value_strides, config.width, problem.dtype),
        "Out": descriptor(problem.out_shape, problem.out_strides, ROWS, config.width, problem.dtype),
    }


def refusals(problem: Problem) -> list[str]:
    reasons = []
    if problem.head_dim % 8 or problem.value_dim % 8:
        reasons.append("head_dim is not a multiple of 8")
    elif not problem.aligned or any(
        each.strides[3] != 1 or any(stride % 8 or not 0 < stride < 2**39 for stride in each.strides[:3])
        for each in _descriptors(problem, CONFIGS[64]).values()
    ):
        reasons.append("TMA needs rows that are dense and aligned to 16 bytes")
    if problem.mask and problem.mask.strides[3] != 1 and problem.keys > 1:
        reasons.append("the mask is not dense along the keys")
    if problem.causal and problem.mask:
        reasons.append("it takes a mask or causality, not both")
    return reasons


def choose_config(problem: Problem, mode: Mode = EXACT) -> Config:
    depth = min(max(triton.next_power_of_2(max(problem.head_dim, problem.value_dim)), 64), 512)
    mask_rows = not mode.listed and problem.mask is not None and problem.mask.strides[2] != 0
    config = dataclasses.replace(
        CONFIGS[depth],
        causal=problem.causal,
        int8=mode.int8,
        masked=problem.mask is not None,
        mask_rows=mask_rows,
        trains=problem.needs_grad,
    )
    if mode != EXACT or (96 < problem.head_dim <= depth == 128 and not problem.mask):
        config = dataclasses.replace(config, **TALL, sparse=mode.listed > 0, key_bias=mode.key_bias)
    if mode.int8 and depth == 128 and not (problem.mask or problem.causal):
        config = dataclasses.replace(config, **LONG)
    if mode.listed:
        config = dataclasses.replace(config, value_dim=problem.value_dim, tile_groups=config.keys // mode.key_group)
    if problem.mask and not mode.listed:  # a tile of the mask takes registers too
        config = dataclasses.replace(
            config, consumers=2, query_in_registers=config.query_in_registers and not mask_rows
        )
    return config


def _schedule(problem: Problem, config: Config, items: int, tiles: int, processors: int) -> tuple[int, Schedule]:
    """The number of thread blocks, and their work."""
    if problem.causal:  # items differ in length, and the hardware's queue balances them
        return items, Schedule(items, 0, 0)
    leftover = items % processors
    share = triton.cdiv(leftover * tiles, processors)
    tile_work = config.rows * config.keys * (config.depth + config.width) / (2 * 128**3)
    if problem.mask or not leftover or (tiles - share) * tile_work <= SPLIT_COST:
        return min(items, processors), Schedule(items, 0, 0)
    return processors, Schedule(items - leftover, leftover * tiles, share)


def _mask_layout(problem: Problem, vectors: bool = False) -> Layout | None:
    return layout(problem.mask.strides, problem.mask.dtype, vectors) if problem.mask else None


def make_plan(problem: Problem, card: Card, mode: Mode = EXACT) -> Plan:
    config = choose_config(problem, mode)
    shape = Shape(
        problem.heads,
        problem.group,
        problem.queries,
        problem.keys,
        problem.shift,
        blocks=triton.cdiv(problem.queries, config.rows),
        slices=triton.cdiv(problem.value_dim, config.width),
        tiles=mode.listed or triton.cdiv(problem.keys, config.keys),
    )
    items = problem.batch * problem.heads * shape.slices * shape.blocks
    blocks, schedule = _schedule(problem, config, items, shape.tiles, card.processors)
    split_items = items - schedule.whole_items
    listing = Listing(problem, config.rows, config.keys) if problem.mask and not mode.listed else None
    common = {
        "Lse": FLOATS if problem.needs_lse or problem.needs_grad else None,
        "Parts": FLOATS,
        "shape": shape,
        "schedule": schedule,
        **constants(C=config),
    }
    for_main = {
        **_descriptors(problem, config),
        "Mask": problem.mask and Pointer(problem.mask.dtype, aligned=config.sparse),
        "aids": mode.aids._replace(lists=problem.mask and INTEGERS),
        "layouts": Layouts(
            _mask_layout(problem, vectors=config.sparse),
            listing.layout if listing else mode.list_layout(problem),
            layout(problem.out_strides, problem.dtype) if config.sparse else None,
        ),
        "scale": float(problem.scale),
    }
    if config.sparse:
        for_main["Out"] = Pointer(problem.dtype)
    for_merge = {
        "Out": Pointer(problem.dtype),
        "out_layout": layout(problem.out_strides, problem.dtype),
        **constants(value_dim=problem.value_dim, ROWS=MERGE_ROWS),
    }
    options = {"num_warps": 4, "maxnreg": 168 if config.consumers == 2 else 128}
    main = Program(forward.attention, blocks, common | for_main, options, yield_period=4 if config.overlapped else 2)
    merge = Program(passes.merge_parts, split_items * config.rows // MERGE_ROWS, common | for_merge, {"num_warps": 4})
    return Plan(
        main,
        merge=None if problem.causal or problem.mask else merge,
        part_floats=(blocks + split_items) * config.rows * (config.width + 2) if split_items else 0,
        listing=listing,
    )


def programs(problem: Problem, card: Card, mode: Mode = EXACT) -> list[Program | None]:
    return make_plan(problem, card, mode).programs


def prepare(problem: Problem, card: Card, mode: Mode = EXACT) -> Dense:
    plan = make_plan(problem, card, mode)
    device = problem.device
    # The merge loads even if this length does not split, so that no later length has to compile it.
    main, merge, lister = load_all(card, device, *plan.programs)
    part_floats, wants_lse = plan.part_floats, problem.needs_lse or problem.needs_grad
    new_output, new_lse = (
        allocator(device, problem.dtype, problem.out_shape, problem.out_strides),
        lse_allocator(problem),
    )
    new_parts, new_lists = scratch_allocator(problem, part_floats), plan.listing and plan.listing.allocator

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        query, key, value, mask = tensors[:4]
        out = new_output()
        lse = new_lse() if wants_lse else None
        parts = new_parts() if part_floats else out  # which nothing reads or writes unless an item is split
        if new_lists:
            aids = aids._replace(lists=new_lists())
            lister(Mask=mask, Lists=aids.lists)
        main(Q=query, K=key, V=value, Out=out, Lse=lse, Parts=parts, Mask=mask, aids=aids)
        if part_floats:
            merge(Parts=parts, Out=out, Lse=lse)
        return out, lse

    return run
