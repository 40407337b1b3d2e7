"""Which calls a fast mode takes, on any back end."""

from collections.abc import Mapping
from typing import Literal

from aule_kernels.core.problem import Problem

MAX_HEAD_DIM = 128


def objection(name: Literal["int8", "sparse"], problem: Problem, shortest: int, own: Mapping[str, bool]) -> str | None:
    """Below `shortest`, its passes cost more than they save. `own` are the back end's further objections."""
    width, is_short = max(problem.head_dim, problem.value_dim), min(problem.queries, problem.keys) < shortest
    checks = {
        f"head_dim {width} is above {MAX_HEAD_DIM}": width > MAX_HEAD_DIM,
        "it is inference-only": problem.needs_grad,
        "the call needs an exact log-sum-exp": problem.needs_lse,
        **dict.fromkeys((f"no support for {extra}" for extra in problem.extras), True),
    }
    if name == "sparse":
        has_mask_rows = problem.mask is not None and problem.mask.strides[2] != 0
        checks["the call is short, or cross-attention"] = is_short
        checks["the call is causal, or has a mask for each query"] = problem.banded or has_mask_rows
    else:
        checks["the call is short"] = is_short
    return next((why for why, holds in (checks | dict(own)).items() if holds), None)
