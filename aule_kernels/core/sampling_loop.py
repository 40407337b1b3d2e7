"""How far the sampling loop that led to this call has come.

Models are told their timestep under many names, scaled or reversed, so they are not asked. The loop is among the
callers, with its scheduler. Nothing is hooked and nothing is kept, so there is nothing to go stale after an interrupt.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor

# A loop may decode a preview or encode a prompt between its steps.
_NOT_DENOISERS = ("diffusers.models.autoencoders.", "transformers.models.")


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(4096)
def _may_hold_a_loop(code: CodeType) -> bool:
    names = " ".join((*code.co_names, *code.co_varnames, *code.co_freevars)).lower()
    return "sched" in names or "timesteps" in names


def _variables(frame: FrameType) -> list[Any]:
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 this is a copy that stays on the frame, where it would keep a step's tensors alive. The three
    # references are the frame's, ours and the argument: one more is the function's own `locals()`.
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) == 3:
        variables.clear()
    return values


def _is_scheduler(value: Any) -> bool:
    has_methods = hasattr(type(value), "set_timesteps") and hasattr(type(value), "step")
    return has_methods and isinstance(getattr(value, "timesteps", None), Tensor)


def _schedulers(values: list[Any]) -> Iterator[Any]:
    """Bare, or in a pipeline. Those that have no schedule yet are left out."""
    for value in values:
        if not issubclass(kind := type(value), (Tensor, type, ModuleType)) and kind.__dictoffset__:
            held = (each for name, each in vars(value).copy().items() if "scheduler" in str(name))
            yield from filter(_is_scheduler, (value, *held))


def _steps_in_hand(timesteps: Tensor, values: list[Any]) -> set[int]:
    """`for t in timesteps` yields views, whose addresses tell their places without a wait for the GPU."""
    stride = timesteps.stride(0) * timesteps.element_size() if timesteps.ndim == 1 else 0
    scalars = (each for each in values if type(each) is Tensor and each.ndim == 0 and each.device == timesteps.device)
    places = (divmod(each.data_ptr() - timesteps.data_ptr(), stride) for each in scalars if stride)
    return {step for step, remainder in places if 0 <= step < len(timesteps) and not remainder}


def _progress(schedulers: list[Any], values: list[Any]) -> float | None:
    in_hand = [(scheduler, _steps_in_hand(scheduler.timesteps, values)) for scheduler in schedulers]
    shares = set()
    for scheduler, steps in [pair for pair in in_hand if pair[1]] or in_hand:
        # Most schedulers count their steps, from the end of the first one on.
        if (counted := getattr(scheduler, "step_index", None)) is not None:
            steps = {counted}
        shares |= {step / len(scheduler.timesteps) for step in steps if step < len(scheduler.timesteps)}
    return shares.pop() if len(shares) == 1 else None


def progress() -> float | None:
    """The share of its steps that are done. None if there is no loop, or it does not show which step it is at."""
    for frame in _callers():
        if _may_hold_a_loop(frame.f_code) and frame.f_globals is not globals():
            values = _variables(frame)
            if schedulers := list(_schedulers(values)):
                return _progress(schedulers, values)
    return None


def is_beside_the_denoiser() -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_NOT_DENOISERS) for frame in _callers())
