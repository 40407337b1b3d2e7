"""The specialisation of each shader for a problem and a device. The order of the constants is the shaders'."""

from typing import NamedTuple

import torch

from aule_kernels.backends.vulkan.driver.adapter import NVIDIA, Adapter
from aule_kernels.backends.vulkan.driver.work import Columns, Variant
from aule_kernels.core.problem import Problem, dtype_name

FEW_KEYS = 128
WORD_BYTES = 16
MATRIX_SLICE = 128  # of the values, where a head is over twice as wide

_SCALAR_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Timed on an H100. Wide heads leave no registers for prefetching keys, and more keys share each chunk of queries.
_WIDE_ON_NVIDIA = (128, 8, 512, False)


class MatrixTile(NamedTuple):
    subgroups: int
    row_tiles: int  # for each subgroup
    keys: int
    stages: int = 1
    fuses_scale: bool = False


# By the widest head that each is for. Timed on an H100, where a few registers decide how many subgroups fit.
_MATRIX_ON_NVIDIA = {48: MatrixTile(4, 2, 64), 64: MatrixTile(4, 2, 32, 2, fuses_scale=True), 128: MatrixTile(8, 1, 64)}


def padded(columns: int, multiple: int = 8) -> int:
    return -(-columns // multiple) * multiple


def _columns(problem: Problem) -> Columns:
    return Columns(padded(problem.head_dim), padded(problem.value_dim), problem.dtype.itemsize)


def _common(problem: Problem, columns: Columns, invocations: int, keys: int, listed: bool) -> tuple[int, ...]:
    return invocations, columns.depth, columns.width, keys, problem.mask is not None, problem.causal, listed


def scalar_variant(
    problem: Problem, listed: bool, keys: int, max_chunk: int, value_vectors: int, prefetch: bool = True
) -> Variant:
    depth_vectors, width_vectors = padded(problem.head_dim) // 4, padded(problem.value_dim) // 4
    chunk = max(size for size in range(2, max_chunk + 1, 2) if depth_vectors % size == 0)
    slices = -(-width_vectors // 32)
    own_columns = -(-width_vectors // (8 * slices))
    value_keys = max(size for size in (4, 8, 16, 32) if size * 8 * own_columns <= value_vectors)
    vectors = max((64 + keys) * (chunk + 1), keys * 17 + value_keys * 8 * own_columns)
    own = (_SCALAR_DTYPES.index(problem.dtype), chunk, value_keys, own_columns, vectors, prefetch)
    constants = (*_common(problem, _columns(problem), 128, keys, listed), *own)
    return Variant("scalar", constants, _columns(problem), 64, slices, 0, 16 * (vectors + 128))


def scalar(problem: Problem, adapter: Adapter, listed: bool) -> Variant:
    """The first that fits. The last fits the 16 KiB of shared memory that every device has."""
    shapes = [(64, 10, 512, True), (32, 8, 256, True)]
    if adapter.vendor == NVIDIA and problem.value_dim > 64:
        shapes.insert(0, _WIDE_ON_NVIDIA)
    variants = [scalar_variant(problem, listed, *shape) for shape in shapes]
    return next((variant for variant in variants if variant.shared_bytes <= adapter.shared_bytes), variants[-1])


def int8(problem: Problem, adapter: Adapter, listed: bool) -> Variant | None:
    """None if it does not fit the device's shared memory."""
    columns = Columns(padded(problem.head_dim, WORD_BYTES) + WORD_BYTES, padded(problem.value_dim, WORD_BYTES), 1)
    row_words = 64 * (columns.depth // WORD_BYTES | 1)
    shared_bytes = WORD_BYTES * (row_words + max(row_words, 4 * padded(columns.width, 32)) + 16 * 17 + 128)
    variant = Variant("int8", _common(problem, columns, 128, 64, listed), columns, 64, 1, 0, shared_bytes)
    return variant if shared_bytes <= adapter.shared_bytes else None


def matrix_variant(
    problem: Problem,
    adapter: Adapter,
    listed: bool,
    tile: MatrixTile,
    same_layout: bool | None = None,
) -> Variant:
    """With None for `same_layout`, the shader finds out."""
    subgroups, row_tiles, keys, stages, fuses_scale = tile
    m, n = dict(adapter.matrix_shapes)[dtype_name(problem.dtype)]
    columns = _columns(problem)
    own_width = min(columns.width, MATRIX_SLICE) if max(columns[:2]) > 2 * MATRIX_SLICE else columns.width
    shared_bytes = (
        stages * keys * (2 * (padded(columns.depth, n) + padded(own_width, n)) + 32)
        + m * n * (4 + 6 * subgroups)
        + 4 * m * subgroups
    )
    layout = 2 if same_layout is None else int(same_layout)
    own = (m, n, subgroups, adapter.lanes, row_tiles, layout, adapter.kind == "software", own_width)
    constants = (*_common(problem, columns, subgroups * adapter.lanes, keys, listed), *own, stages, fuses_scale)
    module = f"matrix_{dtype_name(problem.dtype)}"
    slices = -(-columns.width // own_width)
    return Variant(module, constants, columns, subgroups * row_tiles * m, slices, adapter.lanes, shared_bytes)


def matrix(problem: Problem, adapter: Adapter, listed: bool) -> Variant | None:
    """None if even the smallest tile does not fit the device's shared memory."""
    widest = max(problem.head_dim, problem.value_dim)
    shapes = [MatrixTile(4, 1, 32), MatrixTile(4, 1, 16)]  # for few keys and small GPUs
    if adapter.kind == "software":  # whose time to compile grows with the unrolling
        del shapes[0]
    elif adapter.vendor == NVIDIA and (listed or problem.keys > FEW_KEYS) and widest <= 128:
        shapes.insert(0, next(tile for most, tile in _MATRIX_ON_NVIDIA.items() if widest <= most))
    same_layout = True if adapter.vendor == NVIDIA else None  # the first-use check would catch a change
    variants = (matrix_variant(problem, adapter, listed, shape, same_layout) for shape in shapes)
    return next((variant for variant in variants if variant.shared_bytes <= adapter.shared_bytes), None)
