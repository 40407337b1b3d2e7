"""Time several things against one another."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Runner = Callable[[], object]

ROUNDS = 21
TURN_SECONDS = 0.025
# Below this, the CPU cannot launch as fast as the GPU finishes.
SHORT_SECONDS = 0.002


def _seconds(run: Runner, calls: int, device: torch.device) -> float:
    def wait() -> None:
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()

    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def race(runners: Mapping[str, Runner], device: torch.device, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds per call, launches included. In short shuffled turns, because a GPU slows as it heats."""
    for run in runners.values():
        run()
    calls = {name: max(1, round(TURN_SECONDS / _seconds(run, 1, device))) for name, run in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(runners), len(runners)):
            samples[name].append(_seconds(runners[name], calls[name], device))
    return {name: statistics.median(times) for name, times in samples.items()}


def race_on_gpu(runners: Mapping[str, Runner], device: torch.device, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds of GPU time per call, every pre-pass included: replays of CUDA graphs."""
    for run in runners.values():
        run()
    calls = max(1, min(50, round(SHORT_SECONDS / min(_seconds(run, 2, device) for run in runners.values()))))
    graphs = {name: torch.cuda.CUDAGraph() for name in runners}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            for _ in range(calls):
                runners[name]()
    replays = race({name: graph.replay for name, graph in graphs.items()}, device, rounds)
    return {name: seconds / calls for name, seconds in replays.items()}
