"""Each Triton kernel and tile that could serve a call, against torch. `aule tune` searches with this too."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch
from torch import Tensor

import aule_kernels as aule
from aule_kernels.backends.base import Forward, Kernel
from aule_kernels.bench import calls, timing
from aule_kernels.bench.workloads import Workload
from aule_kernels.core.errors import UnsupportedError, raise_if_blameless, summarise
from aule_kernels.core.problem import Options, Problem, Tensors, describe
from aule_kernels.dispatch import routing
from aule_kernels.dispatch.trials import check
from aule_kernels.platform.torch_private import stock_sdpa

Progress = Callable[[int, int], None]  # the kernels compiled so far, and how many there are


def _rivals(problem: Problem, settings: aule.Settings, wide: bool) -> Sequence[Kernel]:
    backend = routing.BACKENDS["triton"]
    reasons = list(filter(None, [routing.switched_off("triton", settings)])) or backend.refusals(problem, settings)
    for kernel in () if reasons else backend.kernels(problem, settings):
        if not (reasons := kernel.refusals(problem, settings)):
            return kernel.rivals(problem, settings, wide)
    raise UnsupportedError(
        f"Only the triton back end has variants, and it cannot take this call: {'; '.join(reasons)}."
    )


def _output(forward: Forward, tensors: Tensors) -> Tensor:
    return forward(tensors)[0]


def measure(
    workload: Workload,
    device: torch.device,
    sharpness: float = 1,
    peer: str = "default",
    wide: bool = False,
    progress: Progress = lambda done, total: None,
) -> list[calls.Measurement]:
    """Under the settings in force. A wide search leaves out the tiles that do not fit the card, or are wrong on it."""
    tensors = workload.tensors(device, sharpness)
    problem = describe(tensors, Options(), False)
    with aule.configure() as settings:
        kernels = _rivals(problem, settings, wide)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        try:
            jobs = [threads.submit(kernel.compile, problem, settings) for kernel in kernels]
            for done, _ in enumerate(as_completed(jobs), 1):
                progress(done, len(jobs))
        finally:
            threads.shutdown(cancel_futures=True)

    runners: dict[str, timing.Runner] = {"torch": lambda: stock_sdpa(*tensors[:4])}
    errors = {}
    for kernel in kernels:
        choice = routing.choice_of("triton", kernel, problem, settings)
        try:
            check.require("triton", kernel, problem, settings)
            run = functools.partial(_output, kernel.prepare(problem, settings), tensors)
            errors[choice.label] = calls.checked_error(run(), tensors, exact=not choice.approximations)
            runners[choice.label] = run
        except Exception as error:
            raise_if_blameless(error)
            if not wide:
                raise UnsupportedError(f"{choice.label} failed ({summarise(error)}).") from error
    with calls.PEERS[peer]():
        calls.require_peer(runners["torch"], peer)
        times = (
            timing.race_on_gpu(runners, device, 7 if wide else timing.ROUNDS)
            if device.type == "cuda"
            else timing.race(runners, device, 1)
        )
    return [
        calls.Measurement.of(workload, label, times[label], times["torch"], error, device)
        for label, error in errors.items()
    ]
