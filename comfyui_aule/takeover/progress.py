"""How much of a denoising run is done, for the fast modes."""

import bisect
from typing import Any

_RESOLUTION = 1000


def progress_of(options: dict[str, Any], sampling: Any) -> float | None:
    """From the noise that is left, like ComfyUI's own `start_percent` widgets.

    A sampler may have only a part of the run and cannot know how many steps the others have. Its sigma is the one
    measure that stays the same wherever the run is split.
    """
    if (sigmas := options.get("sigmas")) is None:
        return None
    sigma = float(sigmas.max())
    mark = bisect.bisect_left(
        range(_RESOLUTION), True, key=lambda m: sampling.percent_to_sigma(m / _RESOLUTION) <= sigma
    )
    return round(mark / _RESOLUTION, 2)
