"""Running a call: while the GPU works on one piece, the CPU copies the last one out and the next one in."""

import atexit
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from aule_kernels.backends.base import Result, new_output
from aule_kernels.backends.vulkan import external
from aule_kernels.backends.vulkan.driver import api
from aule_kernels.backends.vulkan.driver.adapter import Adapter
from aule_kernels.backends.vulkan.driver.device import Device
from aule_kernels.backends.vulkan.driver.slot import Slot
from aule_kernels.backends.vulkan.driver.work import Piece, Variant
from aule_kernels.backends.vulkan.pieces import MAX_PIECE_BYTES, Table, joined, plan_pieces
from aule_kernels.backends.vulkan.tensor_memory import TensorMemory
from aule_kernels.core.errors import say_once, summarise
from aule_kernels.core.problem import Problem, Tensors
from aule_kernels.core.scope import check_cancel
from aule_kernels.platform import forks

SLOTS = 2  # each holds one buffer, of MAX_PIECE_BYTES at most
# Through system memory, smaller pieces let the copies overlap the shader.
STAGED_PIECE_BYTES = 24 * 2**20


class Runtime:
    def __init__(self, adapter: Adapter) -> None:
        self.device = Device(adapter)
        self.slots = [Slot(self.device, TensorMemory) for _ in range(SLOTS)]
        self.lost = False
        self._was_cut_short = False
        self._sharing: dict[torch.device, torch.device | None] = {}
        self._last_read: torch.cuda.Event | None = None

    def shared_with(self, where: torch.device) -> torch.device | None:
        """`where`, if this device's memory can be imported there. Otherwise tensors go through system memory."""
        if where not in self._sharing:
            self._sharing[where] = None
            if where.type == "cuda" and self.device.can_export and external.same_gpu(self.device.adapter, where):
                try:
                    self.slots[0].reserve(1, where)
                    self._sharing[where] = where
                except (OSError, api.VulkanError) as error:
                    say_once(logging.WARNING, f"Vulkan cannot share memory with {where} ({summarise(error)}).")
        return self._sharing[where]

    def run(
        self, variant: Variant, pieces: list[Piece], problem: Problem, tensors: Tensors, lists: Tensor | None
    ) -> Result:
        if self._was_cut_short:
            self._recover()
        self._was_cut_short = True
        pipeline, shared_with = self.device.pipeline(variant), self.shared_with(problem.device)
        results = _Results(problem, split_keys=pieces[0].of_keys[2].stop < problem.keys)
        in_flight: deque[tuple[Slot[TensorMemory], Piece]] = deque()
        if self._last_read is not None:  # perhaps on another stream
            self._last_read.synchronize()
        for index, piece in enumerate(pieces):
            slot = self.slots[index % SLOTS]
            if len(in_flight) == SLOTS:
                results.collect(*in_flight.popleft())
            slot.reserve(piece.total_bytes, shared_with)
            slot.memory.write_inputs(piece, problem, tensors, lists)
            if shared_with is not None:  # HIP has no external semaphores, so the CPU does the waiting
                torch.cuda.current_stream(shared_with).synchronize()
            slot.bind(piece)
            for submit in piece.submits:
                check_cancel()
                slot.submit(pipeline, piece, submit)
            in_flight.append((slot, piece))
        while in_flight:
            results.collect(*in_flight.popleft())
        if shared_with is not None:
            self._last_read = torch.cuda.current_stream(shared_with).record_event()
        self._was_cut_short = False
        return results.finish()

    def _recover(self) -> None:
        """An exception, such as Ctrl+C, can fall between a Vulkan call and our note of it. So trust no note."""
        api.call("vkDeviceWaitIdle", self.device.handle)
        for device in filter(None, self._sharing.values()):
            torch.cuda.synchronize(device)
        for slot in self.slots:
            slot.reset()

    def close(self) -> None:
        with self.device.lock:
            self.lost = True
            api.lib.vkDeviceWaitIdle(self.device.handle)
            for slot in self.slots:
                with contextlib.suppress(OSError, RuntimeError):  # CUDA may have failed, or gone, before us
                    slot.close()
            self.device.close()


class _Results:
    """Gathers the pieces. Where the keys were split, it merges the softmaxes of their parts."""

    def __init__(self, problem: Problem, split_keys: bool) -> None:
        self.problem, self.split_keys = problem, split_keys
        self.out = new_output(problem)
        self.sums = torch.empty_like(self.out, dtype=torch.float32) if split_keys else self.out
        needed = split_keys or problem.needs_lse
        self.stats = self.out.new_empty((*problem.out_shape[:3], 2), dtype=torch.float32) if needed else None

    def collect(self, slot: Slot[TensorMemory], piece: Piece) -> None:
        slot.wait()
        here, device = piece.of_queries, self.problem.device
        out = slot.memory.view(piece.regions.out, torch.float32)[..., : self.problem.value_dim].to(device)
        if self.stats is not None:
            stats = slot.memory.view(piece.regions.stats, torch.float32).to(device)
            if piece.of_keys[2].start > 0:
                out, stats = _merged(self.sums[here], self.stats[here], out, stats)
            self.stats[here] = stats
        self.sums[here] = out

    def finish(self) -> Result:
        lse = None if self.stats is None else self.stats[..., 0] + self.stats[..., 1].log()
        return self.out.copy_(self.sums) if self.split_keys else self.out, lse


def _merged(out: Tensor, stats: Tensor, other_out: Tensor, other_stats: Tensor) -> tuple[Tensor, Tensor]:
    """The last dimension of `stats` holds a row's maximum, then its sum."""
    row_max = torch.maximum(stats[..., :1], other_stats[..., :1])
    weight, other_weight = ((each[..., :1] - row_max).exp() * each[..., 1:] for each in (stats, other_stats))
    row_sum = weight + other_weight
    merged = (out * weight + other_out * other_weight) / row_sum.masked_fill(row_sum == 0, 1)
    return merged, torch.cat([row_max, row_sum], -1)


_runtimes: dict[Adapter, Runtime] = {}
_opening = forks.lock()


def runtime_of(adapter: Adapter) -> Runtime:
    with _opening:
        if adapter not in _runtimes:
            _runtimes[adapter] = Runtime(adapter)
            # Again, so that it runs before the instance's own handler.
            atexit.unregister(close_all)
            atexit.register(close_all)
        return _runtimes[adapter]


forks.in_child(lambda: atexit.unregister(close_all))  # the child's exit must not wait for the parent's GPU work


def is_lost(adapter: Adapter) -> bool:
    return adapter in _runtimes and _runtimes[adapter].lost


def close_all() -> None:
    with _opening:
        while _runtimes:
            _runtimes.popitem()[1].close()


def prepare(problem: Problem, variant: Variant, adapter: Adapter, table: Table | None) -> Callable[..., Result]:
    runtime = runtime_of(adapter)
    with runtime.device.lock:
        wanted_bytes = STAGED_PIECE_BYTES if runtime.shared_with(problem.device) is None else MAX_PIECE_BYTES
    pieces = planned = plan_pieces(problem, variant, adapter, table, wanted_bytes)
    submits = sum(len(piece.submits) for piece in planned)

    def forward(tensors: Tensors, lists: Tensor | None = None) -> Result:
        nonlocal pieces
        with runtime.device.lock:
            try:
                if runtime.lost:
                    raise api.VulkanError("the call", api.vk.VK_ERROR_DEVICE_LOST)
                start = time.perf_counter()
                result = runtime.run(variant, pieces, problem, tensors, lists)
                if submits > len(planned):
                    seconds_each = (time.perf_counter() - start) / submits
                    pieces = [joined(piece, seconds_each, adapter) for piece in planned]
                return result
            except api.VulkanError as error:
                runtime.lost |= error.lost
                raise

    return forward
