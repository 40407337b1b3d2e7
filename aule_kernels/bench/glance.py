"""What this machine gains on a Flux call and a video call, in a few seconds."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

import aule_kernels as aule
from aule_kernels.bench import timing, workloads
from aule_kernels.bench.calls import checked_error
from aule_kernels.platform.torch_private import stock_sdpa

SPARSITY = 0.8
TITLES = {"flux": "Flux", "wan_self": "Wan video"}
GPU_FLOPS, CPU_TOKENS = 2e12, 8192


@dataclasses.dataclass(frozen=True)
class Gain:
    call: str
    mode: str
    kernel: str
    ratio: float | None  # None if no kernel here has this mode


def _scaled(workload: workloads.Workload, device: torch.device) -> workloads.Workload:
    if device.type == "cpu":
        tokens = min(workload.keys, CPU_TOKENS)
        return dataclasses.replace(workload, heads=1, queries=tokens, keys=tokens, dtype="float32")
    heads = min(max(round(workload.heads * GPU_FLOPS / workload.flops), 1), workload.heads)
    return dataclasses.replace(workload, heads=heads, dtype="float16")


def measure(device: torch.device) -> Iterator[Gain]:
    """Against torch's SDPA. The inputs are random, so only the exact results are checked."""
    for name, title in TITLES.items():
        workload = _scaled(workloads.standard()[name], device)
        tensors, call = workload.tensors(device), f"{title}, {workload.heads} x {workload.keys} tokens"
        ours, theirs = (
            functools.partial(attend, *tensors[:3]) for attend in (aule.scaled_dot_product_attention, stock_sdpa)
        )
        for mode, sparsity in (("exact", 0), (f"sparsity {SPARSITY}", SPARSITY)):
            with aule.configure(precision="exact", sparsity=sparsity, max_error=0):
                with aule.record() as report:
                    checked_error(ours(), tensors, exact=not sparsity)
                (kernel,) = report.kernels
                is_missing = sparsity and "sparse" not in kernel
                times = None if is_missing else timing.race({"aule": ours, "torch": theirs}, device, rounds=3)
            yield Gain(call, mode, kernel, times["torch"] / times["aule"] if times else None)
