"""The fast path: a softmax whose maximum is fixed at 0, so that a tile is two products and one exp.

Tiles are transposed, keys by queries, and cut into panels. On AVX-512, OpenBLAS multiplies a small enough
panel straight from its operands, at 90% of the core's peak; a larger one it packs first, and reaches 65%.
One batched matmul covers all the panels of a tile, so Python's share stays small.
"""

import functools
import math
import sys
from typing import NamedTuple

import numpy as np

from aule_kernels.backends.cpu import threads
from aule_kernels.backends.cpu.head import Floats, Head, Softmax

TILE_ROWS = 256
TILE_KEYS = 512
PANEL_ROWS = 64
SMALL_PRODUCT = 10**6  # OpenBLAS's limit, in multiply-adds
# Sums between these show that no weight that matters overflowed or underflowed.
SAFE_SUMS = (2.0**-40, 2.0**120)
# A key's bias becomes a factor on its value. Beyond this, the factor could underflow where its weight matters.
MAX_KEY_BIAS = 20
LOG2_E = math.log2(math.e)


class Recipe(NamedTuple):
    panels: bool
    base_two: bool


@functools.cache
def _recipe() -> Recipe:
    """NumPy's exp2 beats its exp where it has Intel's SVML, and is a scalar loop elsewhere."""
    avx512 = threads.blas_architecture() in ("SkylakeX", "Cooperlake", "SapphireRapids")
    return Recipe(panels=avx512, base_two=avx512 and sys.platform == "linux")


def _aligned(*shape: int) -> Floats:
    """On a cache line: a vector that straddles two costs two loads."""
    size = math.prod(shape)
    memory = np.empty(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


def _evenly(total: int, most: int) -> tuple[int, int]:
    """The fewest equal parts that cover `total`, and their size."""
    parts = -(-total // max(most, 1))
    return parts, -(-total // parts)


def _pack(key: Floats, value: Floats, factors: Floats | None) -> tuple[Floats, Floats]:
    """Whole tiles of panels, padded with zeros. The values gain a column of ones, to sum the weights."""
    (length, depth), width = key.shape, value.shape[1]
    budget = SMALL_PRODUCT // PANEL_ROWS if _recipe().panels else sys.maxsize
    tiles, tile_keys = _evenly(length, TILE_KEYS)
    key_parts, part_keys = _evenly(tile_keys, budget // depth)
    tile_keys = key_parts * part_keys
    value_parts, part_width = _evenly(width + 1, budget // tile_keys)

    keys = np.empty((tiles * tile_keys, depth), np.float32)
    keys[:length], keys[length:] = key, 0
    values = np.empty((tiles, value_parts * part_width, tile_keys), np.float32)
    staged = np.zeros((tile_keys, value_parts * part_width), np.float32)  # transposing a strided view is slow
    for index in range(tiles):
        tile = value[index * tile_keys :][:tile_keys]
        staged[: len(tile), :width], staged[: len(tile), width], staged[len(tile) :] = tile, 1, 0
        values[index] = staged.T
        if factors is not None:
            values[index, :, : len(tile)] *= factors[index * tile_keys :][:tile_keys]
    return keys.reshape(tiles, key_parts, part_keys, depth), values.reshape(tiles, value_parts, part_width, tile_keys)


def fixed_max_softmax(head: Head, rows: range, query: Floats, key: Floats, value: Floats) -> Softmax | None:
    """None if the scores proved too far from 0. An additive mask must be the same for every query."""
    bias = head.key_bias
    if bias is not None and not ((np.abs(bias) <= MAX_KEY_BIAS) | (bias == -np.inf)).all():
        return None
    recipe, width = _recipe(), value.shape[1]
    keys, values = _pack(key, value, None if bias is None else np.exp(bias))
    tile_keys = values.shape[3]
    height = PANEL_ROWS if recipe.panels else _evenly(len(rows), 2 * TILE_ROWS)[1]
    groups, panels = _evenly(-(-len(rows) // height), TILE_ROWS // height)
    padded = np.zeros((groups, panels, height, query.shape[1]), np.float32)
    exp, unit = (np.exp2, LOG2_E) if recipe.base_two else (np.exp, 1)
    scale = np.float32(head.problem.scale * unit)
    np.multiply(query, scale, out=padded.reshape(-1, query.shape[1])[: len(rows)])

    queries, scores = _aligned(panels, 1, query.shape[1], height), _aligned(panels, *keys.shape[1:3], height)
    weights = scores.reshape(panels, 1, tile_keys, height)
    sums, product = (_aligned(panels, *values.shape[1:3], height) for _ in range(2))
    result = np.empty((groups, panels, height, values.shape[1] * values.shape[2]), np.float32)
    hides = (head.mask is not None and bias is None) or head.problem.banded
    for group in range(groups):
        own_rows = rows[group * panels * height :][: panels * height]
        visible = head.segment.visible_keys(head.problem, own_rows)
        queries[:, 0] = padded[group].transpose(0, 2, 1)
        sums.fill(0)
        for tile in range(visible.start // tile_keys, -(-visible.stop // tile_keys)) if visible else ():
            exp(np.matmul(keys[tile], queries, out=scores), out=scores)
            if hides:
                _hide(head, weights, own_rows, range(len(key))[tile * tile_keys :][:tile_keys])
            sums += np.matmul(values[tile], weights, out=product)
        result[group] = sums.reshape(panels, -1, height).transpose(0, 2, 1)
        if not sums.max() < SAFE_SUMS[1]:
            return None

    out, row_sum = (result.reshape(-1, result.shape[3])[: len(rows), part] for part in (slice(width), width))
    return Softmax(out, row_sum, 0.0) if row_sum.min() > SAFE_SUMS[0] and result.min() > -SAFE_SUMS[1] else None


def _hide(head: Head, weights: Floats, rows: range, keys: range) -> None:
    height = weights.shape[3]
    for panel in range(-(-len(rows) // height) if keys else 0):
        own = rows[panel * height :][:height]
        head.hide(weights[panel, 0, : len(keys), : len(own)].T, own, keys, fill=0)
