"""The passes around the int8 shader, in torch operations on the call's own device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from aule_kernels.backends.base import Result, full_precision
from aule_kernels.backends.vulkan.variants import WORD_BYTES
from aule_kernels.core.problem import Problem, Tensors

MAX_HEAD_DIM = 128
MIN_LENGTH = 1024  # below this, the passes cost more than they save


def _centred(tokens: Tensor) -> tuple[Tensor, Tensor]:
    centre = tokens.mean(2, keepdim=True, dtype=torch.float32)
    return tokens - centre, centre


def _quantised(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    scales = torch.linalg.vector_norm(values, math.inf, dim, keepdim=True).clamp_(min=1e-30) / 127
    return (values / scales).round_().to(torch.int8), scales


def _with_scales(steps: Tensor, scales: Tensor) -> Tensor:
    """Each row in whole words, and then its scale's bytes."""
    scale_bytes = scales.flatten().view(torch.int8).view(*scales.shape[:3], 4)
    return torch.cat([pad(steps, (0, -steps.shape[3] % WORD_BYTES)), scale_bytes], 3)


def attend(shader: Callable[..., Result], problem: Problem, tensors: Tensors, lists: Tensor | None = None) -> Result:
    """Softmax ignores the keys' mean, and the values' mean passes through it, so neither takes up any of the 8 bits."""
    with torch.no_grad(), full_precision(problem):
        query, query_scales = _quantised(tensors.query.float(), 3)
        key, key_centre = _centred(tensors.key)
        key = _with_scales(*_quantised(key, 3))
        value, value_centre = _centred(tensors.value)
        value, value_scales = _quantised(value, 2)
        out, lse = shader(Tensors(_with_scales(query, query_scales), key, value, tensors.mask), lists)
        assert lse is not None
        key_centre, value_centre, value_scales = (
            each.repeat_interleave(problem.group, 1) for each in (key_centre, value_centre, value_scales)
        )
        # 1 for a row that saw a key. int8 cannot hold a NaN, so it comes back in here.
        is_filled = (lse[..., None] > -math.inf) + 0 * (query_scales + key_centre.sum(3, keepdim=True))
        return out.copy_((out * value_scales).addcmul_(is_filled, value_centre)), None
