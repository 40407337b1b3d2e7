"""The time of a Vulkan shader alone, with its data already on the device, as ggml's is measured."""

import dataclasses
import statistics
import time

import torch

import aule_kernels as aule
from aule_kernels.backends import vulkan
from aule_kernels.backends.vulkan.driver.adapter import Adapter
from aule_kernels.backends.vulkan.driver.work import Piece, Submit, Variant
from aule_kernels.backends.vulkan.pieces import joined, plan_pieces
from aule_kernels.bench.calls import checked_error
from aule_kernels.bench.workloads import Workload
from aule_kernels.core.problem import Options, Problem, Tensors, describe

TURN_SECONDS = 0.1
MAX_REPEATS = 100


def shader_seconds(problem: Problem, tensors: Tensors, adapter: Adapter, variant: Variant) -> float:
    """Each submit runs its dispatch many times, with a barrier between them. The median of five turns."""
    from aule_kernels.backends.vulkan.runtime import runtime_of  # loads Vulkan

    runtime, seconds = runtime_of(adapter), 0.0
    with runtime.device.lock:
        pipeline, slot = runtime.device.pipeline(variant), runtime.slots[0]

        def turn(piece: Piece, repeats: int, copies: bool = False) -> float:
            start = time.perf_counter()
            for submit in piece.submits:
                # A copy of a submit is neither the first nor the last, so it moves no data.
                slot.submit(pipeline, piece, submit if copies else Submit(*submit), repeats)
            slot.wait()
            return (time.perf_counter() - start) / repeats

        for piece in plan_pieces(problem, variant, adapter):
            slot.reserve(piece.total_bytes, None)
            slot.memory.write_inputs(piece, problem, tensors)
            slot.bind(piece)
            turn(piece, 1, copies=True)
            once = turn(piece, 1)
            steady = joined(piece, once / len(piece.submits), adapter)  # as from a call's second run on
            repeats = max(1, min(MAX_REPEATS, int(TURN_SECONDS / once)))
            turn(steady, repeats)
            seconds += statistics.median(turn(steady, repeats) for _ in range(5))
    return seconds


@dataclasses.dataclass(frozen=True)
class ShaderMeasurement:
    workload: str
    kernel: str
    seconds: float
    tflops: float
    error: float


def measure(workload: Workload, matrix: bool) -> ShaderMeasurement:
    """In fp16, which every device and ggml take."""
    tensors = dataclasses.replace(workload, dtype="float16").tensors(torch.device("cpu"))
    pinned = aule.configure(backend="vulkan", fallback=False, vulkan_matrix=matrix, vulkan_max_head_dim=512)
    with pinned as settings, aule.record() as report:
        error = checked_error(
            aule.scaled_dot_product_attention(tensors.query, tensors.key, tensors.value, tensors.mask), tensors
        )
    (name,) = report.kernels
    problem, adapter = describe(tensors, Options(), False), vulkan.adapter_in_use(settings)
    variant = (vulkan.MATRIX if name.endswith("matrix") else vulkan.SCALAR).variant(problem, adapter)
    assert variant is not None
    seconds = shader_seconds(problem, tensors, adapter, variant)
    return ShaderMeasurement(workload.name, name, seconds, workload.flops / seconds / 1e12, error)
