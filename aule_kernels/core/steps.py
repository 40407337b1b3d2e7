"""Whether the fast modes may apply to a call: only in the denoiser, and only in the steps of `approximate_range`."""

from typing import NamedTuple

from aule_kernels.core import sampling_loop
from aule_kernels.core.settings import Role

_EVERY_STEP = (0, 1)
_REMEDY = "Set approximate_range=(0, 1) to use them in every step"


class Step(NamedTuple):
    exact: bool
    reason: str = ""  # why it is exact, unless that is what the range asks for
    unknown: bool = False


IN_RANGE, OUT_OF_RANGE = Step(False), Step(True)
NO_DENOISER = Step(True, "fast modes off: they apply only to the denoiser")
NO_LOOP = Step(True, f"fast modes off: no sampling loop shows which step this is. {_REMEDY}", unknown=True)
REPLAYED = Step(True, f"fast modes off: a CUDA graph is replayed in steps that it cannot see. {_REMEDY}", unknown=True)


def find_step(role: Role, span: tuple[float, float], progress: float | None, is_captured: bool) -> Step:
    """`progress` is the share of the run that is done, if a host has said."""
    if role is Role.OTHER_MODEL or sampling_loop.is_beside_the_denoiser():
        return NO_DENOISER
    if span == _EVERY_STEP:
        return IN_RANGE
    if is_captured:
        return REPLAYED
    if progress is None and (progress := sampling_loop.progress()) is None:
        return NO_LOOP
    return IN_RANGE if span[0] <= round(progress, 6) <= span[1] else OUT_OF_RANGE
