"""An approximate call's own error, from a few rows of each head that are computed again exactly."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from aule_kernels.backends.base import Result
from aule_kernels.core.problem import Options, Problem, Tensors
from aule_kernels.core.report import PendingErrors

ROWS = 256  # a GPU does about this many in the time that it takes to read the keys and values
TIME_SHARE = 0.01  # of the approximate calls' time, by their arithmetic. Timed, the checks take half as much again
GPU_LAUNCH_FLOPS = 2e10  # what a large GPU could compute while a check's small kernels are launched
# Where only the data can tell, the share of exact attention's time that a call is taken to need.
INT8_SHARE, ADAPTIVE_SHARE = 0.5, 0.25

# Not every n-th call, which would fall in with a model's layers and always miss some.
_dice = random.Random(0)


def chance(problem: Problem, approximations: tuple[str, ...], sparsity: float) -> float:
    """The share of these calls that can be checked within TIME_SHARE."""
    rows = problem.queries * (INT8_SHARE if "int8" in approximations else 1.0)
    if "sparse" in approximations:
        rows *= 1 - sparsity if sparsity else ADAPTIVE_SHARE
    if problem.device.type == "cpu":
        return TIME_SHARE * rows / ROWS
    row_flops = 2 * problem.batch * problem.heads * problem.keys * (problem.head_dim + problem.value_dim)
    return TIME_SHARE * rows / (ROWS + GPU_LAUNCH_FLOPS / row_flops)


def is_drawn(chance: float) -> bool:
    return _dice.random() < chance


def _mask_of(rows: slice, problem: Problem, mask: Tensor | None) -> Tensor | None:
    """With causality in it, since the rows no longer sit at their positions."""
    if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
        mask = mask[..., rows, :]
    if not problem.causal:
        return mask
    positions = torch.arange(problem.queries, device=problem.device)[rows, None] + problem.shift
    is_visible = torch.arange(problem.keys, device=problem.device) <= positions
    if mask is None:
        return is_visible
    return mask & is_visible if mask.dtype == torch.bool else mask.where(is_visible, -math.inf)


def _without_waiting(errors: Tensor) -> PendingErrors:
    if errors.device.type != "cuda":
        return PendingErrors(lambda: errors.device.type == "cpu", errors.tolist)
    # Not kept on the GPU: a compiled graph's memory pool allows no survivors.
    on_host = errors.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(errors.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return on_host.tolist()

    return PendingErrors(copied.query, read)


def measure(
    problem: Problem, tensors: Tensors, out: Tensor, attend_exactly: Callable[[Tensors, Options], Result]
) -> PendingErrors:
    """Each head's relative L2 error."""
    step = problem.queries // ROWS | 1  # an odd one does not fall in with the width of a picture
    rows = slice(step // 2, None, step)
    with torch.no_grad():
        sample = Tensors(tensors.query[:, :, rows], tensors.key, tensors.value, _mask_of(rows, problem, tensors.mask))
        exact = attend_exactly(sample, Options(scale=problem.scale))[0].float()
        missed, whole = (torch.linalg.vector_norm(each, dim=(2, 3)) for each in (out[:, :, rows] - exact, exact))
        return _without_waiting((missed / whole.clamp(min=1e-30)).flatten())
