"""A race on a busy device decides nothing: what would have run without Aule serves until a later one."""

import itertools
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.contract import normal

import aule_kernels as aule
from aule_kernels.dispatch import cache
from aule_kernels.dispatch.trials import postponed, race

pytestmark = [pytest.mark.noise, pytest.mark.trials]

TOO_BUSY = "too busy for a steady timing"


def raced(costs, noise):
    """Each turn and each round trip is held up by `noise()` seconds."""
    timers = {name: lambda calls, cost=cost: cost + noise() / calls for name, cost in costs.items()}
    return race.run(timers, lambda: 2e-5 + noise())


@pytest.mark.parametrize("cost", [2e-5, 1e-3, 0.05])
@pytest.mark.parametrize("ratio", [0.3, 0.97, 1.0, 1.5])
def test_a_quiet_race_is_steady_even_with_one_hiccup(cost, ratio):
    delays = itertools.chain([0.0] * 9, [0.1], itertools.repeat(0.0))
    result = raced({"first": cost, "second": ratio * cost}, lambda: next(delays))
    assert (race.winner(result.times), result.is_steady) == ("second" if ratio < 0.971 else "first", True)


@pytest.mark.parametrize("load", ["time slices", "bursts", "heavy"])
def test_a_steady_race_never_has_a_slow_winner(load):
    draw, unsteady = random.Random(0), 0
    noise = {
        "time slices": lambda: draw.uniform(2e-3, 2.5e-3),
        "bursts": lambda: draw.expovariate(100) * (draw.random() < 0.8),
        "heavy": lambda: draw.uniform(0.01, 0.3),
    }[load]
    for _ in range(300):
        cost = 10 ** draw.uniform(-4.7, -2)
        costs = {name: cost * draw.uniform(0.5, 2) for name in "abc"}
        result = raced(costs, noise)
        assert not result.is_steady or costs[race.winner(result.times)] <= 1.25 * min(costs.values())
        unsteady += not result.is_steady
    assert unsteady > 30


@pytest.mark.parametrize("usual", ["torch", "host"])
def test_an_unsteady_race_is_run_again_later_and_later(usual, monkeypatch):
    clock, races, tensors = SimpleNamespace(now=0.0, is_quiet=False), [], normal(3, 1, 2, 100, 8)
    replaced = torch.nn.functional.scaled_dot_product_attention if usual == "host" else None

    def pretend(timers, _):
        races.append(clock.now)
        return race.Result({name: 1.0 if "cpu" in name else 2.0 for name in timers}, clock.is_quiet)

    def at(now):
        clock.now = now
        with aule.record() as report:
            aule.Host.attention(*tensors, replaced=replaced)
        return *report.calls, TOO_BUSY in str(report)

    monkeypatch.setattr(race, "run", pretend)
    monkeypatch.setattr(postponed, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert {at(now) for now in (0, 14, 16, 45, 47)} == {(usual, True)}
    assert (races, cache.entries()) == ([0, 16, 47], [])
    clock.is_quiet = True
    assert [at(now) for now in (106, 108, 10**6)] == [(usual, True), ("cpu", False), ("cpu", False)]
    assert (len(races), [entry.outcome for entry in cache.entries()]) == (4, ["cpu/numpy"])


HOG = """
import torch
matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
print("busy", flush=True)
for _ in range(3000):
    for _ in range(20):
        matrix @ matrix
    torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_a_competing_process_leaves_no_slow_kernel_behind():
    """Its time slices are a hundred times as long as this call, so no timing can tell the kernels apart."""
    tensors = torch.randn(3, 2, 20, 1024, 64, dtype=torch.float16, device="cuda")
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE) as hog:
        try:
            assert hog.stdout.readline() == b"busy\n"
            with aule.record() as report:
                aule.scaled_dot_product_attention(*tensors)
        finally:
            hog.kill()
    assert report.calls == {"torch": 1} and TOO_BUSY in str(report)
    assert [entry for entry in cache.entries() if entry.key.kind == "race"] == []
