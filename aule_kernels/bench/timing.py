"""Time several things against one another."""

import random
import statistics
from collections.abc import Callable, Mapping

import torch

from aule_kernels.platform.clock import timed

Runner = Callable[[], object]

ROUNDS = 21
TURN_SECONDS = 0.025
# Below this, the CPU cannot launch as fast as the GPU finishes.
SHORT_SECONDS = 0.002


def race(runners: Mapping[str, Runner], device: torch.device, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds per call, launches included. In short shuffled turns, because a GPU slows as it heats."""
    for run in runners.values():
        run()
    calls = {name: max(1, round(TURN_SECONDS / timed(run, device)[1])) for name, run in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(runners), len(runners)):
            samples[name].append(timed(runners[name], device, calls[name])[1])
    return {name: statistics.median(times) for name, times in samples.items()}


def race_on_gpu(runners: Mapping[str, Runner], device: torch.device, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds of GPU time per call, every pre-pass included: replays of CUDA graphs."""
    for run in runners.values():
        run()
    calls = max(1, min(50, round(SHORT_SECONDS / min(timed(run, device, 2)[1] for run in runners.values()))))
    graphs = {name: torch.cuda.CUDAGraph() for name in runners}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            for _ in range(calls):
                runners[name]()
    replays = race({name: graph.replay for name, graph in graphs.items()}, device, rounds)
    return {name: seconds / calls for name, seconds in replays.items()}
