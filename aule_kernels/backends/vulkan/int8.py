"""The passes around the int8 shader, in torch operations on the call's own device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from aule_kernels.backends import frames
from aule_kernels.backends.base import Result, full_precision
from aule_kernels.backends.vulkan.pieces import Table
from aule_kernels.backends.vulkan.variants import WORD_BYTES, padded
from aule_kernels.core.problem import Problem, Tensors

MIN_LENGTH = 1024  # below this, the passes cost more than they save


def _in_steps(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to 127, and their scales, both in fp32. It overwrites `values`."""
    scales = torch.linalg.vector_norm(values, math.inf, dim, keepdim=True).clamp_(min=1e-30).div_(127)
    return values.div_(scales).round_(), scales


def _in_words(steps: Tensor, *floats: Tensor) -> Tensor:
    """Each row as int8, in whole words, and then a word that starts with its `floats`."""
    width = padded(steps.shape[3], WORD_BYTES)
    rows = steps.new_zeros((*steps.shape[:3], width + WORD_BYTES), dtype=torch.int8)
    rows[..., : steps.shape[3]] = steps
    rows.view(torch.float32)[..., width // 4 :][..., : len(floats)] = torch.cat(floats, 3)
    return rows


def _seen_in_table(table: Table, bias: Tensor, lists: Tensor) -> Tensor:
    sightings = (bias.flatten() > -frames.HIDDEN_BIAS).int()
    return sightings.new_zeros(table.rows).index_add_(0, lists.flatten(), sightings).view(table.heads, 1, -1) > 0


def attend(
    shader: Callable[..., Result], problem: Problem, table: Table | None, tensors: Tensors, lists: Tensor | None = None
) -> Result:
    with torch.no_grad(), full_precision(problem):
        query, key, value = tensors[:3]
        if table and lists is not None and tensors.mask is not None:  # whose heads lie end to end
            query, key, value = (each.reshape(table.heads, 1, -1, each.shape[3]) for each in (query, key, value))
            seen: Tensor | None = _seen_in_table(table, tensors.mask, lists)
        else:
            seen = frames.seen_keys(problem, tensors.mask)

        def for_queries(of_key_heads: Tensor) -> Tensor:
            return of_key_heads.repeat_interleave(problem.group, 1)

        def only_seen(tokens: Tensor) -> Tensor:
            return tokens if seen is None else tokens.masked_fill_(~seen[..., None], 0)

        frame = frames.frame_of(query, key, seen, problem.scale)
        query, query_scales = _in_steps((query - for_queries(frame.query_centre)).mul_(for_queries(frame.balance)), 3)
        key = only_seen(key - frame.key_centre)
        offsets = key @ frame.query_centre.mT * problem.scale
        key, key_scales = _in_steps(key.div_(frame.balance), 3)
        query, key = _in_words(query, query_scales), _in_words(key, key_scales, offsets)
        value_centre = frames.centre_of(value, seen)
        value, value_scales = _in_steps(only_seen(value - value_centre), 2)

        query, key, value = (
            each.reshape(*given.shape[:3], -1) for each, given in zip((query, key, value), tensors[:3], strict=True)
        )
        out, lse = shader(Tensors(query, key, value.to(torch.int8), tensors.mask), lists)
        assert lse is not None
        # 1 for a row that saw a key. int8 cannot hold a NaN, so it comes back in here.
        spoilt = 0 * (query_scales + for_queries(key_scales.amax(2, keepdim=True)))
        is_filled = (lse.reshape(spoilt.shape) > -math.inf) + spoilt
        scaled = out.reshape(*spoilt.shape[:3], -1) * for_queries(value_scales)
        return out.copy_(scaled.addcmul_(is_filled, for_queries(value_centre)).reshape(out.shape)), None
