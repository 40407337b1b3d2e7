"""Forward plus backward, packed sequences and sliding windows."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import aule_kernels as aule
from aule_kernels import flash_attn
from aule_kernels.bench import timing
from aule_kernels.bench.calls import PEERS
from aule_kernels.bench.workloads import Workload, standard
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.platform.torch_private import stock_sdpa

WINDOW = 512


@dataclasses.dataclass(frozen=True)
class Comparison:
    case: str
    kernel: str
    peer: str
    seconds: float
    peer_seconds: float
    ratio: float


def compare(case: str, peer: str, ours: timing.Runner, theirs: timing.Runner, device: torch.device) -> Comparison:
    with aule.record() as report:
        ours()
    times = timing.race({"aule": ours, "peer": theirs}, device, rounds=9)
    return Comparison(
        case, next(iter(report.kernels)), peer, times["aule"], times["peer"], times["peer"] / times["aule"]
    )


def check_agreement(got: Tensor, want: Tensor) -> None:
    error = float((got.float() - want.float()).norm() / want.float().norm())
    if not error < max(2 * torch.finfo(got.dtype).eps, 1e-5):
        raise UnsupportedError(f"Wrong result: it differs from torch's by {error:.1e}.")


def _training(workload: Workload, kv_heads: int | None, causal: bool, peer: str, device: torch.device) -> Comparison:
    query, key, value = (workload.for_cpu() if device.type == "cpu" else workload).tensors(device)[:3]
    kv_heads = max(query.shape[1] * (kv_heads or workload.heads) // workload.heads, 1)
    leaves = [tensor.clone().requires_grad_() for tensor in (query, key[:, :kv_heads], value[:, :kv_heads])]
    out_grad = torch.randn_like(query)

    def step(attend: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        out = attend(*leaves, is_causal=causal, enable_gqa=kv_heads != query.shape[1])
        return torch.autograd.grad(out, leaves, out_grad)

    ours, theirs = (functools.partial(step, attend) for attend in (aule.scaled_dot_product_attention, stock_sdpa))
    with PEERS[peer]():
        for got, want in zip(ours(), theirs(), strict=True):
            check_agreement(got, want)
        return compare(f"{workload.name}, forward + backward", f"torch {peer}", ours, theirs, device)


def _varlen(device: torch.device) -> Comparison:
    count, dtype = (4, torch.float32) if device.type == "cpu" else (128, torch.float16)
    lengths = torch.randint(2048, 4097, (count,), generator=torch.Generator().manual_seed(0)).to(device)
    present = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
    padded = torch.randn(*present.shape, 3, 8, 64, dtype=dtype, device=device)
    packed, starts = padded[present], torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    ours = functools.partial(flash_attn.flash_attn_varlen_qkvpacked_func, packed, starts, present.shape[1])
    query, key, value = padded.permute(2, 0, 3, 1, 4)
    theirs = functools.partial(stock_sdpa, query, key, value, present[:, None, None])
    check_agreement(ours(), theirs().transpose(1, 2)[present])
    return compare(f"{count} packed sequences", "torch, padded and masked", ours, theirs, device)


def _window(device: torch.device) -> Comparison:
    workload = Workload("window", 1, 16, 16384, 16384, 128, "bfloat16")
    query, key, value = (workload.for_cpu() if device.type == "cpu" else workload).tensors(device)[:3]
    ours = functools.partial(aule.flash_attention, query, key, value, False, window_size=(WINDOW // 2, WINDOW // 2))
    positions = torch.arange(key.shape[2], device=device)
    band = (positions - positions[-WINDOW:, None]).abs() <= WINDOW // 2
    check_agreement(ours()[:, :, -WINDOW:], stock_sdpa(query[:, :, -WINDOW:], key, value, band))
    full = functools.partial(stock_sdpa, query, key, value)
    return compare(f"window of {WINDOW} in {key.shape[2]}", "torch, full attention", ours, full, device)


def cases(device: torch.device) -> dict[str, Callable[[], Comparison]]:
    causal = Workload("causal 32/8", 1, 32, 4096, 4096, 128, "bfloat16")
    steps = [(standard()["flux"], None, False), (standard()["sdxl_hi"], None, False), (causal, 8, True)]
    pairs = [(step, "default") for step in steps]
    if device.type == "cuda":
        in_fp32 = [dataclasses.replace(each, name=f"{each.name} fp32", dtype="float32") for each, _, _ in steps[:2]]
        pairs = [(step, peer) for step in steps for peer in ("flash", "default")]
        pairs += [((workload, None, False), "default") for workload in in_fp32]
    return {
        f"{step[0].name} against {peer}": functools.partial(_training, *step, peer, device) for step, peer in pairs
    } | {"varlen": functools.partial(_varlen, device), "window": functools.partial(_window, device)}
