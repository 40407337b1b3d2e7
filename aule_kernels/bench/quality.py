"""Error against speed for the approximate modes: error on real activations, speed on a video's shape."""

import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

import aule_kernels as aule
from aule_kernels.bench import activations, timing
from aule_kernels.bench.workloads import standard
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import routing
from aule_kernels.platform.torch_private import stock_sdpa

MODES: list[tuple[str, float]] = [("exact", 0.0), ("int8", 0.0)]
MODES += [(precision, sparsity) for sparsity in (0.7, 0.8, 0.9) for precision in ("exact", "int8")]


@dataclasses.dataclass(frozen=True)
class ModeMeasurement:
    precision: str
    sparsity: float
    kernel: str
    seconds: float
    torch_seconds: float
    ratio: float
    error: float  # relative L2, the mean over the layers
    worst_error: float


def _planned(tensors: Tensors, precision: str, sparsity: float) -> tuple[str, Callable[[], Tensor]]:
    """The mode's own kernel, even on a card where exact attention would win the race against it."""
    problem = describe(tensors, Options(), False)
    with aule.configure(backend="triton", fallback=False, precision=precision, sparsity=sparsity) as settings:
        choice = routing.candidates(problem, settings)[0]
    forward = choice.kernel.prepare(problem, settings)
    return f"triton/{choice.name}", lambda: forward(tensors)[0]


@functools.lru_cache(1)
def _layers(device: torch.device) -> list[tuple[Tensors, Tensor]]:
    captured = activations.capture(device)
    return [(layer, stock_sdpa(layer.query.float(), layer.key.float(), layer.value.float())) for layer in captured]


def measure(precision: str, sparsity: float, device: torch.device) -> ModeMeasurement:
    if device.type != "cuda":
        raise UnsupportedError("The approximate modes run on the triton back end, which needs a CUDA or ROCm GPU.")
    errors = [
        float((_planned(layer, precision, sparsity)[1]() - want).norm() / want.norm())
        for layer, want in _layers(device)
    ]
    video = standard()["wan_self"].tensors(device)
    kernel, ours = _planned(video, precision, sparsity)
    runners: dict[str, timing.Runner] = {"aule": ours, "torch": lambda: stock_sdpa(video.query, video.key, video.value)}
    times = timing.race(runners, device)
    speed = (times["aule"], times["torch"], times["torch"] / times["aule"])
    return ModeMeasurement(precision, sparsity, kernel, *speed, statistics.mean(errors), max(errors))
