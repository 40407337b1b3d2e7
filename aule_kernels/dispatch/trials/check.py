"""The first-use check: before a GPU kernel's variant serves a call, it is compared with the reference."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from aule_kernels.backends.base import Kernel, Upstream
from aule_kernels.core.errors import DeviceError, FailedCheck, raise_if_disk_is_full
from aule_kernels.core.problem import Problem, Tensors, describe
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import cache, routing
from aule_kernels.dispatch.trials.probe import Probe
from aule_kernels.platform import child, system

PASSED, FAILED = OUTCOMES = "passed", "failed"
_LOST = "lost the device"  # remembered, or every start would reset the user's GPU
CPU = torch.device("cpu")

# As shares of the largest true value. They are several times a right kernel's error: the check is for a kernel
# that is broken, and must never switch off one that only rounds another way.
OUTPUT_TOLERANCE = {"float32": 2**-12, "float16": 2**-8, "bfloat16": 2**-5}
_APPROXIMATE_TOLERANCE = 2**-3
_GRADIENT_FACTOR = 2
_SPARSE_ROWS = 256  # that are compared


def _compared_rows(rows: Tensor, probe: Probe) -> Tensor:
    return rows[:, :, :: probe.queries // _SPARSE_ROWS] if probe.sparse else rows


def _out_grad(out: Tensor, probe: Probe) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(out.shape, generator=generator, dtype=getattr(torch, probe.dtype)).to(out)


def _expected(probe: Probe) -> dict[str, Tensor]:
    query, key, value, *others = probe.tensors(CPU)
    dtype = torch.float32 if probe.sparse else torch.float64  # a sparse probe is long, and its tolerance is wide
    leaves = [each.to(dtype).requires_grad_(probe.gradients) for each in (_compared_rows(query, probe), key, value)]
    out, lse = reference_attention(Tensors(*leaves, *others), probe.options, dtype)
    results = {"output": out} | ({"log-sum-exp": lse} if probe.lse else {})
    return results | (_named(torch.autograd.grad(out, leaves, _out_grad(out, probe))) if probe.gradients else {})


def _named(gradients: tuple[Any, ...]) -> dict[str, Tensor]:
    return dict(zip(("query gradient", "key gradient", "value gradient"), gradients, strict=False))


def errors(kernel: Kernel, probe: Probe, device: torch.device, settings: Settings) -> dict[str, float]:
    """Each result's largest error, as a multiple of what is allowed."""
    tensors = probe.tensors(device)
    problem = describe(tensors, probe.options, probe.gradients)
    out, lse = kernel.prepare(problem, settings)(tensors)
    got = {"output": _compared_rows(out, probe)}
    if lse is not None:
        got["log-sum-exp"] = lse
        if probe.gradients:
            upstream = Upstream(out, lse, _out_grad(out, probe), None)
            got |= _named(kernel.prepare_backward(problem, settings)(tensors, upstream))

    allowed = _APPROXIMATE_TOLERANCE if probe.int8 or probe.sparse or probe.gentle else OUTPUT_TOLERANCE[probe.dtype]
    tolerances = {"output": allowed, "log-sum-exp": OUTPUT_TOLERANCE["float32"]}
    found = {}
    for name, want in _expected(probe).items():
        ours, want = got[name].cpu().double(), want.detach()
        error = torch.where(ours == want, 0, ours - want).abs().max() / want.nan_to_num(neginf=0).abs().max()
        found[name] = float(error) / tolerances.get(name, allowed * _GRADIENT_FACTOR)
    return found


def _fault(kernel: Kernel, probe: Probe, device: torch.device, settings: Settings) -> str | None:
    for name, error in errors(kernel, probe, device, settings).items():
        if not error <= 1:
            return f"gave a wrong {name} ({error:.2g} times the allowed error)"
    return None


def _try(kernel: Kernel, probe: Probe, device: torch.device, settings: Settings) -> str | None:
    try:
        if kernel.may_crash and child.can_start():
            problem = describe(probe.tensors(CPU), probe.options, probe.gradients)
            if not kernel.rehearse(problem, settings):
                return _LOST
        # A new thread has none of the caller's autocast, grad mode, torch modes or checkpointing hooks.
        with ThreadPoolExecutor(1, "aule-check") as thread:
            return thread.submit(_fault, kernel, probe, device, settings).result()
    except child.ChildHung:
        raise
    except child.ChildDied as death:
        raise_if_disk_is_full()
        return str(death)
    except DeviceError as error:
        if error.lost:
            return _LOST
        raise


def _subject(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> tuple[Probe, cache.Key] | None:
    if (lengths := kernel.probe_lengths(problem, settings)) is None:
        return None
    probe = Probe.of(problem, lengths, kernel.approximation(problem, settings).applied)
    probe = probe if kernel.is_ours else probe.made_gentle()
    where = system.describe(problem.device, routing.BACKENDS[backend].identity(settings))
    variant = f" ({kernel.detail})" * bool(kernel.detail)
    return probe, cache.Key("check", where, f"{backend}/{kernel.name}{variant}: {probe}")


def pending(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> cache.Key | None:
    """Its check's key, if that is still to come."""
    subject = _subject(backend, kernel, problem, settings)
    return subject[1] if subject and cache.find(subject[1], OUTCOMES) is None else None


def outcome(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> str | None:
    """PASSED, FAILED, or None if the check is still to come."""
    if (subject := _subject(backend, kernel, problem, settings)) is None:
        return PASSED
    entry = cache.find(subject[1], OUTCOMES)
    return entry and entry.outcome


def require(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> None:
    """Raises unless the variant is right.

    A wrong result, a crash and a second hang are remembered. An exception is not: it is quick to meet again, and its
    cause, such as a broken install or a full GPU, may have gone by then.
    """
    if (subject := _subject(backend, kernel, problem, settings)) is None:
        return
    probe, key = subject
    if (entry := cache.find(key, OUTCOMES)) is None:
        try:
            fault = _try(kernel, probe, problem.device, settings)
        except child.ChildHung as hang:
            fault, warning = str(hang), key._replace(kind="time-out")
            if cache.find(warning) is None:
                cache.keep(cache.Entry(warning, "once", fault))
                raise FailedCheck(f"its first-use check {fault}, and is tried once more at the next start") from None
        entry = cache.keep(cache.Entry(key, FAILED if fault else PASSED, fault or ""))
    if entry.outcome != PASSED:
        raise FailedCheck(f"its first-use check {entry.detail}")
