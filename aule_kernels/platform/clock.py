"""Timing work on any kind of device."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def _wait(device: torch.device) -> None:
    torch.empty(1, device=device).item()  # which waits for no other stream


def timed(run: Callable[[], T], device: torch.device, calls: int = 1) -> tuple[T, float]:
    """The last call's result, and the mean seconds of a call. Launches count, and earlier work does not."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    result = run()
    _wait(device)
    return result, (time.perf_counter() - start) / calls
