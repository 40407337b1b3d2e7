"""`auto` against each back end alone, launch overhead included."""

import dataclasses
import functools

import torch

import aule_kernels as aule
from aule_kernels.api.sdpa import sdpa
from aule_kernels.backends import vulkan
from aule_kernels.bench import calls, timing
from aule_kernels.bench.workloads import Workload
from aule_kernels.core.problem import Options, Problem, describe
from aule_kernels.core.settings import make_layer
from aule_kernels.dispatch import routing
from aule_kernels.platform.clock import timed


@dataclasses.dataclass(frozen=True)
class Measurement:
    workload: str
    kernel: str  # that auto chose
    seconds: float
    best: str
    best_seconds: float
    ratio: float
    first_seconds: float  # with whatever compiling, checking and timing was still to do


def _takes(name: str, problem: Problem, settings: aule.Settings) -> bool:
    """Not on a software Vulkan driver or in Triton's interpreter, which would take minutes to lose."""
    if routing.candidates(problem, dataclasses.replace(settings, backend=name, fallback=True))[0].backend != name:
        return False
    if name == "vulkan":
        return vulkan.adapter_in_use(settings).kind != "software"
    return name != "triton" or problem.device.type == "cuda"


def measure(workload: Workload, device: torch.device) -> Measurement:
    tensors = workload.tensors(device)
    with aule.configure() as settings:
        names = [name for name in routing.BACKENDS if _takes(name, describe(tensors, Options(), False), settings)]
    runners = {name: functools.partial(sdpa, make_layer({"backend": name}), *tensors[:4]) for name in ("auto", *names)}
    with aule.record() as report:
        out, first_seconds = timed(runners["auto"], device)
    calls.checked_error(out, tensors)
    times = timing.race(runners, device)
    best = min(names, key=times.__getitem__)
    ratio = times[best] / times["auto"]
    return Measurement(
        workload.name, next(iter(report.kernels)), times["auto"], best, times[best], ratio, first_seconds
    )
