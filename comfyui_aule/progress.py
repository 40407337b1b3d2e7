"""How much of a denoising run is done, for the fast modes."""

import bisect
from typing import Any

_RESOLUTION = 1000


def _share_before(sigma: float, sampling: Any) -> float:
    def is_reached(mark: int) -> bool:
        return bool(sampling.percent_to_sigma(mark / _RESOLUTION) <= sigma * 1.001)

    # A schedule that starts at the largest sigma reaches the first mark at once.
    return max(bisect.bisect_left(range(_RESOLUTION), True, key=is_reached) - 1, 0) / _RESOLUTION


def progress_of(options: dict[str, Any], sampling: Any) -> float | None:
    """A sampler may have only a part of the run, as in img2img or with Wan 2.2's two models."""
    if (sigmas := options.get("sigmas")) is None or (schedule := options.get("sample_sigmas")) is None:
        return None
    step = int((schedule - float(sigmas.max())).abs().argmin())
    start, end = (round(_share_before(float(sigma), sampling), 2) for sigma in (schedule[0], schedule[-1]))
    return start + (end - start) * step / max(len(schedule) - 1, 1)
