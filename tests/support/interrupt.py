"""Interrupt calls at random moments, as Ctrl+C does, and check each next call: python interrupt.py BACKEND COUNT."""

import random
import signal
import sys
import time

import torch

import aule_kernels as aule
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention
from aule_kernels.dispatch import hot_path, routing

backend, count = sys.argv[1], int(sys.argv[2])
device, dtype = ("cuda", torch.float16) if backend == "triton" else ("cpu", torch.float32)
length = 64 if backend == "vulkan" else 512  # which takes NumPy's threads, and Hopper's kernel
interrupted, following = torch.randn(2, 3, 1, 2, length, 32).to(device, dtype)
want = reference_attention(Tensors(*following), Options())[0]
moments = random.Random(0)
signal.signal(signal.SIGALRM, signal.default_int_handler)


def seconds_for(replanned):
    start = time.perf_counter()
    for _ in range(20):
        attend(interrupted, replanned)
    return (time.perf_counter() - start) / 20


def attend(tensors, replanned=False):
    if replanned:
        hot_path.forget_routes()
    return aule.flash_attention(*tensors, causal=False)


def is_interrupted(after, replanned):
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, after)
            attend(interrupted, replanned)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False


with aule.configure(backend=backend, fallback=False):
    attend(interrupted)
    sys.unraisablehook = lambda _: None  # an interrupt inside a finaliser is only printed
    spans, done = [seconds_for(replanned) for replanned in (False, True)], 0
    while done < count:
        replanned = moments.random() < 0.3
        done += is_interrupted(moments.random() * spans[replanned] + 1e-6, replanned)
        with aule.record() as report:
            error = float((attend(following) - want).abs().max())
        assert error < 10 * torch.finfo(dtype).eps, f"after interrupt {done}, the next call is off by {error}"
        assert report.calls == {backend: 1} and torch.is_grad_enabled() and not routing._failures
print(f"{done} interrupts left every next call right")
