"""Programs and launches for attention to a KV cache."""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.kv_cache import CachedForward, forward, pages, validation
from aule_kernels.backends.triton.mode import EXACT
from aule_kernels.backends.triton.portable.config import Tile
from aule_kernels.backends.triton.portable.plan import make_rule, padded
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Constant, Layout, Pointer, layout
from aule_kernels.backends.triton.runtime.card import KIB, Card
from aule_kernels.backends.triton.runtime.memory import allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import ASSERTING, Program, load_all
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors
from aule_kernels.core.problem import UNBOUNDED, Problem

# Under 64 rows, Hopper uses its older matrix instruction: see WITHOUT_WGMMA.
MAX_ROWS = 32
BLOCKS_PER_PROCESSOR = 2
# A split with fewer keys costs more to merge than it saves.
MIN_SPLIT_KEYS = 256


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields that it shares with the portable kernels' config mean the same."""

    rows: int
    keys: int
    head_dim: int
    depth: int
    page_size: int  # 0 without a table
    rotary_pairs: int
    interleaved: bool
    queries_advance: bool
    has_left: bool
    has_right: bool
    softcap: bool
    alibi: bool
    natural_units: bool
    thirds: bool
    emulate_bfloat16: bool


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int
    appended: int
    capacity: int
    reach: int  # how many of a sequence's last keys its queries see
    pages: int
    rotary_positions: int
    splits: int


class Plan(NamedTuple):
    validate: Program
    append: Program | None
    main: Program
    merge: Program | None
    splits: int


def choose_tile(problem: Problem, card: Card, paged: bool) -> Tile:
    rows = min(padded(problem.queries * problem.group), MAX_ROWS)
    row_bytes = padded(problem.head_dim) * problem.dtype.itemsize
    if problem.dtype == torch.float32:
        return Tile(16, 32 if row_bytes <= 512 else 16, 4, 1)
    tiles_ahead = 0 if card.is_amd else 2 if card.shared_memory >= 160 * KIB else 1
    stages = 1 + tiles_ahead * (2 if paged else 1)  # looking a page up takes a stage of its own
    return Tile(rows, 64 if row_bytes <= 256 else 32, 4, stages)


def _count_splits(asked: int, blocks: int, keys: int, card: Card) -> int:
    """As many as fit the card at once: one more block would run alone, after the others."""
    filling = min(card.processors * BLOCKS_PER_PROCESSOR // blocks, keys // MIN_SPLIT_KEYS)
    return min(max(asked or filling, 1), int(forward.MAX_SPLITS.value))


def _layouts(call: CacheTensors, *names: str) -> dict[str, Layout]:
    def by_head(tensor: Tensor) -> Layout:
        return layout(tensor.transpose(1, 2).stride(), tensor.dtype)

    return {f"{name}_layout": by_head(getattr(call, name)) for name in names}


def make_plan(call: CacheTensors, options: CacheOptions, problem: Problem, card: Card) -> Plan:
    tile, alibi = choose_tile(problem, card, call.block_table is not None), problem.slope_strides is not None
    rotary_positions, rotary_pairs = (0, 0) if call.rotary_cos is None else call.rotary_cos.shape
    config = Config(
        rows=tile.rows,
        keys=tile.keys,
        head_dim=problem.head_dim,
        depth=padded(problem.head_dim),
        page_size=0 if call.block_table is None else call.k_cache.shape[1],
        rotary_pairs=rotary_pairs,
        interleaved=bool(rotary_pairs) and options.interleaved,
        queries_advance=bool(rotary_pairs) and options.queries_advance,
        has_left=problem.left != UNBOUNDED,
        has_right=problem.right != UNBOUNDED,
        softcap=problem.softcap > 0,
        alibi=alibi,
        natural_units=alibi or problem.softcap > 0,
        thirds=problem.dtype == torch.float32 and card.splits_fp32,
        emulate_bfloat16=card.is_interpreter,
    )
    blocks = problem.batch * problem.kv_heads * triton.cdiv(problem.queries * problem.group, tile.rows)
    splits = _count_splits(options.splits, blocks, options.reach(call), card)
    shape = Shape(
        batch=problem.batch,
        kv_heads=problem.kv_heads,
        group=problem.group,
        queries=problem.queries,
        appended=call.appended,
        capacity=call.capacity,
        reach=options.reach(call),
        pages=call.k_cache.shape[0],
        rotary_positions=rotary_positions,
        splits=splits,
    )
    pointers = [None if each is None else Pointer(each.dtype, each.data_ptr() % 16 == 0) for each in call]
    reading = {"call": CacheTensors._make(pointers), "shape": shape, "C": Constant(config)}
    validate = Program(validation.validate, problem.batch, dict(reading), ASSERTING)
    reading |= _layouts(call, "k_cache", "v_cache")
    writing = {"Out": Pointer(problem.dtype), "Lse": FLOATS if problem.needs_lse else None}
    writing |= {"SplitOut": FLOATS, "SplitLse": FLOATS}

    append = merge = None
    if call.appended:
        tokens = problem.batch * call.appended * triton.cdiv(problem.kv_heads, pages.APPENDED_HEADS.value)
        append = Program(pages.append, tokens, reading | _layouts(call, "k", "v"), {"num_warps": 4})
    arguments = {**reading, **writing, **_layouts(call, "q"), "rule": make_rule(problem, EXACT)}
    main = Program(forward.attention, blocks * splits, arguments, tile.options)
    if splits > 1:
        arguments = {**writing, "splits": splits, "C": Constant(config)}
        merge = Program(forward.merge, math.prod(problem.out_shape[:3]), arguments, {"num_warps": 4})
    return Plan(validate, append, main, merge, splits)


def prepare(call: CacheTensors, options: CacheOptions, problem: Problem, card: Card) -> CachedForward:
    plan = make_plan(call, options, problem, card)
    validate, append, attend, merge = load_all(card, problem.device, plan.validate, plan.append, plan.main, plan.merge)
    batch, queries, heads, width = call.q.shape
    new_out = allocator(problem.device, problem.dtype, call.q.shape, (queries * heads * width, heads * width, width, 1))
    new_lse = allocator(problem.device, torch.float32, (batch, heads, queries), (queries * heads, 1, heads))
    split_rows = batch * queries * heads * plan.splits if merge else 1
    new_split_out, new_split_lse = (scratch_allocator(problem, split_rows * size) for size in (width, 1))

    def run(call: CacheTensors) -> Result:
        out, lse = new_out(), new_lse() if problem.needs_lse else None
        results = {"Out": out, "Lse": lse, "SplitOut": new_split_out(), "SplitLse": new_split_lse()}
        validate(call=call)
        if append:
            append(call=call)
        attend(call=call, **results)
        if merge:
            merge(**results)
        return out, lse

    return run
