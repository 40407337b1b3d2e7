"""torch's own SDPA, for the calls where it does not build the whole score matrix."""

import contextlib
import functools
import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from aule_kernels.backends.base import ROUNDS_SCORES, Backward, Forward, Gradients, Result, Upstream, compact
from aule_kernels.backends.sparse import WithSparse
from aule_kernels.backends.torch.switches import has_cudnn, without_cudnn
from aule_kernels.core.problem import DTYPES, HALF_DTYPES, Problem, Tensors
from aule_kernels.core.settings import Settings
from aule_kernels.platform.torch_private import may_autocast, sdpa_choice, stock_sdpa

# A score matrix with no more elements than this is no larger than one of our tiles.
SMALL_SCORES = 2**24
# torch's GPU kernels multiply a bias by log2(e). Below this it overflows; at this it still swamps any score.
LOWEST_BIAS = -1e37
TOO_LARGE = "it would build the whole score matrix"
# On MPS torch reports every call as unfused, and picks its Metal kernel further down.
METAL_KERNEL_SINCE = "2.14"
METAL_HEAD_DIMS = (32, 64, 72, 80, 96, 128, 256)
METAL_MIN_QUERIES = 9


def _avoids_cudnn(problem: Problem) -> bool:
    return problem.needs_grad and has_cudnn(problem.device)


def _has_metal_kernel(problem: Problem) -> bool:
    return (
        torch.__version__ >= METAL_KERNEL_SINCE  # which compares as a version
        and not problem.needs_grad
        and problem.head_dim == problem.value_dim
        and problem.head_dim in METAL_HEAD_DIMS
        and problem.queries >= METAL_MIN_QUERIES
    )


def _is_fused(problem: Problem, kv_heads: int) -> bool:
    """Ask torch, with stand-ins of the right shapes that take one row of memory each."""

    def stand_in(heads: int, length: int, width: int, needs_grad: bool = problem.needs_grad) -> Tensor:
        row = torch.empty(width, dtype=problem.dtype, device=problem.device)
        return row.expand(problem.batch, heads, length, width).requires_grad_(needs_grad)

    if problem.device.type not in ("cpu", "cuda", "xpu"):
        return problem.device.type == "mps" and _has_metal_kernel(problem)
    mask = stand_in(problem.heads, problem.queries, problem.keys, problem.mask.needs_grad) if problem.mask else None
    try:
        with without_cudnn() if _avoids_cudnn(problem) else contextlib.nullcontext():
            choice = sdpa_choice(
                stand_in(problem.heads, problem.queries, problem.head_dim),
                stand_in(kv_heads, problem.keys, problem.head_dim),
                stand_in(kv_heads, problem.keys, problem.value_dim),
                mask,
                is_causal=problem.causal,
                enable_gqa=kv_heads != problem.heads,
            )
    except RuntimeError:  # torch's way to say that the user has switched off every kernel that fits
        return False
    return choice not in (SDPBackend.ERROR.value, SDPBackend.MATH.value)  # Intel's is called OVERRIDEABLE


def _may_round_scores(problem: Problem) -> bool:
    """The unfused path does on a Mac, and wherever a program has allowed it, as ComfyUI has."""
    return problem.dtype in HALF_DTYPES and not _is_fused(problem, problem.heads)


def _is_small(problem: Problem) -> bool:
    return problem.batch * problem.heads * problem.queries * problem.keys <= SMALL_SCORES


def _needs_copy(problem: Problem) -> bool:
    """The fused kernels need unit steps along head_dim, and on a GPU, aligned rows that 32 bits can index."""
    layouts = query, key, value = problem.query_strides, problem.key_strides, problem.value_strides
    row_steps = query[2], key[2], value[2]
    if not query[3] == key[3] == value[3] == 1 or 0 in row_steps or max(row_steps) >= 2**24:
        return True
    if problem.device.type == "cpu":
        return False
    return not problem.aligned or any(stride % 8 or not stride for strides in layouts for stride in strides[:3])


def _refusals_to_train(problem: Problem) -> list[str]:
    is_half_on_cpu = problem.device.type == "cpu" and problem.dtype in HALF_DTYPES
    checks = {
        "its gradients vary between runs": problem.deterministic,
        "its 16-bit gradients on the CPU are coarse": is_half_on_cpu,
        # It rebuilds the weights from a rounded log-sum-exp.
        "its gradients go wrong under very negative masks": problem.mask and problem.mask.additive,
    }
    return [reason for reason, holds in checks.items() if holds]


def _bias(mask: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """An additive mask that is safe in every fused kernel, and the rows that see no key."""
    if mask.dtype == torch.bool:
        blind = ~mask.any(-1, keepdim=True)
        bias = torch.zeros_like(mask, dtype=key.dtype).masked_fill_(~(mask | blind), -math.inf)
    else:
        blind = mask.amax(-1, keepdim=True) == -math.inf
        bias = mask.to(key.dtype)
        if key.dtype != torch.float16:
            bias = torch.where(bias == -math.inf, bias, bias.clamp(min=LOWEST_BIAS))
        bias = bias.masked_fill(blind, 0)
    return bias.expand(*bias.shape[:3], key.shape[2]).contiguous(), blind


@functools.lru_cache(256)
def _forward(causal: bool, scale: float | None, copy: bool, group: int, repeats: bool, masked: bool) -> Forward:
    """The same for every length."""
    grouped = group > 1 and not repeats

    def forward(tensors: Tensors) -> Result:
        query, key, value = tensors[:3]
        if copy:
            query, key, value = (t.clone(memory_format=torch.contiguous_format) for t in (query, key, value))
        if repeats:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        if tensors.mask is None:
            return stock_sdpa(query, key, value, None, 0.0, causal, scale=scale, enable_gqa=grouped), None
        bias, blind = _bias(compact(tensors.mask), key)
        return stock_sdpa(query, key, value, bias, scale=scale, enable_gqa=grouped).masked_fill(blind, 0), None

    # torch takes a microsecond to parse keywords, which a UNet's many small calls would feel.
    bare = not (copy or causal or masked) and group == 1 and scale is None

    def without_autocast(tensors: Tensors) -> Result:
        if not may_autocast():
            return (stock_sdpa(tensors[0], tensors[1], tensors[2]), None) if bare else forward(tensors)
        with torch.autocast(tensors.query.device.type, enabled=False):
            return forward(tensors)

    return without_autocast


class FusedKernel(WithSparse):
    name = "sdpa"
    dtypes = DTYPES
    takes_extras = False
    differentiates_masks = True
    uses_autograd = True
    is_ours = False

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int] | None:
        """On ROCm, torch may pick a kernel that was never built for the card, whose launch fails in silence."""
        return None if problem.device.type == "cpu" else (256, 256)

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        mask, causal = problem.mask, problem.causal
        reasons = super().refusals(problem, settings)
        if problem.needs_lse:
            reasons.append("it does not return the log-sum-exp")
        if causal and problem.shift != 0:
            reasons.append("it aligns causal masks top-left")
        if causal and mask:
            reasons.append("it takes a mask or causality, not both")
        if mask and mask.dtype not in (torch.bool, problem.dtype):
            reasons.append("it would round the mask")
        if problem.scale <= 0:  # the fused kernels mask before they scale
            reasons.append("it needs a positive scale")
        if settings.fp32_scores and _may_round_scores(problem):
            reasons.append(ROUNDS_SCORES)
        if problem.needs_grad:
            reasons += _refusals_to_train(problem)
        # The fused kernels need a mask with a column for each key.
        widens_mask = mask and mask.strides[2] and not mask.strides[3] and problem.keys > 1
        if not (reasons or _is_small(problem) or (not widens_mask and _is_fused(problem, problem.heads))):
            reasons.append(TOO_LARGE)
        return reasons

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        scale, group = None if problem.scale == problem.head_dim**-0.5 else problem.scale, problem.group
        repeats = group > 1 and not _is_fused(problem, problem.kv_heads)
        forward = _forward(problem.causal, scale, _needs_copy(problem), group, repeats, problem.mask is not None)
        return without_cudnn()(forward) if _avoids_cudnn(problem) else forward

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        """For a compiled graph, which cannot keep torch's own record of the forward pass. So that runs again."""
        forward = self.prepare(problem, settings)

        def backward(tensors: Tensors, upstream: Upstream) -> Gradients:
            with torch.inference_mode(False), torch.enable_grad():  # inside an op, the second alone records nothing
                query, key, value = leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
                out, _ = forward(tensors._replace(query=query, key=key, value=value))
                query_grad, key_grad, value_grad = torch.autograd.grad(out, leaves, upstream.out_grad)
            return query_grad, key_grad, value_grad, None

        return backward


FUSED = FusedKernel()
