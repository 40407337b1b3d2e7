"""The tiles that are timed on the user's own card: a few at first use, and more by `aule tune`.

Each short list has two kinds. The first was fastest on a paced stand-in: few rows to a warp, so that several thread
blocks share a multiprocessor. Pacing may flatter those, so the second has twice the rows, and reads each key for more.
"""

import itertools

import torch

from aule_kernels.backends.triton.portable.config import ALL_REGISTERS, FEW_KEYS, Tile
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.core.problem import HALF_DTYPES, Problem

THREE_BLOCKS, FOUR_BLOCKS = 168, 128  # registers, for so many thread blocks of four warps


def has_variants(problem: Problem) -> bool:
    """For other calls, a faster tile would not repay the time that it takes to compile and time."""
    plain = not (problem.needs_grad or problem.extras)
    return plain and problem.dtype in HALF_DTYPES and problem.keys > FEW_KEYS and _width(problem) <= 128


def _width(problem: Problem) -> int:
    return max(problem.head_dim, problem.value_dim)


def fitted(tile: Tile, problem: Problem) -> Tile:
    """With room in shared memory for a tile of the mask."""
    has_mask_rows = problem.mask is not None and problem.mask.strides[2] != 0
    return (
        tile._replace(keys=min(tile.keys, 64), stages=min(tile.stages, 2), query_in_registers=True)
        if has_mask_rows
        else tile
    )


def _search(first: list[Tile], key_counts: tuple[int, ...]) -> list[Tile]:
    shapes = ((128, 4, ALL_REGISTERS), (128, 8, ALL_REGISTERS), (64, 4, THREE_BLOCKS), (64, 4, ALL_REGISTERS))
    others = [
        Tile(rows, keys, warps, stages, registers, query_in_registers=True)
        for (rows, warps, registers), keys, stages in itertools.product(shapes, key_counts, (2, 3))
    ]
    return list(dict.fromkeys([*first, *others]))


def portable_tiles(problem: Problem, card: Card, wide: bool) -> list[Tile]:
    """Beyond the one that the portable kernel chooses itself."""
    if card.is_amd:
        shapes = itertools.product(((64, 4), (128, 4), (128, 8), (256, 8)), (16, 32, 64))
        return [Tile(rows, keys, warps, 1) for (rows, warps), keys in shapes] if wide else []
    first = [Tile(64, 32, 4, 3, THREE_BLOCKS, query_in_registers=True)] if _width(problem) > 64 else []
    return _search(first, (32, 64)) if wide else first


def span_tiles(problem: Problem, wide: bool) -> list[Tile]:
    """For values that are converted to fp16."""
    registers = FOUR_BLOCKS if _width(problem) <= 64 else THREE_BLOCKS
    first = [Tile(64, 64, 4, 2, registers, query_in_registers=True), Tile(128, 64, 4, 3, ALL_REGISTERS)]
    return _search(first, (32, 64)) if wide else first


def fp16_tiles(problem: Problem, wide: bool) -> list[Tile]:
    if problem.dtype != torch.float16:
        return span_tiles(problem, wide)
    first = [Tile(64, 64, 4, 3, THREE_BLOCKS, query_in_registers=True), Tile(128, 64, 4, 3, ALL_REGISTERS, True)]
    first = first if _width(problem) <= 64 else [Tile(64, 64, 4, 2, ALL_REGISTERS, query_in_registers=True)]
    return _search(first, (32, 64)) if wide else first


def int8_tiles(problem: Problem, card: Card, wide: bool) -> list[Tile]:
    """Of 64 keys at most: a tile shares its scales, and with 128 the error on real heads passes 0.01."""
    if card.is_amd:
        return [Tile(128, 32, 8, 1), *[Tile(128, 64, 8, 1), Tile(64, 32, 4, 1)] * wide]
    registers = THREE_BLOCKS if _width(problem) <= 96 else ALL_REGISTERS
    first = [Tile(64, 64, 4, 3, registers), Tile(128, 64, 4, 3, ALL_REGISTERS)]
    return (
        list(dict.fromkeys(tile._replace(query_in_registers=False) for tile in _search(first, (64,))))
        if wide
        else first
    )
