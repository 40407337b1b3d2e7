"""Single attention calls against torch's SDPA."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import aule_kernels as aule
from aule_kernels.bench import prediction, timing
from aule_kernels.bench.workloads import Workload
from aule_kernels.core import tolerance
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention
from aule_kernels.platform.torch_private import stock_sdpa

CHECKED_ROWS = 64
PEERS: dict[str, Callable[[], Any]] = {
    "default": contextlib.nullcontext,
    "flash": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
}


@dataclasses.dataclass(frozen=True)
class Measurement:
    workload: str
    kernel: str
    seconds: float
    torch_seconds: float
    ratio: float
    tflops: float
    error: float
    # With the CPU's time to launch: what an eager model pays. None where that is what `seconds` already is.
    eager_seconds: float | None = None
    torch_eager_seconds: float | None = None
    # On a paced stand-in.
    predicted_tops: float | None = None
    share_of_ceiling: float | None = None

    @classmethod
    def of(
        cls, workload: Workload, kernel: str, seconds: float, torch_seconds: float, error: float, device: torch.device
    ) -> "Measurement":
        figures = (seconds, torch_seconds, torch_seconds / seconds, workload.flops / seconds / 1e12, error)
        return cls(workload.name, kernel, *figures, None, None, *prediction.predict(workload, kernel, seconds, device))


def checked_error(out: Tensor, tensors: Tensors, exact: bool = True) -> float:
    """The largest error against float64, over rows spread through the first and last heads.

    Raises if an `exact` result is above the tolerance: a wrong kernel gets no time.
    """
    rows = torch.linspace(0, out.shape[2] - 1, CHECKED_ROWS).long().to(out.device)
    errors = []
    for end in (slice(1), slice(-1, None)):
        query, key, value = (tensor[end, end].cpu() for tensor in (tensors.query[:, :, rows], *tensors[1:3]))
        sample = Tensors(query, key, value, None if tensors.mask is None else tensors.mask[end].cpu())
        got, want = out[end, end, rows].cpu(), reference_attention(sample, Options())[0]
        error = tolerance.largest_error(got, want)
        if out.dtype == torch.float32:
            allowed = tolerance.fp32_limit(sample, Options())
        else:
            allowed = torch.tensor(tolerance.half_limit(want, reference_attention(sample, Options(), out.dtype)[0]))
        if exact and not ((got - want).abs() <= allowed).all():
            raise UnsupportedError(f"Wrong result: the error is {error:.1e}, and {allowed.min():.1e} is allowed.")
        errors.append(error)
    return max(errors)


def require_peer(run: timing.Runner, peer: str) -> None:
    try:
        run()
    except RuntimeError as refusal:
        raise UnsupportedError(f"torch's {peer} kernel does not take this call.") from refusal


def measure(workload: Workload, device: torch.device, sharpness: float = 1, peer: str = "default") -> Measurement:
    """Under the settings in force."""
    with aule.configure() as settings:
        if settings.approximations:
            raise UnsupportedError("Random inputs cannot check int8 or sparse attention. Use `aule bench --quality`.")
    tensors = workload.tensors(device, sharpness)
    query, key, value, mask = tensors[:4]
    runners = {
        "aule": lambda: aule.scaled_dot_product_attention(query, key, value, mask),
        "torch": lambda: stock_sdpa(query, key, value, mask),
    }
    with torch.no_grad(), PEERS[peer]():
        with aule.record() as report:
            error = checked_error(runners["aule"](), tensors)
        require_peer(runners["torch"], peer)
        eager: dict[str, float] = {}
        if device.type == "cuda" and "vulkan" not in report.calls:  # a graph cannot hold Vulkan's work
            times = timing.race_on_gpu(runners, device)
            eager = timing.race(runners, device, rounds=5) if times["torch"] < timing.SHORT_SECONDS else times
        else:
            times = timing.race(runners, device)
    measured = Measurement.of(workload, next(iter(report.kernels)), times["aule"], times["torch"], error, device)
    return dataclasses.replace(measured, eager_seconds=eager.get("aule"), torch_eager_seconds=eager.get("torch"))
