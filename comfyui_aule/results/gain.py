"""How much faster attention was than what it replaced: a few calls of each shape are timed both ways."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import comfy.model_management
import torch
from torch import Tensor

import aule_kernels as aule

SAMPLES = 3
ENOUGH_SECONDS = 0.1  # of the replaced attention, for one shape
_STOPGAPS = {aule.Cause.COMPILING, aule.Cause.DEVICE_BUSY}


@dataclasses.dataclass(eq=False)
class Timing:
    """The seconds of one kind of call. Noise only adds, so the least counts."""

    ours: float = math.inf
    replaced: float = math.inf
    samples_left: int = SAMPLES
    served_by: str = ""  # known once a call has paid for any compile and race

    def sample(self, ours: Callable[[], Tensor], replaced: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Returns our result."""
        if self.served_by not in ("", "host"):
            try:  # first, so that its result is freed before ours is made
                self.replaced = min(self.replaced, aule.Host.timed(replaced, device)[1])
            except comfy.model_management.OOM_EXCEPTION:
                self.samples_left = 0
        with aule.record() as report:
            out, seconds = aule.Host.timed(ours, device)
        if self.served_by:
            self.ours = min(self.ours, seconds)
            self.replaced = self.ours if self.served_by == "host" else self.replaced
            self.samples_left = 0 if self.replaced > ENOUGH_SECONDS else self.samples_left - 1
        elif _STOPGAPS.isdisjoint(map(aule.Cause.of, report.fallbacks)):
            self.served_by = next(iter(report.calls), "host")
        return out


def describe(calls: Mapping[Timing, int]) -> str:
    """Empty if no kind of call was timed."""
    known = {timing: count for timing, count in calls.items() if math.isfinite(timing.ours + timing.replaced)}
    if not known:
        return ""
    ours = sum(timing.ours * count for timing, count in known.items())
    replaced = sum(timing.replaced * count for timing, count in known.items())
    saved = abs(replaced - ours)
    seconds = f"{saved:.0f}" if saved >= 10 else f"{saved:.1f}" if saved >= 0.1 else f"{saved:.2f}"
    return f"attention {replaced / ours:.2f}x as fast, {seconds} s {'saved' if replaced >= ours else 'lost'} (estimate)"
