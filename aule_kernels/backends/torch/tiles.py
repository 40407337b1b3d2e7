"""Attention in tiles of torch operations: a block of queries against all the keys that it sees.

A tile holds whole rows of scores, so its softmax is the plain one, and memory is linear in the keys.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.base import (
    ROUNDS_SCORES,
    Backward,
    Forward,
    Gradients,
    Kernel,
    Result,
    Upstream,
    compact,
    full_precision,
    new_lse,
    new_output,
)
from aule_kernels.backends.sparse import WithSparse
from aule_kernels.backends.tiling import Segment, blocks, cut, segments
from aule_kernels.backends.torch.slices import SLICED
from aule_kernels.core import dropout
from aule_kernels.core.problem import DTYPES, HALF_DTYPES, UNBOUNDED, Problem, Tensors
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

TILE_SCORES = {"cpu": 2**21}
GPU_TILE_SCORES = 2**25
MIN_ROWS = 64
# Under a window, a taller tile spends most of its work outside the band.
MAX_BANDED_ROWS = 512
# Where a score may be larger than this, 16 bits would round it too coarsely, or overflow.
MAX_16_BIT_SCORE = 256

Index = tuple[slice, ...]


class Tile(NamedTuple):
    segment: Segment
    entries: range  # an unpacked call takes several batch entries at once
    kv_heads: range
    heads: range
    rows: range
    keys: range

    @property
    def batch(self) -> slice:
        return slice(self.segment.batch, self.segment.batch + len(self.entries))

    @property
    def of_queries(self) -> Index:
        return self.batch, cut(self.heads), cut(self.segment.queries[cut(self.rows)])

    @property
    def of_keys(self) -> Index:
        return self.batch, cut(self.kv_heads), cut(self.segment.keys[cut(self.keys)])

    def of_mask(self, mask: Tensor) -> Tensor:
        """A view, still of size 1 wherever the mask broadcasts."""
        mask = mask[(None,) * (4 - mask.ndim)]
        index = (*self.of_queries, cut(self.keys))
        return mask[tuple(part if size > 1 else slice(None) for part, size in zip(index, mask.shape, strict=True))]

    def stacked(self, per_head: Tensor) -> Tensor:
        """Stack the rows of the query heads that share a key head, so that keys are never repeated."""
        return per_head.reshape(len(self.entries), len(self.kv_heads), -1, per_head.shape[-1])

    def per_head(self, stacked: Tensor) -> Tensor:
        return stacked.reshape(len(self.entries), len(self.heads), len(self.rows), -1)


def _tiles(problem: Problem, tensors: Tensors) -> Iterator[Tile]:
    budget = TILE_SCORES.get(problem.device.type, GPU_TILE_SCORES)
    sequences = segments(problem, tensors)
    packed = problem.sequences is not None
    for first in sequences if packed else sequences[:1]:
        if not (first.queries and first.keys):
            continue
        row_budget = budget // (len(first.keys) * problem.group)
        height = min(len(first.queries), max(row_budget, MIN_ROWS), MAX_BANDED_ROWS if problem.banded else budget)
        heads_at_once = max(row_budget // height, 1)
        every_entry = range(first.entry, first.entry + 1) if packed else range(problem.batch)
        for entries in blocks(every_entry, max(heads_at_once // problem.kv_heads, 1)):
            for kv_heads in blocks(range(problem.kv_heads), heads_at_once):
                heads = range(kv_heads.start * problem.group, kv_heads.stop * problem.group)
                for rows in blocks(range(len(first.queries)), height):
                    if keys := first.visible_keys(problem, rows):
                        check_cancel()
                        yield Tile(sequences[entries.start], entries, kv_heads, heads, rows, keys)


class Softmax(NamedTuple):
    weights: Tensor
    lse: Tensor | None
    capped: Tensor | None  # tanh(score / softcap), which the backward pass differentiates
    keep: Tensor | None  # dropout's factors


def _softmax(problem: Problem, tensors: Tensors, tile: Tile, query: Tensor, key: Tensor, with_lse: bool) -> Softmax:
    arange = functools.partial(torch.arange, device=problem.device)
    scores = tile.per_head(query * problem.scale @ key.mT)
    capped = keep = None
    if problem.softcap:
        capped = scores.div_(problem.softcap).tanh_()
        scores = capped * problem.softcap
    clipped = not tile.segment.sees_all(problem, tile.rows, tile.keys)
    if clipped or tensors.slopes is not None:
        positions = arange(tile.rows.start, tile.rows.stop) + tile.segment.shift
        ahead = arange(tile.keys.start, tile.keys.stop) - positions[:, None]
        if tensors.slopes is not None:
            slopes = tensors.slopes.expand(problem.sequences or problem.batch, problem.heads)
            scores -= slopes[cut(tile.entries), cut(tile.heads), None, None] * ahead.abs()
        if problem.right != UNBOUNDED:
            scores.masked_fill_(ahead > problem.right, -math.inf)
        if problem.left != UNBOUNDED:
            scores.masked_fill_(ahead < -problem.left, -math.inf)
    if tensors.mask is not None:
        mask = tile.of_mask(tensors.mask)
        scores = scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
    if tensors.seed is not None:
        heads = arange(tile.heads.start, tile.heads.stop)
        streams = arange(tile.entries.start, tile.entries.stop)[:, None] * problem.heads + heads
        keep = dropout.kept(tensors.seed, problem.dropout_p, streams, tile.rows, tile.keys).to(scores.dtype)
        keep *= dropout.rescale(problem.dropout_p)

    weights = scores.softmax(-1)
    ends = (tile.segment.visible_keys(problem, end) for end in (tile.rows[:1], tile.rows[-1:]))
    may_be_blind = tensors.mask is not None or not all(ends)
    if not (with_lse or may_be_blind):
        return Softmax(weights, None, capped, keep)
    row_max = scores.amax(-1)
    # The largest weight is 1 over the row's sum.
    lse = torch.where(row_max == -math.inf, row_max, row_max - weights.amax(-1).log()) if with_lse else None
    if may_be_blind:
        weights.masked_fill_(row_max[..., None] == -math.inf, 0)
    return Softmax(weights, lse, capped, keep)


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Once, and not by every product. A GPU's matrix library also cannot index a very large stride."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _forward(problem: Problem, tensors: Tensors, in_16_bits: bool = False) -> Result:
    dtype = problem.dtype if in_16_bits else torch.promote_types(problem.dtype, torch.float32)
    with_lse = problem.needs_lse or problem.needs_grad
    out, lse = new_output(problem).zero_(), new_lse(problem).fill_(-math.inf) if with_lse else None
    with torch.no_grad(), full_precision(problem):
        keys, values = _dense(tensors.key, dtype), _dense(tensors.value, dtype)
        for tile in _tiles(problem, tensors):
            query = tile.stacked(tensors.query[tile.of_queries].to(dtype))
            weights, tile_lse, _, keep = _softmax(problem, tensors, tile, query, keys[tile.of_keys], with_lse)
            if lse is not None and tile_lse is not None:
                lse[tile.of_queries] = tile_lse
            if keep is not None:
                weights *= keep
            out[tile.of_queries] = tile.per_head(tile.stacked(weights) @ values[tile.of_keys])
    return out, lse


def _backward(problem: Problem, tensors: Tensors, upstream: Upstream) -> Gradients:
    exact = torch.promote_types(problem.dtype, torch.float32)
    mask = tensors.mask if problem.mask and problem.mask.needs_grad else None
    with torch.no_grad(), full_precision(problem):
        keys, values = _dense(tensors.key, exact), _dense(tensors.value, exact)
        query_grad, key_grad, value_grad = (torch.zeros_like(tensor) for tensor in (tensors.query, keys, values))
        mask_grad = None if mask is None else torch.zeros_like(mask, dtype=exact)
        for tile in _tiles(problem, tensors):
            query, out_grad = (tile.stacked(t[tile.of_queries].to(exact)) for t in (tensors.query, upstream.out_grad))
            weights, _, capped, keep = _softmax(problem, tensors, tile, query, keys[tile.of_keys], with_lse=False)
            dropped = weights if keep is None else weights * keep
            value_grad[tile.of_keys] += tile.stacked(dropped).mT @ out_grad

            score_grad = tile.per_head(out_grad @ values[tile.of_keys].mT).mul_(dropped)
            offset = score_grad.sum(-1, keepdim=True)
            if upstream.lse_grad is not None:
                offset -= upstream.lse_grad[tile.of_queries][..., None]
            score_grad.addcmul_(weights, offset, value=-1)
            if mask_grad is not None:
                tile.of_mask(mask_grad).add_(score_grad.sum_to_size(tile.of_mask(mask_grad).shape))
            if capped is not None:
                score_grad *= 1 - capped * capped
            score_grad = tile.stacked(score_grad.mul_(problem.scale))
            query_grad[tile.of_queries] = tile.per_head(score_grad @ keys[tile.of_keys])
            key_grad[tile.of_keys] += score_grad.mT @ query
    if mask is not None and mask_grad is not None:
        mask_grad = mask_grad.to(mask.dtype)
    return query_grad, key_grad.to(problem.dtype), value_grad.to(problem.dtype), mask_grad


def _fits_16_bits(problem: Problem, tensors: Tensors) -> bool:
    """By a bound on the scores, and on the scaled queries. It waits for the device, once."""
    query, key = (
        torch.linalg.vector_norm(each.detach(), dim=3, dtype=torch.float32).amax()
        for each in (tensors.query, tensors.key)
    )
    bound = query * abs(problem.scale) * key.clamp(min=1)
    if tensors.mask is not None and tensors.mask.is_floating_point():
        bound = bound + compact(tensors.mask.detach()).nan_to_num(neginf=0).abs_().amax()
    return bool(bound <= MAX_16_BIT_SCORE)


class HalfTiledKernel(WithSparse):
    """The tiles with 16-bit products and scores, which a GPU computes several times as fast."""

    name, detail = "tiles", "16-bit"
    dtypes = HALF_DTYPES
    takes_extras = False
    trains = False
    capturable = False

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        checks = {"its log-sum-exp would be coarse": problem.needs_lse, ROUNDS_SCORES: settings.fp32_scores}
        return super().refusals(problem, settings) + [reason for reason, holds in checks.items() if holds]

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        return lambda tensors: _forward(problem, tensors, _fits_16_bits(problem, tensors))


HALF_TILES = HalfTiledKernel()


class TiledKernel(WithSparse):
    name = "tiles"
    dtypes = DTYPES
    differentiates_masks = True

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        on_gpu = () if problem.device.type == "cpu" else (SLICED, HALF_TILES)
        taking = [kernel for kernel in on_gpu if not kernel.refusals(problem, settings)]
        return (
            *(rival for kernel in taking for rival in kernel.rivals(problem, settings)),
            *super().rivals(problem, settings),
        )

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        return functools.partial(_forward, problem)

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        return functools.partial(_backward, problem)
