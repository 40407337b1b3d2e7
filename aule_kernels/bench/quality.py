"""Error against speed for the approximate modes: error on real activations, speed on a video's shape."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import aule_kernels as aule
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.bench import timing
from aule_kernels.bench.workloads import standard
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.settings import resolve
from aule_kernels.dispatch import routing
from aule_kernels.platform.torch_private import stock_sdpa

SPARSITIES = (0.7, 0.8, 0.9)
MAX_ERROR = 0.1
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
    max_error: float


class Mode(NamedTuple):
    backend: str
    precision: str = "exact"
    sparsity: float = 0.0
    max_error: float = 0.0


def _planned(tensors: Tensors, mode: Mode, timed_keys: int = 0) -> tuple[str, Callable[[], Tensor]]:
    """The mode's own kernel, even on a card where exact attention would win the race against it."""
    problem = describe(tensors, Options(), False)._replace(stands_for_keys=timed_keys)
    with aule.configure(fallback=False, **mode._asdict()) as settings:
        choice = routing.candidates(problem, settings)[0]
    if declined := choice.kernel.approximation(problem, settings).declined:
        raise UnsupportedError(declined[0])
    forward = choice.kernel.prepare(problem, settings)
    return f"{mode.backend}/{choice.name}", lambda: forward(tensors)[0]


def _error(layer: Tensors, device: torch.device, mode: Mode, timed_keys: int) -> float:
    """In the configuration of the call that is timed."""
    query, key, value = (tensor.to(device) for tensor in layer[:3])
    want = stock_sdpa(query.float(), key.float(), value.float())
    got = _planned(Tensors(query, key, value), mode, timed_keys)[1]()
    return float((got - want).norm() / want.norm())


def _timed_call(layers: Sequence[Tensors], device: torch.device, mode: Mode) -> Tensors:
    on_cpu = device.type == "cpu"
    if mode.max_error:  # whose speed depends on the data
        parts = (torch.cat(heads, 1) for heads in zip(*(layer[:3] for layer in layers), strict=True))
        return Tensors(*(part.to(device, torch.float32 if on_cpu else None) for part in parts))
    workload = standard()["wan_self"]
    return (dataclasses.replace(workload, heads=1, dtype="float32") if on_cpu else workload).tensors(device)


def _measure(layers: Sequence[Tensors], device: torch.device, mode: Mode) -> ModeMeasurement:
    video = _timed_call(layers, device, mode)
    errors = [_error(layer, device, mode, video.key.shape[2]) for layer in layers]
    kernel, ours = _planned(video, mode)
    runners: dict[str, timing.Runner] = {"aule": ours, "torch": lambda: stock_sdpa(video.query, video.key, video.value)}
    times = timing.race(runners, device, CPU_ROUNDS if device.type == "cpu" else timing.ROUNDS)
    figures = (times["aule"], times["torch"], times["torch"] / times["aule"], statistics.mean(errors), max(errors))
    return ModeMeasurement(mode.precision, mode.sparsity, kernel, *figures, mode.max_error)


def cases(
    layers: Sequence[Tensors], device: torch.device, backend: str | None
) -> dict[str, Callable[[], ModeMeasurement]]:
    """The modes that the back end has. By default, that is the one that takes this device's sparse calls."""
    if backend is None or backend == "auto":
        own = "cpu" if device.type == "cpu" else "torch"
        backend = "triton" if routing.prefers_triton(device, resolve()) else own
    modes = {f"sparsity {sparsity}": Mode(backend, sparsity=sparsity) for sparsity in (0.0, *SPARSITIES)}
    if backend == "triton":
        with_int8 = (0.0,) if card_of(device).is_hopper else (0.0, *SPARSITIES)
        modes |= {f"int8, sparsity {sparsity}": Mode(backend, "int8", sparsity) for sparsity in with_int8}
    modes[f"max_error {MAX_ERROR}"] = Mode(backend, max_error=MAX_ERROR)
    return {name: functools.partial(_measure, layers, device, mode) for name, mode in modes.items()}
