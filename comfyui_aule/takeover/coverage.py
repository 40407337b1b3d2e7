"""While a model is covered, its thread's attention calls go to Aule, by whichever function they are made.

ComfyUI's functions and torch's SDPA are rerouted only for that time, and pass other threads' calls on.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import aule_kernels as aule
from comfyui_aule import adapter, comfyui_private, runs
from comfyui_aule.adapter import Attention
from comfyui_aule.results.gain import Timing
from comfyui_aule.runs import Owner, Use

MAX_TIMED_SHAPES = 64  # in one node. A pack that generates text has a new shape for every token

Adapter = Callable[..., Tensor]


class _ThisThread(threading.local):
    use: Use | None = None  # None unless it is covered
    timings: defaultdict[Hashable, Timing] | None = None  # None if its calls are not to be timed
    inside_call = False  # what Aule replaced may call another attention function
    calls = 0


here = _ThisThread()
_timings: defaultdict[aule.Settings, defaultdict[Hashable, Timing]] = defaultdict(lambda: defaultdict(Timing))


def _counted(stock_name: str, args: tuple[Any, ...]) -> Timing | None:
    """Counts a call towards the gain, and returns the timing of its kind."""
    use, timings = here.use, here.timings
    if use is None or timings is None or len(args) < 2 or args[0].requires_grad or len(use.timings) > MAX_TIMED_SHAPES:
        return None
    if adapter.leads_back_to_aule(stock_name):  # there is no gain over ourselves
        return None
    timing = timings[stock_name, args[0].shape, args[1].shape, args[0].dtype, args[0].device]
    use.timings[timing] += 1
    return timing


def take(adapt: Adapter, stock: Attention, stock_name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run a call that was meant for `stock` on Aule."""
    if torch.compiler.is_compiling():
        return adapt(stock, stock_name, *args, **kwargs)
    here.inside_call, here.calls = True, here.calls + 1
    try:
        if (timing := _counted(stock_name, args)) and timing.samples_left > 0:
            ours = functools.partial(adapt, stock, stock_name, *args, **kwargs)
            return timing.sample(ours, functools.partial(stock, *args, **kwargs), args[0].device)
        return adapt(stock, stock_name, *args, **kwargs)
    finally:
        here.inside_call = False


def _is_wanted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling():
        return True
    if here.use is None or here.inside_call:
        return False
    # Checkpointing repeats a training call outside the coverage, where it must get the same kernel.
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (*args, *kwargs.values())):
        runs.current().bypassed["they train, and do not carry ComfyUI's attention hook"] += 1
        return False
    return True


@functools.cache
def rerouted(stock: Attention, adapt: Adapter = adapter.comfyui_attention) -> Attention:
    name = stock.__name__

    @functools.wraps(stock)
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return take(adapt, stock, name, *args, **kwargs) if _is_wanted(args, kwargs) else stock(*args, **kwargs)

    attention.aule_stock = stock  # type: ignore[attr-defined]
    return attention


def _sdpa(stock: Attention, *args: Any, **kwargs: Any) -> Tensor:
    if not _is_wanted(args, kwargs):
        return stock(*args, **kwargs)
    return take(adapter.torch_attention, stock, "sdpa", *args, **kwargs)


class _Rerouting:
    """In force from the first thread's entry to the last one's exit."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()
        self.is_in_force = False

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self.is_in_force = True
                self._undo.enter_context(aule.replacing_sdpa(_sdpa))
                for cell in comfyui_private.attention_cells():
                    if not hasattr(stock := cell.cell_contents, "aule_stock"):  # one function may have two names
                        self._undo.callback(setattr, cell, "cell_contents", stock)
                        cell.cell_contents = rerouted(stock)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self.is_in_force = False
                self._undo.close()


rerouting = _Rerouting()


class Coverage:
    """One patch's settings, and whom to credit for its calls."""

    def __init__(self, host: aule.Host, owner: Owner) -> None:
        self.host, self.owner = host, owner

    @contextlib.contextmanager
    def entered(self, progress: float | None = None, timed: bool = True) -> Iterator[Use]:
        outer, use = (here.use, here.timings), runs.current().uses[self.owner]
        with rerouting, self.host.running(progress) as settings, aule.record() as report:
            here.use, here.timings = use, _timings[settings] if timed else None
            try:
                yield use
            except aule.AuleError as error:
                if aule.Cause.of(error) is not aule.Cause.FALLBACK_OFF:
                    raise
                remedy = "Turn its fallback widget on, or choose another backend"
                raise aule.AuleError(f"{self.owner} has fallback off, so the run stopped. {remedy}.\n{error}") from None
            finally:
                here.use, here.timings = outer
                use.backends.update(report.calls)
                if here.use is not None:  # the switch's report has these calls too
                    here.use.backends.subtract(report.calls)
