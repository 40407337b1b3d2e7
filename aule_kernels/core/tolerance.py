"""How far a kernel's results may lie from float64's. The tests and the benchmarks hold every kernel to this."""

import math

import torch
from torch import Tensor

from aule_kernels.core import dropout
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention

# Set once: torch's own fused kernels stay under it on every seed, and tf32 products do not.
FP32_MULTIPLE = 8
_FP32_UNIT = FP32_MULTIPLE * 2.0**-24


def largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.numel() else 0.0


def largest_error(got: Tensor, want: Tensor) -> float:
    return largest(got.detach().to(want.device).double() - want)


def rounding_step(want: Tensor, dtype: torch.dtype) -> float:
    return max(largest(want), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps


def half_limit(want: Tensor, plain: Tensor, factor: int = 2) -> float:
    """FlashAttention's rule for 16 bits: `factor` times the error of plain attention, or one rounding step."""
    plain_error = largest_error(plain, want)
    return max(factor * plain_error if math.isfinite(plain_error) else 0, rounding_step(want, plain.dtype))


def _largest_term_sums(rows: Tensor, columns: Tensor) -> Tensor:
    """For each row, the largest sum of |terms| among its products with `columns`: the scale of their rounding."""
    columns = columns.repeat_interleave(rows.shape[1] // columns.shape[1], 1)
    sums = rows.detach().double().abs() @ columns.detach().double().abs().mT
    return torch.nn.functional.pad(sums, (0, 1)).amax(-1, keepdim=True)  # with no keys, 0


def _scale(tensors: Tensors, options: Options) -> float:
    return tensors.query.shape[3] ** -0.5 if options.scale is None else abs(options.scale)


def _weight_error(tensors: Tensors, options: Options) -> Tensor:
    """The relative error of each row's weights: that of exp, plus the absolute error of a score."""
    growth = 1 + _scale(tensors, options) * _largest_term_sums(tensors.query, tensors.key)
    return _FP32_UNIT * growth * dropout.rescale(options.dropout_p)


def fp32_limit(tensors: Tensors, options: Options) -> Tensor:
    """For each row of the output."""
    return _weight_error(tensors, options) * largest(tensors.value)


def fp32_gradient_limits(tensors: Tensors, options: Options, out_grad: Tensor, lse_grad: Tensor | None) -> list[Tensor]:
    """For each row of the query's gradient, then for all of the key's, the value's and the mask's."""
    weight_error, scale = _weight_error(tensors, options), _scale(tensors, options)
    weight_grad = _largest_term_sums(out_grad, tensors.value) + (0 if lse_grad is None else lse_grad.abs()[..., None])
    score_grad_error = weight_error * weight_grad  # of a whole row of scores, shared out by its weights

    def worst_key(row_errors: Tensor) -> Tensor:
        """A key gathers the errors of the rows that attend to it, by weight. That sum is a value's gradient."""
        value = torch.zeros_like(tensors.value[..., :1], dtype=torch.float64, requires_grad=True)
        out, _ = reference_attention(tensors._replace(value=value, seed=None), options)
        return row_errors.new_tensor(largest(torch.autograd.grad(out, value, row_errors)[0]))

    sharers = 1 if tensors.mask is None else out_grad.shape[:3].numel() / max(tensors.mask.shape[:-1].numel(), 1)
    return [
        score_grad_error * scale * largest(tensors.key),
        worst_key(score_grad_error * scale * largest(tensors.query)),
        worst_key(weight_error * largest(out_grad)),
        weight_error.new_tensor(largest(score_grad_error) * sharers),
    ]
