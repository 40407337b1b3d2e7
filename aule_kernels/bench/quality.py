"""Error against speed for the approximate modes: error on real activations, speed on a video's shape."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import aule_kernels as aule
from aule_kernels.bench import timing
from aule_kernels.bench.workloads import standard
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.settings import resolve
from aule_kernels.dispatch import routing
from aule_kernels.platform.torch_private import stock_sdpa

SPARSITIES = (0.7, 0.8, 0.9)
CPU_ROUNDS = 5  # of some seconds each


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


def _planned(tensors: Tensors, backend: str, precision: str, sparsity: float) -> tuple[str, Callable[[], Tensor]]:
    """The mode's own kernel, even on a card where exact attention would win the race against it."""
    problem = describe(tensors, Options(), False)
    with aule.configure(backend=backend, fallback=False, precision=precision, sparsity=sparsity) as settings:
        choice = routing.candidates(problem, settings)[0]
    if declined := choice.kernel.approximation(problem, settings).declined:
        raise UnsupportedError(declined[0])
    forward = choice.kernel.prepare(problem, settings)
    return f"{backend}/{choice.name}", lambda: forward(tensors)[0]


def _error(layer: Tensors, device: torch.device, backend: str, precision: str, sparsity: float) -> float:
    query, key, value = (tensor.to(device) for tensor in layer[:3])
    want = stock_sdpa(query.float(), key.float(), value.float())
    got = _planned(Tensors(query, key, value), backend, precision, sparsity)[1]()
    return float((got - want).norm() / want.norm())


def _measure(
    layers: Sequence[Tensors], device: torch.device, backend: str, precision: str, sparsity: float
) -> ModeMeasurement:
    errors = [_error(layer, device, backend, precision, sparsity) for layer in layers]
    workload, rounds = standard()["wan_self"], timing.ROUNDS
    if device.type == "cpu":
        workload, rounds = dataclasses.replace(workload, heads=1, dtype="float32"), CPU_ROUNDS
    video = workload.tensors(device)
    kernel, ours = _planned(video, backend, precision, sparsity)
    runners: dict[str, timing.Runner] = {"aule": ours, "torch": lambda: stock_sdpa(video.query, video.key, video.value)}
    times = timing.race(runners, device, rounds)
    speed = (times["aule"], times["torch"], times["torch"] / times["aule"])
    return ModeMeasurement(precision, sparsity, kernel, *speed, statistics.mean(errors), max(errors))


def cases(
    layers: Sequence[Tensors], device: torch.device, backend: str | None
) -> dict[str, Callable[[], ModeMeasurement]]:
    """The modes that the back end has. By default, that is the one that takes this device's sparse calls."""
    if backend in (None, "auto"):
        own = "cpu" if device.type == "cpu" else "torch"
        backend = "triton" if routing.prefers_triton(device, resolve()) else own
    precisions = ("exact", "int8") if backend == "triton" else ("exact",)
    return {
        f"{precision}, sparsity {sparsity}": functools.partial(_measure, layers, device, backend, precision, sparsity)
        for sparsity in (0.0, *SPARSITIES)
        for precision in precisions
    }
