"""Time the candidates for a call on a slice of its own tensors, launch overhead and any copies included."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.base import Kernel, Upstream
from aule_kernels.core.problem import Problem, Tensors, dtype_name
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import cache, routing
from aule_kernels.dispatch.routing import Choice
from aule_kernels.platform import system
from aule_kernels.platform.clock import timed

Runner = Callable[[], Tensor]
Timer = Callable[[int], float]  # the mean seconds of that many calls, or inf to withdraw

# The most work in a slice: some tens of milliseconds on a modest device of each kind.
_SLICE_FLOPS = {"cuda": 300e9}
_OTHER_GPU_SLICE_FLOPS = 50e9
_CPU_THREAD_SLICE_FLOPS = 4e9
# A kernel is at full speed by this length. Beyond it, more heads fill a GPU better than longer ones do.
_FULL_SPEED_LENGTH = 8192
_LENGTH_STEP = 256
_FEWEST_KEYS = 64  # one tile: with fewer, a call takes no less time

ROUNDS = 7  # the first compiles
RACE_SECONDS = 0.4
TURN_SECONDS = 0.004
MAX_TURN_CALLS = 50
# A later candidate must win by more than the noise.
MARGIN = 1.03
# A finding is kept only if no loser can be faster than the winner by more than this, whatever the noise hid.
MAX_REGRET = 1.15
# A round trip on a quiet device takes less, even through Windows' or Apple's driver.
QUIET_SECONDS = 1e-3


def key_of(choices: Sequence[Choice], problem: Problem, settings: Settings) -> cache.Key:
    """A class of shape spans a factor of two in each size."""
    sizes = (problem.batch * problem.heads, problem.queries, max(problem.keys, _FEWEST_KEYS))
    heads, queries, keys = (1 << (size - 1).bit_length() for size in sizes)
    width = f"{problem.head_dim}" + f"/{problem.value_dim}" * (problem.value_dim != problem.head_dim)
    features = {
        "grouped": problem.group > 1,
        "causal": problem.causal,
        "key mask": problem.mask and not problem.mask.strides[2],
        "full mask": problem.mask and problem.mask.strides[2],
        **dict.fromkeys(problem.extras, True),
        "gradients": problem.needs_grad,
    }
    if problem.device.type == "cuda":  # a program may have switched torch's best kernels off
        switches = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled") for name in ("cudnn", "flash")}
        features |= {f"no {name}": not enabled() for name, enabled in switches.items()}
    shape = [f"up to {heads} heads of {width}, {queries} x {keys}", dtype_name(problem.dtype)]
    shape += [name for name, present in features.items() if present]
    own = (routing.BACKENDS[choice.backend].identity(settings) for choice in choices if choice.backend != routing.HOST)
    rivals = " or ".join(choice.label for choice in choices)
    return cache.Key("race", system.describe(problem.device, *own), f"{rivals}: {', '.join(shape)}")


def slice_of(problem: Problem, tensors: Tensors) -> Tensors:
    """Views of the call's own tensors. Queries and keys shrink alike, which keeps a causal call's shape."""
    flops = _SLICE_FLOPS.get(problem.device.type, _OTHER_GPU_SLICE_FLOPS)
    if problem.device.type == "cpu":
        flops = _CPU_THREAD_SLICE_FLOPS * min(torch.get_num_threads(), 8)
    products = 7 if problem.needs_grad else 2
    scores = flops / (products * (problem.head_dim + problem.value_dim) * problem.group)  # for one key head
    batch, kv_heads, queries, keys = problem.batch, problem.kv_heads, problem.queries, problem.keys
    if batch * kv_heads * queries * keys > scores:
        area = min(scores, _FULL_SPEED_LENGTH**2)

        def cut(length: int, wanted: float) -> int:
            return min(length, math.ceil(wanted / _LENGTH_STEP) * _LENGTH_STEP)

        keys = cut(keys, math.sqrt(area * keys / queries))
        queries = cut(queries, area / keys)
        fitting = max(int(scores / (queries * keys)), 1)
        kv_heads = min(kv_heads, fitting)
        batch = min(batch, fitting // kv_heads)

    def corner(tensor: Tensor | None, *sizes: int | None) -> Tensor | None:
        """A dimension that broadcasts is absent or of size 1, and stays so."""
        return None if tensor is None else tensor.detach()[tuple(map(slice, sizes[len(sizes) - tensor.ndim :]))]

    heads = kv_heads * problem.group
    return Tensors(
        tensors.query.detach()[:batch, :heads, :queries],
        tensors.key.detach()[:batch, :kv_heads, :keys],
        tensors.value.detach()[:batch, :kv_heads, :keys],
        corner(tensors.mask, batch, heads, queries, keys),
        corner(tensors.slopes, batch, heads),
        seed=tensors.seed,
    )


def through_autograd(attend: Callable[[Tensors], Tensor], problem: Problem, tensors: Tensors) -> Runner:
    def train() -> Tensor:
        # These hooks hide what is saved from any checkpointing around the call, which counts saved tensors.
        hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.inference_mode(False), torch.enable_grad(), hidden:  # inside an op, enable_grad is not enough
            query, key, value = leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
            out = attend(tensors._replace(query=query, key=key, value=value))
            return torch.autograd.grad(out, leaves, out.detach())[0]

    return train if problem.needs_grad else lambda: attend(tensors)


def runner_of(kernel: Kernel, problem: Problem, settings: Settings, tensors: Tensors) -> Runner:
    forward = kernel.prepare(problem, settings)
    if kernel.uses_autograd or not problem.needs_grad:
        return through_autograd(lambda given: forward(given)[0], problem, tensors)
    backward = kernel.prepare_backward(problem, settings)

    def train() -> Tensor:
        out, lse = forward(tensors)
        assert lse is not None
        return backward(tensors, Upstream(out, lse, out, None))[0]

    return train


def round_trip(device: torch.device) -> float:
    """The seconds that next to no work takes. They are many while the device is serving another program."""
    return timed(lambda: torch.zeros(1, device=device), device)[1]


class Turn(NamedTuple):
    seconds: float  # of one call
    round_trip: float


class Result(NamedTuple):
    times: dict[str, float]
    is_steady: bool = True


def winner(times: Mapping[str, float]) -> str:
    return next(name for name, took in times.items() if took <= MARGIN * min(times.values()))


def _lap(timers: Mapping[str, Timer], turns: dict[str, list[Turn]], waiting: Callable[[], float]) -> None:
    for name, timer in timers.items():
        check_cancel()
        best = min(turns[name]).seconds if turns[name] else math.inf
        calls = min(max(int(TURN_SECONDS / max(best, 1e-9)), 1), MAX_TURN_CALLS)
        turns[name].append(Turn(timer(calls), waiting()))


def _result(turns: dict[str, list[Turn]]) -> Result:
    """Noise only adds, so the least time counts. A loser's may hold as much noise as parts it from its usual one."""
    times = {name: min(own).seconds for name, own in turns.items()}
    best = winner(times)

    def regret(loser: str) -> float:
        usual = statistics.median_low(turn.seconds for turn in turns[loser])
        return times[best] * usual / max(times[loser], 1e-9) ** 2

    is_quiet = statistics.median(turn.round_trip for own in turns.values() for turn in own) <= QUIET_SECONDS
    losers = (name for name, took in times.items() if name != best and took < math.inf)
    return Result(times, is_quiet and all(regret(loser) <= MAX_REGRET for loser in losers))


def run(timers: Mapping[str, Timer], waiting: Callable[[], float]) -> Result:
    """`waiting` times a round trip. A race that is not steady at its end gets as long again."""
    turns: dict[str, list[Turn]] = {name: [] for name in timers}
    _lap(timers, turns, waiting)  # which compiles
    running, began = {name: timers[name] for name in timers if turns[name][0].seconds < math.inf}, time.perf_counter()
    for lap in range(1, 2 * ROUNDS):
        _lap(running, turns, waiting)
        result = _result(turns)
        # One that is far behind, and slow to time, is not worth more turns.
        hopeless = max(2 * min(result.times.values()), RACE_SECONDS / 4)
        running = {name: timer for name, timer in running.items() if result.times[name] < hopeless}
        allowance = 1 if result.is_steady else 2
        is_late = lap > 1 and time.perf_counter() - began > allowance * RACE_SECONDS
        if len(running) < 2 or is_late or lap + 1 >= allowance * ROUNDS:
            break
    return result
