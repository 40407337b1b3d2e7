"""The first-use check of an attention kernel: a probe, against the reference."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from aule_kernels.backends.base import Kernel, Upstream
from aule_kernels.core.errors import DeviceError, raise_if_disk_is_full
from aule_kernels.core.problem import Problem, Tensors, describe
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import cache
from aule_kernels.dispatch.trials.probe import Probe
from aule_kernels.dispatch.trials.verdict import (
    CPU,
    OUTPUT_TOLERANCE,
    PASSED,
    Check,
    fault_among,
    key_of,
    relative_error,
)
from aule_kernels.platform import child

_LOST = "lost the device"  # remembered, or every start would reset the user's GPU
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
    return {
        name: relative_error(got[name], want) / tolerances.get(name, allowed * _GRADIENT_FACTOR)
        for name, want in _expected(probe).items()
    }


def _try(kernel: Kernel, probe: Probe, device: torch.device, settings: Settings) -> str | None:
    try:
        if kernel.may_crash and child.can_start():
            problem = describe(probe.tensors(CPU), probe.options, probe.gradients)
            if not kernel.rehearse(problem, settings):
                return _LOST
        # A new thread has none of the caller's autocast, grad mode, torch modes or checkpointing hooks.
        with ThreadPoolExecutor(1, "aule-check") as thread:
            return fault_among(thread.submit(errors, kernel, probe, device, settings).result())
    except child.ChildHung:
        raise
    except child.ChildDied as death:
        raise_if_disk_is_full()
        return str(death)
    except DeviceError as error:
        if error.lost:
            return _LOST
        raise


def _subject(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> Check | None:
    if (lengths := kernel.probe_lengths(problem, settings)) is None:
        return None
    probe = Probe.of(problem, lengths, kernel.approximation(problem, settings).applied)
    probe = probe if kernel.is_ours else probe.made_gentle()
    variant = kernel.name + f" ({kernel.detail})" * bool(kernel.detail)
    key = key_of(backend, problem.device, settings, f"{variant}: {probe}")
    return Check(key, functools.partial(_try, kernel, probe, problem.device, settings))


def pending(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> cache.Key | None:
    """Its check's key, if that is still to come."""
    check = _subject(backend, kernel, problem, settings)
    return check.key if check and check.outcome is None else None


def outcome(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> str | None:
    return check.outcome if (check := _subject(backend, kernel, problem, settings)) else PASSED


def require(backend: str, kernel: Kernel, problem: Problem, settings: Settings) -> None:
    if check := _subject(backend, kernel, problem, settings):
        check.require()
