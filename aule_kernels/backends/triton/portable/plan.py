"""Programs and launches for the portable kernels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from aule_kernels.backends.base import Backward, Gradients, Result, Upstream
from aule_kernels.backends.triton.blocks.listing import Listing
from aule_kernels.backends.triton.gradients import gradient_geometry, prepare_upstream, upstream_argument
from aule_kernels.backends.triton.mode import EXACT, KEY_BLOCK, NO_AIDS, Aids, Dense, Mode
from aule_kernels.backends.triton.portable import backward, forward, validation
from aule_kernels.backends.triton.portable.config import (
    FEW_KEYS,
    HOPPER_FIXED_MAX,
    HOPPER_INT8,
    HOPPER_NARROW,
    SMALLEST,
    WITHOUT_WGMMA,
    Config,
    Layouts,
    Rule,
    Shape,
    Tile,
    first_tile,
    shrinking,
)
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, Constant, Pointer, is_small, layout
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.launch import Launch
from aule_kernels.backends.triton.runtime.memory import Allocate, allocator, lse_allocator, scratch_allocator
from aule_kernels.backends.triton.runtime.program import ASSERTING, Program
from aule_kernels.core import dropout
from aule_kernels.core.problem import UNBOUNDED, Problem, Strides, Tensors

MAX_RESIDENT_DEPTH = 256
CHUNK_DEPTH = 128
AMD_CHUNK_DEPTH = 64
MAX_WIDTH = 256
MAX_TILE_SIDE = 256


def padded(dim: int) -> int:
    return max(int(triton.next_power_of_2(dim)), 16)


def _in_parts(dim: int, smallest: int, rows: int) -> tuple[int, int]:
    """Two powers of two that hold `dim` columns with less padding than one does, or that one and 0.

    A tile twice as wide as it is tall comes in halves too. Triton would share out its columns among the warps, and a
    softmax wants each warp to have whole rows.
    """
    whole = max(padded(dim), smallest)
    tail = max(padded(dim - whole // 2), smallest)
    return (whole // 2, tail) if tail < whole // 2 or whole == 2 * rows == 128 else (whole, 0)


def _mask_rows(problem: Problem, mode: Mode) -> bool:
    return not mode.listed and problem.mask is not None and problem.mask.strides[2] != 0


def _lists_its_mask(problem: Problem, mode: Mode) -> bool:
    """A band has bounds of its own, and few keys do not repay the pass.

    A bias for each query and key seldom leaves a tile clear, and mixed tiles take twice as long through a list.
    """
    if problem.mask is None or (problem.mask.additive and _mask_rows(problem, mode)):
        return False
    return not (mode.listed or problem.banded or problem.sequences or problem.keys <= FEW_KEYS)


def suits_fixed_max(problem: Problem, mode: Mode = EXACT) -> bool:
    """Only bf16 has the range. A mask or a bias can put the first tile far below the rest, and wider heads spill."""
    is_masked = problem.mask and not (mode.listed or _lists_its_mask(problem, mode))  # a list has its clear tiles apart
    if is_masked or problem.softcap or problem.slope_strides or problem.dropout_p or problem.needs_grad:
        return False
    if problem.left != UNBOUNDED:  # a window under 8,000 keys does not repay the first tile's extra product
        return False
    narrow = max(problem.head_dim, problem.value_dim) <= 128
    return problem.dtype == torch.bfloat16 and narrow and problem.keys > FEW_KEYS


def _config(problem: Problem, card: Card, tile: Tile, mode: Mode, all_strides: Iterable[Strides]) -> Config:
    additive = problem.mask is not None and problem.mask.additive
    widest = padded(max(problem.head_dim, problem.value_dim))
    return Config(
        rows=tile.rows,
        keys=tile.keys,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        depth=padded(problem.head_dim) if problem.head_dim <= MAX_RESIDENT_DEPTH else CHUNK_DEPTH,
        width=min(padded(problem.value_dim), MAX_WIDTH),
        has_left=problem.left != UNBOUNDED,
        has_right=problem.right != UNBOUNDED,
        bottom_right=problem.bottom_right,
        softcap=problem.softcap > 0,
        alibi=problem.slope_strides is not None,
        dropout=problem.dropout_p > 0,
        masked=problem.mask is not None,
        mask_rows=_mask_rows(problem, mode),
        additive=additive,
        int8=mode.int8,
        scaled_keys=mode.key_group or KEY_BLOCK,
        sparse=mode.listed > 0,
        natural_units=additive or problem.softcap > 0 or problem.slope_strides is not None,
        fixed_max=suits_fixed_max(problem, mode),
        renormalise=problem.needs_grad and additive,
        wide_offsets=any(row * MAX_TILE_SIDE + column * widest >= 2**31 for *_, row, column in all_strides),
        refine_delta=problem.needs_grad and problem.dropout_p > 0,
        query_in_registers=tile.query_in_registers,
        thirds=problem.dtype == torch.float32 and card.splits_fp32,
        emulate_bfloat16=card.is_interpreter,
    )


def with_parts(config: Config, int8_scores: bool) -> Config:
    depth, depth_tail = _in_parts(config.head_dim, 32 if int8_scores else 16, config.rows)
    width, width_tail = _in_parts(config.value_dim, 16, config.rows)
    return dataclasses.replace(config, depth=depth, depth_tail=depth_tail, width=width, width_tail=width_tail)


def make_rule(problem: Problem, mode: Mode) -> Rule:
    mask = problem.mask
    slope_entry_stride, slope_head_stride = problem.slope_strides or (None, None)
    return Rule(
        scale=float(problem.scale),
        softcap=float(problem.softcap),
        left=problem.left,
        right=problem.right,
        drop_below=dropout.threshold(problem.dropout_p),
        keep_scale=dropout.rescale(problem.dropout_p),
        mask_layout=layout(mask.strides, mask.dtype, vectors=_mask_rows(problem, mode)) if mask else None,
        slope_entry_stride=slope_entry_stride,
        slope_head_stride=slope_head_stride,
    )


def common_arguments(
    problem: Problem, card: Card, tile: Tile, mode: Mode = EXACT, **gradient_strides: Strides
) -> dict[str, Any]:
    """Those that every portable kernel takes."""
    dtypes = dict.fromkeys(Layouts._fields, problem.dtype) | dict.fromkeys(("query", "key") * mode.int8, torch.int8)
    strides = {"query": problem.query_strides, "key": problem.key_strides, "value": problem.value_strides}
    longest = (
        problem.batch,
        problem.heads,
        max(problem.queries, problem.keys),
        max(problem.head_dim, problem.value_dim),
    )
    small = card.is_amd and all(is_small(longest, each, problem.dtype) for each in strides.values())
    loose_integers = Pointer(torch.int32, aligned=False)
    pointers: dict[str, Any] = {
        **{name: Pointer(dtypes[name], problem.aligned, small) for name in strides},
        "mask": problem.mask and Pointer(problem.mask.dtype, problem.mask.aligned),
        "slopes": problem.slope_strides and Pointer(torch.float32, aligned=False),
        **dict.fromkeys(("query_starts", "key_starts"), None if problem.sequences is None else loose_integers),
        "seed": loose_integers if problem.dropout_p else None,
    }
    strides |= {"out": problem.out_strides, **gradient_strides}
    sequences = problem.sequences or problem.batch
    return {
        "inputs": Tensors(**pointers),
        "layouts": Layouts(**{name: layout(each, dtypes[name]) for name, each in strides.items()}),
        "shape": Shape(problem.heads, problem.group, problem.queries, problem.keys, sequences),
        "rule": make_rule(problem, mode),
        "C": Constant(_config(problem, card, tile, mode, strides.values())),
    }


def listing_of(problem: Problem, tile: Tile, mode: Mode) -> Listing | None:
    return Listing(problem, tile.rows, tile.keys) if _lists_its_mask(problem, mode) else None


def forward_arguments(problem: Problem, card: Card, tile: Tile, mode: Mode) -> dict[str, Any]:
    """The common ones, with the walk."""
    common, listing = common_arguments(problem, card, tile, mode), listing_of(problem, tile, mode)
    rows, keys = (tile.rows, tile.keys) if listing else (mode.list_rows, mode.key_group)
    return common | {
        "aids": mode.aids._replace(lists=INTEGERS) if listing else mode.aids,
        "Out": Pointer(problem.dtype),
        "layouts": common["layouts"]._replace(lists=listing.layout if listing else mode.list_layout(problem)),
        "C": Constant(dataclasses.replace(common["C"].value, list_rows=rows, listed_keys=keys)),
    }


def with_listing(attend: Dense, problem: Problem, card: Card, tile: Tile, mode: Mode) -> Dense:
    if (listing := listing_of(problem, tile, mode)) is None:
        return attend
    list_tiles, new_lists = listing.program.load(card, problem.device), listing.allocator

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        list_tiles(Mask=tensors.mask, Lists=(lists := new_lists()))
        return attend(tensors, aids._replace(lists=lists))

    return run


def _blocks(problem: Problem, length: int, size: int) -> int:
    """Per head. `find_block` has the same count."""
    if problem.sequences is None:
        return problem.batch * int(triton.cdiv(length, size))
    return length // size + problem.sequences


def _forward_config(config: Config, card: Card) -> Config:
    hides_keys = config.masked or config.has_left or config.has_right  # which takes registers
    if card.is_amd and config.head_dim > (128 if hides_keys else MAX_RESIDENT_DEPTH):
        return dataclasses.replace(config, depth=AMD_CHUNK_DEPTH, chunks_in_a_loop=True)
    # On Hopper, parts would differ in their swizzles: see WITHOUT_WGMMA.
    if card.is_hopper or max(config.head_dim, config.value_dim) > MAX_WIDTH:
        return config
    return with_parts(config, config.int8)


def forward_program(problem: Problem, card: Card, tile: Tile, mode: Mode = EXACT) -> Program:
    blocks = _blocks(problem, problem.queries, tile.rows) * problem.heads * triton.cdiv(problem.value_dim, MAX_WIDTH)
    arguments = forward_arguments(problem, card, tile, mode)
    arguments["Lse"] = FLOATS if problem.needs_lse or problem.needs_grad else None
    arguments["C"] = Constant(_forward_config(arguments["C"].value, card))
    return Program(forward.attention, blocks, arguments, tile.options)


def validation_program(problem: Problem) -> Program:
    assert problem.sequences
    arguments = {
        **dict.fromkeys(("QueryStarts", "KeyStarts"), Pointer(torch.int32, aligned=False)),
        **{name: getattr(problem, name) for name in ("sequences", "queries", "keys")},
    }
    return Program(validation.validate, triton.cdiv(problem.sequences, validation.CHUNK.value), arguments, ASSERTING)


def query_grad_program(problem: Problem, card: Card, tile: Tile) -> Program:
    blocks, data = _blocks(problem, problem.queries, tile.rows) * problem.heads, Pointer(problem.dtype)
    arguments = {
        "upstream": upstream_argument(problem),
        "Stats": FLOATS,
        "QueryGrad": data,
        **common_arguments(problem, card, tile, query_grad=gradient_geometry(problem).query.strides),
    }
    return Program(backward.query_gradient, blocks, arguments, tile.options)


def key_grad_program(problem: Problem, card: Card, tile: Tile) -> Program:
    blocks, data = _blocks(problem, problem.keys, tile.keys) * problem.kv_heads, Pointer(problem.dtype)
    geometry = gradient_geometry(problem)
    arguments = {
        "OutGrad": data,
        "Stats": FLOATS,
        "KeyGrad": data,
        "ValueGrad": data,
        **common_arguments(problem, card, tile, key_grad=geometry.key.strides, value_grad=geometry.value.strides),
    }
    return Program(backward.key_gradient, blocks, arguments, tile.options)


PROGRAMS: dict[str, Callable[[Problem, Card, Tile], Program]] = {
    "forward": forward_program,
    "query_grad": query_grad_program,
    "key_grad": key_grad_program,
}


def _swizzles_differ(problem: Problem, mode: Mode) -> bool:
    """Hopper swizzles a tile in shared memory by the bytes along its dense side, up to 128."""
    if any(strides[3] != 1 for strides in (problem.query_strides, problem.key_strides, problem.value_strides)):
        return True
    row_bytes = (padded(problem.head_dim) * (1 if mode.int8 else 2), padded(problem.value_dim) * 2)
    return min(row_bytes[0], 128) != min(row_bytes[1], 128)


def _capped_hopper_tile(problem: Problem, padded_dim: int, mode: Mode) -> Tile | None:
    """A cap on registers fits more thread blocks on a multiprocessor. Calls that need more would spill under it."""
    if problem.mask or problem.banded or problem.dtype == torch.float32 or problem.keys <= FEW_KEYS:
        return None
    if padded_dim == 128:
        return HOPPER_INT8 if mode.int8 else HOPPER_FIXED_MAX if suits_fixed_max(problem) else None
    return HOPPER_NARROW if padded_dim == 64 and not (problem.dropout_p or problem.slope_strides) else None


def choose_tile(kernel: str, problem: Problem, card: Card, mode: Mode = EXACT) -> Tile:
    padded_dim = padded(max(problem.head_dim, problem.value_dim))
    tile = first_tile(kernel, card, padded_dim, problem.dtype.itemsize, problem.keys, _mask_rows(problem, mode))
    if card.is_hopper and kernel == "forward":
        tile = _capped_hopper_tile(problem, padded_dim, mode) or tile
    if card.is_hopper and _swizzles_differ(problem, mode):
        tile = SMALLEST if problem.dtype == torch.float32 else WITHOUT_WGMMA
    return tile if mode == EXACT else tile._replace(keys=min(tile.keys, mode.key_group or KEY_BLOCK))


def _load(
    kernel: str, problem: Problem, card: Card, mode: Mode = EXACT, tile: Tile | None = None
) -> tuple[Launch, Tile]:
    build = functools.partial(forward_program, mode=mode) if kernel == "forward" else PROGRAMS[kernel]
    *larger, smallest = shrinking(tile or choose_tile(kernel, problem, card, mode))
    for each in larger:
        try:
            return build(problem, card, each).load(card, problem.device), each
        except OutOfResources:
            continue
    return build(problem, card, smallest).load(card, problem.device), smallest


def _allocator(problem: Problem, shape: tuple[int, ...], strides: Strides) -> Allocate:
    empty = allocator(problem.device, problem.dtype, shape, strides)
    # Tokens after the last sequence of a packed call belong to none, and no kernel writes them.
    return empty if problem.sequences is None else lambda: empty().zero_()


def programs(problem: Problem, card: Card, mode: Mode, tile: Tile | None = None) -> list[Program | None]:
    tile = tile or choose_tile("forward", problem, card, mode)
    listing = listing_of(problem, tile, mode)
    return [forward_program(problem, card, tile, mode), listing.program if listing else None]


def prepare(problem: Problem, card: Card, mode: Mode = EXACT, tile: Tile | None = None) -> Dense:
    launch, tile = _load("forward", problem, card, mode, tile)
    new_output, new_lse = _allocator(problem, problem.out_shape, problem.out_strides), lse_allocator(problem)
    wants_lse = problem.needs_lse or problem.needs_grad
    validate = validation_program(problem).load(card, problem.device) if problem.sequences else None
    if problem.sequences is not None:
        new_lse = functools.partial(
            torch.full, problem.out_shape[:3], -math.inf, dtype=torch.float32, device=problem.device
        )

    def run(tensors: Tensors, aids: Aids = NO_AIDS) -> Result:
        out, lse = new_output(), new_lse() if wants_lse else None
        if validate:
            validate(QueryStarts=tensors.query_starts, KeyStarts=tensors.key_starts)
        launch(inputs=tensors, aids=aids, Out=out, Lse=lse)
        return out, lse

    return with_listing(run, problem, card, tile, mode)


def prepare_backward(problem: Problem, card: Card) -> Backward:
    (query_launch, _), (key_launch, _) = _load("query_grad", problem, card), _load("key_grad", problem, card)
    new_query, new_key, new_value = (_allocator(problem, *geometry) for geometry in gradient_geometry(problem))
    dense, new_stats = prepare_upstream(problem), scratch_allocator(problem, 3 * math.prod(problem.out_shape[:3]))

    def run(tensors: Tensors, upstream: Upstream) -> Gradients:
        query_grad, key_grad, value_grad = new_query(), new_key(), new_value()
        upstream, stats = dense(upstream), new_stats()
        query_launch(inputs=tensors, upstream=upstream, Stats=stats, QueryGrad=query_grad)
        key_launch(inputs=tensors, OutGrad=upstream.out_grad, Stats=stats, KeyGrad=key_grad, ValueGrad=value_grad)
        return query_grad, key_grad, value_grad, None

    return run
