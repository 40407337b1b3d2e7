"""Time one denoising step of a ComfyUI model, and find its peak memory."""

import contextlib
import dataclasses
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import comfy.sample
import psutil
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

TIMED_RUNS = 3


@dataclasses.dataclass
class Step:
    seconds: float
    peak_bytes: int  # above what was in use when the step began
    output: Tensor


@contextlib.contextmanager
def _peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    accelerator = getattr(torch, device.type, None)
    if accelerator is not None and hasattr(accelerator, "max_memory_allocated"):
        accelerator.reset_peak_memory_stats(device)
        before = accelerator.memory_allocated(device)
        yield lambda: accelerator.max_memory_allocated(device) - before
        return
    # No allocator keeps a peak for the CPU or for Apple's GPU, so watch.
    in_use = torch.mps.current_allocated_memory if device.type == "mps" else lambda: psutil.Process().memory_info().rss
    samples, done = [in_use()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(in_use())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        done.set()
        watcher.join()


def measure_step(model: Any, conditioning: Any, latent: dict[str, Any], progress: Callable[[], None]) -> Step:
    """Only the model is timed: not the loading, nor the first run, which compiles."""
    steps: list[Step] = []

    def timed(executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for _ in range(1 + TIMED_RUNS):
            with _peak_memory(x.device) as peak:
                start = time.perf_counter()
                output: Tensor = executor(x, *args, **kwargs)
                on_host = output.float().cpu()  # which waits for the device
                steps.append(Step(time.perf_counter() - start, peak(), on_host))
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
    return Step(seconds, max(step.peak_bytes for step in steps[1:]), steps[-1].output)
