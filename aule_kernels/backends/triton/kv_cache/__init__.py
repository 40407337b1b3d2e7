"""Attention to a KV cache, whose pages are read in place. Triton itself is imported on first use."""

from collections.abc import Callable

import torch

from aule_kernels.backends.base import Result
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors
from aule_kernels.core.problem import Problem

NAME = "kv_cache"
MAX_HEAD_DIM = 256

CachedForward = Callable[[CacheTensors], Result]


def refusal(problem: Problem) -> str | None:
    if problem.dtype == torch.float64:
        return "float64 is not supported"
    return f"head_dim {problem.head_dim} is above {MAX_HEAD_DIM}" if problem.head_dim > MAX_HEAD_DIM else None


def prepare(call: CacheTensors, options: CacheOptions, problem: Problem) -> CachedForward:
    """For every call with these shapes and strides. It keeps none of the tensors."""
    from aule_kernels.backends.triton.kv_cache import plan

    return plan.prepare(call, options, problem, card_of(problem.device))
