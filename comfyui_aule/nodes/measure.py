"""Time one denoising step of a ComfyUI model, and find its peak memory."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import comfy.sample
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

import aule_kernels as aule

TIMED_RUNS = 3


@dataclasses.dataclass
class Step:
    seconds: float
    peak_bytes: int | None  # above what was in use when the step began
    output: Tensor


def _watch_peak(device: torch.device) -> Callable[[], int | None]:
    """No allocator keeps a peak for the CPU or for Apple's GPU."""
    accelerator = getattr(torch, device.type, None)
    if accelerator is None or not hasattr(accelerator, "max_memory_allocated"):
        return lambda: None
    accelerator.reset_peak_memory_stats(device)
    before = accelerator.memory_allocated(device)
    return lambda: accelerator.max_memory_allocated(device) - before


def measure_step(model: Any, conditioning: Any, latent: dict[str, Any], progress: Callable[[], None]) -> Step:
    """Only the model is timed: not the loading, nor the first run, which compiles."""
    steps: list[Step] = []

    def timed(executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor
        for _ in range(1 + TIMED_RUNS):
            peak = _watch_peak(x.device)
            output, seconds = aule.Host.timed(lambda: executor(x, *args, **kwargs), x.device)
            steps.append(Step(seconds, peak(), output.float().cpu()))
            progress()
        return output

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "aule_compare", timed)
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"])
    noise = comfy.sample.prepare_noise(samples, 0)
    comfy.sample.sample(
        model, noise, 1, 1.0, "euler", "simple", conditioning, conditioning, samples, disable_pbar=True, seed=0
    )
    seconds = statistics.median(step.seconds for step in steps[1:])
    return Step(seconds, steps[-1].peak_bytes, steps[-1].output)
