"""From a time on a paced stand-in to the speed that it predicts for an RTX 4090."""

from typing import NamedTuple

import torch

from aule_kernels.backends.triton.runtime.card import GEFORCE_CYCLES, card_of, is_paced
from aule_kernels.bench.workloads import Workload

CAVEAT = (
    "TOP/s are a prediction for an RTX 4090, and not a measurement of one. torch's kernels are not paced, "
    "so there is no ratio."
)
RTX_4090_GIGACYCLES = 128 * 2.7  # of all its multiprocessors, under load
_SCHEDULERS = 4
_OPERATIONS = {"f32": 4096, "f16": 4096, "s32": 8192}  # of one matrix instruction


class Prediction(NamedTuple):
    predicted_tops: float | None = None
    share_of_ceiling: float | None = None


def ceiling(kernel: str, dtype: str) -> float:
    """In TOP/s, if only the matrix instructions of its quickest loop took time."""
    values = "s32" if "8bit" in kernel else "f16" if "fp16_sums" in kernel else "f32"
    scores = "s32" if "+int8" in kernel else values if dtype == "bfloat16" else "f32"
    cycles = sum(GEFORCE_CYCLES[sums] / _OPERATIONS[sums] for sums in (scores, values)) / 2
    return RTX_4090_GIGACYCLES * _SCHEDULERS / cycles / 1e3


def predict(workload: Workload, kernel: str, seconds: float, device: torch.device) -> Prediction:
    """`kernel` is as a report names it."""
    if not (is_paced() and kernel.startswith("triton/") and (card := card_of(device)).pace):
        return Prediction()
    tops = workload.flops / seconds / 1e12 * RTX_4090_GIGACYCLES / (card.processors * card.pace.gigahertz)
    has_ceiling = "+sparse" not in kernel and workload.dtype != "float32"
    return Prediction(tops, tops / ceiling(kernel, workload.dtype) if has_ceiling else None)
