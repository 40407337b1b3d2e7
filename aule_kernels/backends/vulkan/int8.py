"""The passes around the int8 shader, in torch operations on the call's own device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from aule_kernels.backends.base import Result, full_precision
from aule_kernels.backends.vulkan.variants import WORD_BYTES, padded
from aule_kernels.core.problem import Problem, Tensors

MIN_LENGTH = 1024  # below this, the passes cost more than they save


def _centred(tokens: Tensor) -> tuple[Tensor, Tensor]:
    centre = tokens.mean(2, keepdim=True, dtype=torch.float32)
    return tokens - centre, centre


def _in_steps(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to 127, and their scales, both in fp32."""
    peaks = torch.linalg.vector_norm(values, math.inf, dim, keepdim=True)
    scales = peaks.float().clamp_(min=1e-30).div_(127)
    return (values / scales).round_(), scales


def _with_scales(steps: Tensor, scales: Tensor) -> Tensor:
    """Each row as int8, in whole words, and then a word that starts with its scale."""
    width = padded(steps.shape[3], WORD_BYTES)
    rows = steps.new_zeros((*steps.shape[:3], width + WORD_BYTES), dtype=torch.int8)
    rows[..., : steps.shape[3]] = steps
    rows.view(torch.float32)[..., width // 4, None] = scales
    return rows


def attend(shader: Callable[..., Result], problem: Problem, tensors: Tensors, lists: Tensor | None = None) -> Result:
    """Softmax ignores the keys' mean, and the values' mean passes through it, so neither takes up any of the 8 bits."""
    with torch.no_grad(), full_precision(problem):
        query, query_scales = _in_steps(tensors.query, 3)
        key, key_centre = _centred(tensors.key)
        key = _with_scales(*_in_steps(key, 3))
        value, value_centre = _centred(tensors.value)
        value, value_scales = _in_steps(value, 2)
        query, value = _with_scales(query, query_scales), value.to(torch.int8)
        out, lse = shader(Tensors(query, key, value, tensors.mask), lists)
        assert lse is not None
        key_centre, value_centre, value_scales = (
            each.repeat_interleave(problem.group, 1) for each in (key_centre, value_centre, value_scales)
        )
        # 1 for a row that saw a key. int8 cannot hold a NaN, so it comes back in here.
        is_filled = (lse[..., None] > -math.inf) + 0 * (query_scales + key_centre.sum(3, keepdim=True))
        return out.copy_((out * value_scales).addcmul_(is_filled, value_centre)), None
