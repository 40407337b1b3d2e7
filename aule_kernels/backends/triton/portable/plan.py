"""Programs and launches for the portable kernels."""

import functools
import math
from collections.abc import Callable

import torch
import triton
from triton.runtime.errors import OutOfResources

from aule_kernels.backends.base import Backward, Gradients, Result, Upstream
from aule_kernels.backends.triton.card import Card
from aule_kernels.backends.triton.gradients import gradient_geometry, prepare_upstream
from aule_kernels.backends.triton.launch import Launch
from aule_kernels.backends.triton.memory import Allocate, allocator, lse_allocator, scratch_allocator
from aule_kernels.backends.triton.mode import EXACT, KEY_BLOCK, NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.portable import backward, forward
from aule_kernels.backends.triton.portable.config import (
    FEW_KEYS,
    HOPPER_INT8,
    HOPPER_STEADY,
    SMALLEST,
    WITHOUT_WGMMA,
    Config,
    Rule,
    Shape,
    Tile,
    first_tile,
    has_lone_query,
    shrinking,
)
from aule_kernels.backends.triton.program import Constant, Layout, PerCall, Program, layout, pointer
from aule_kernels.core import dropout
from aule_kernels.core.problem import UNBOUNDED, Problem, Strides, Tensors

MAX_RESIDENT_DEPTH = 256
CHUNK_DEPTH = 128
MAX_WIDTH = 256
MAX_TILE_SIDE = 256

FLOATS = pointer(torch.float32)


def _padded(dim: int) -> int:
    return max(int(triton.next_power_of_2(dim)), 16)


def _mask_rows(problem: Problem, mode: Mode) -> bool:
    return not mode.listed and problem.mask is not None and problem.mask.strides[2] != 0


def _is_steady(problem: Problem) -> bool:
    """Only bf16 has the range. A mask or a bias can put the first tile far below the rest, and wider heads spill."""
    if problem.mask or problem.softcap or problem.slope_strides or problem.dropout_p or problem.needs_grad:
        return False
    if problem.left != UNBOUNDED:  # a window under 8,000 keys does not repay the first tile's extra product
        return False
    narrow = max(problem.head_dim, problem.value_dim) <= 128
    return problem.dtype == torch.bfloat16 and narrow and problem.keys > FEW_KEYS


def _config(problem: Problem, card: Card, tile: Tile, mode: Mode, layouts: list[Strides]) -> Config:
    additive = problem.mask is not None and problem.mask.additive
    fp32 = problem.dtype == torch.float32
    widest = _padded(max(problem.head_dim, problem.value_dim))
    return Config(
        rows=tile.rows,
        keys=tile.keys,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        depth=_padded(problem.head_dim) if problem.head_dim <= MAX_RESIDENT_DEPTH else CHUNK_DEPTH,
        width=min(_padded(problem.value_dim), MAX_WIDTH),
        has_left=problem.left != UNBOUNDED,
        has_right=problem.right != UNBOUNDED,
        bottom_right=problem.bottom_right,
        softcap=problem.softcap > 0,
        mask_rows=_mask_rows(problem, mode),
        additive=additive,
        natural_units=fp32 or additive or problem.softcap > 0 or problem.slope_strides is not None,
        steady=_is_steady(problem),
        renormalise=problem.needs_grad and (additive or fp32),
        wide_offsets=any(strides[2] * MAX_TILE_SIDE + strides[3] * widest >= 2**31 for strides in layouts),
        refine_offsets=problem.needs_grad and (problem.dropout_p > 0 or fp32),
        thirds=fp32 and card.splits_fp32,
        lone_query=has_lone_query(problem),
        emulate_bfloat16=card.is_interpreter,
    )


def _mask_layout(problem: Problem, mode: Mode) -> Layout | None:
    return layout(problem.mask.strides, problem.mask.dtype, vectors=_mask_rows(problem, mode)) if problem.mask else None


def _program(
    kernel: object,
    problem: Problem,
    card: Card,
    tile: Tile,
    blocks: int,
    outputs: list[PerCall | None],
    *extra: Strides,
    mode: Mode = EXACT,
) -> Program:
    dtypes = [torch.int8 if mode.int8 else problem.dtype] * 2 + [problem.dtype] * (2 + len(extra))
    starts = None if problem.sequences is None else pointer(torch.int32, aligned=False)
    inputs = [
        *(pointer(dtype, problem.aligned) for dtype in dtypes[:3]),
        pointer(problem.mask.dtype, problem.mask.aligned) if problem.mask else None,
        None if problem.slope_strides is None else pointer(torch.float32, aligned=False),
        starts,
        starts,
        pointer(torch.int32, aligned=False) if problem.dropout_p else None,
    ]
    strides = [problem.query_strides, problem.key_strides, problem.value_strides, problem.out_strides, *extra]
    rule = Rule(
        float(problem.scale),
        float(problem.softcap),
        problem.left,
        problem.right,
        dropout.threshold(problem.dropout_p),
        dropout.rescale(problem.dropout_p),
        _mask_layout(problem, mode),
        problem.slope_strides,
    )
    fixed = [
        tuple(map(layout, strides, dtypes)),
        Shape(
            problem.heads, problem.group, problem.queries, problem.keys, problem.sequences or problem.batch, mode.listed
        ),
        rule,
        Constant(_config(problem, card, tile, mode, strides)),
    ]
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.registers:
        options["maxnreg"] = tile.registers
    return Program(kernel, blocks, inputs + outputs, fixed, options)


def _blocks(problem: Problem, length: int, size: int) -> int:
    """Per head. `find_block` has the same count."""
    if problem.sequences is None:
        return problem.batch * int(triton.cdiv(length, size))
    return length // size + problem.sequences


def forward_program(problem: Problem, card: Card, tile: Tile, mode: Mode = EXACT) -> Program:
    blocks = _blocks(problem, problem.queries, tile.rows) * problem.heads * triton.cdiv(problem.value_dim, MAX_WIDTH)
    aids = [FLOATS if mode.int8 else None] * 2 + [pointer(torch.int32) if mode.listed else None]
    outputs = [pointer(problem.dtype), FLOATS if problem.needs_lse or problem.needs_grad else None]
    return _program(forward.attention, problem, card, tile, blocks, aids + outputs, mode=mode)


def query_grad_program(problem: Problem, card: Card, tile: Tile) -> Program:
    blocks, data = _blocks(problem, problem.queries, tile.rows) * problem.heads, pointer(problem.dtype)
    outputs = [data, FLOATS, data, FLOATS if problem.needs_lse else None, FLOATS, data]
    return _program(backward.query_gradient, problem, card, tile, blocks, outputs, gradient_geometry(problem)[0][1])


def key_grad_program(problem: Problem, card: Card, tile: Tile) -> Program:
    blocks, data = _blocks(problem, problem.keys, tile.keys) * problem.kv_heads, pointer(problem.dtype)
    strides = [strides for _, strides in gradient_geometry(problem)[1:]]
    return _program(backward.key_gradient, problem, card, tile, blocks, [data, FLOATS, data, data], *strides)


PROGRAMS: dict[str, Callable[[Problem, Card, Tile], Program]] = {
    "forward": forward_program,
    "query_grad": query_grad_program,
    "key_grad": key_grad_program,
}


def _swizzles_differ(problem: Problem, mode: Mode) -> bool:
    """Hopper swizzles a tile in shared memory by the bytes along its dense side, up to 128."""
    if any(strides[3] != 1 for strides in (problem.query_strides, problem.key_strides, problem.value_strides)):
        return True
    row_bytes = (_padded(problem.head_dim) * (1 if mode.int8 else 2), _padded(problem.value_dim) * 2)
    return min(row_bytes[0], 128) != min(row_bytes[1], 128)


def choose_tile(kernel: str, problem: Problem, card: Card, mode: Mode = EXACT) -> Tile:
    padded_dim = _padded(max(problem.head_dim, problem.value_dim))
    tile = first_tile(kernel, card, padded_dim, problem.dtype.itemsize, problem.keys, _mask_rows(problem, mode))
    if card.is_hopper and padded_dim == 128 and not (problem.mask or problem.banded):
        tile = HOPPER_INT8 if mode.int8 else HOPPER_STEADY if _is_steady(problem) else tile
    if card.is_hopper and _swizzles_differ(problem, mode):
        tile = SMALLEST if problem.dtype == torch.float32 else WITHOUT_WGMMA
    if has_lone_query(problem):
        tile = Tile(16, min(tile.keys, 32 if kernel == "key_grad" else 128), 4, 1)
    if mode.listed:  # 64 divides a block of queries
        tile = tile._replace(rows=min(tile.rows, 64), warps=4)
    return tile if mode == EXACT else tile._replace(keys=min(tile.keys, KEY_BLOCK))


def _load(kernel: str, problem: Problem, card: Card, mode: Mode = EXACT) -> Launch:
    build = functools.partial(forward_program, mode=mode) if kernel == "forward" else PROGRAMS[kernel]
    *larger, smallest = shrinking(choose_tile(kernel, problem, card, mode))
    for tile in larger:
        try:
            return build(problem, card, tile).load(card, problem.device)
        except OutOfResources:
            continue
    return build(problem, card, smallest).load(card, problem.device)


def _allocator(problem: Problem, shape: tuple[int, ...], strides: Strides) -> Allocate:
    empty = allocator(problem.device, problem.dtype, shape, strides)
    # Nobody has checked that the starts of a packed call cover every token.
    return empty if problem.sequences is None else lambda: empty().zero_()


def prepare(problem: Problem, card: Card, mode: Mode = EXACT) -> Dense:
    launch = _load("forward", problem, card, mode)
    new_output, new_lse = _allocator(problem, problem.out_shape, problem.out_strides), lse_allocator(problem)
    wants_lse = problem.needs_lse or problem.needs_grad

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        result = new_output(), new_lse() if wants_lse else None
        launch(*tensors, *aids, *result)
        return result

    return run


def prepare_backward(problem: Problem, card: Card) -> Backward:
    query_launch, key_launch = _load("query_grad", problem, card), _load("key_grad", problem, card)
    new_query, new_key, new_value = (_allocator(problem, *geometry) for geometry in gradient_geometry(problem))
    dense, new_stats = prepare_upstream(problem), scratch_allocator(problem, 3 * math.prod(problem.out_shape[:3]))

    def run(tensors: Tensors, upstream: Upstream) -> Gradients:
        query_grad, key_grad, value_grad = new_query(), new_key(), new_value()
        out, lse, out_grad, lse_grad = dense(upstream)
        stats = new_stats()
        query_launch(*tensors, out, lse, out_grad, lse_grad, stats, query_grad)
        key_launch(*tensors, out_grad, stats, key_grad, value_grad)
        return query_grad, key_grad, value_grad, None

    return run
