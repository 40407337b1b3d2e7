"""The time of a Vulkan shader alone, with its data already on the device, as ggml's is measured."""

import statistics
import time

from aule_kernels.backends.vulkan.adapter import Adapter
from aule_kernels.backends.vulkan.pieces import Piece, Submit, plan_pieces
from aule_kernels.backends.vulkan.runtime import MAX_PIECE_BYTES, runtime_of, write_inputs
from aule_kernels.backends.vulkan.variants import Variant
from aule_kernels.problem import Problem, Tensors

TURN_SECONDS = 0.1
MAX_REPEATS = 100


def shader_seconds(problem: Problem, tensors: Tensors, adapter: Adapter, variant: Variant) -> float:
    """Each submit runs its dispatch many times, with a barrier between them. The median of five turns."""
    runtime, seconds = runtime_of(adapter), 0.0
    with runtime.device.lock:
        pipeline, slot = runtime.device.pipeline(variant), runtime.slots[0]
        for piece in plan_pieces(problem, variant, adapter, MAX_PIECE_BYTES, MAX_PIECE_BYTES):
            slot.reserve(piece.total_bytes, None)
            write_inputs(slot, piece, problem, tensors)
            slot.bind(piece)

            def turn(repeats: int, copies: bool = False, piece: Piece = piece) -> float:
                start = time.perf_counter()
                for submit in piece.submits:
                    # A copy of a submit is neither the first nor the last, so it moves no data.
                    slot.submit(pipeline, piece, submit if copies else Submit(*submit), repeats)
                slot.wait()
                return (time.perf_counter() - start) / repeats

            turn(1, copies=True)
            repeats = max(1, min(MAX_REPEATS, int(TURN_SECONDS / turn(1))))
            turn(repeats)
            seconds += statistics.median(turn(repeats) for _ in range(5))
    return seconds
