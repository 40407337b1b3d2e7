"""From the arguments that users pass to the records that the dispatcher takes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aule_kernels.api.arrays import as_tensor
from aule_kernels.backends.tiling import spans
from aule_kernels.core import dropout
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import UNBOUNDED, Options, Tensors


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None


def check_rank(name: str, tensor: Tensor | None, dimensions: Sequence[str]) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != len(dimensions):
        given = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise InputError(f"{name} must be a tensor of ({', '.join(dimensions)}), but {given}.")


def window_sides(window_size: int | Sequence[int]) -> Sequence[int]:
    """A whole number W is Aule-Attention's form: each query's own position, and W - 1 on each side."""
    if not isinstance(window_size, (int, np.integer)):
        return window_size
    if isinstance(window_size, bool) or (window_size < 1 and window_size != UNBOUNDED):
        raise InputError(f"window_size is {window_size}, but a whole number must be 1 or more, or -1 for no window.")
    side = UNBOUNDED if window_size == UNBOUNDED else int(window_size) - 1
    return side, side


def make_options(
    causal: bool,
    scale: float | None,
    window_size: Sequence[int],
    softcap: float,
    dropout_p: float,
    deterministic: bool,
    return_lse: bool,
    bottom_right: bool = False,
) -> Options:
    if not isinstance(causal, (int, np.bool_)) or causal not in (0, 1):
        raise InputError(f"causal must be True or False, not {causal!r}.")
    try:
        left, right = map(operator.index, window_size)
    except (TypeError, ValueError):
        raise InputError(f"window_size must be two whole numbers, (left, right), not {window_size!r}.") from None
    scale = None if scale is None else number("scale", scale)
    softcap, dropout_p = number("softcap", softcap), number("dropout_p", dropout_p)
    return Options(
        bool(causal), scale, left, right, softcap, dropout_p, bool(deterministic), bottom_right, bool(return_lse)
    )


def make_tensors(query: Any, key: Any, value: Any, mask: Any, slopes: Any, options: Options) -> Tensors:
    if not isinstance(query, Tensor) == isinstance(key, Tensor) == isinstance(value, Tensor):
        kinds = ", ".join(type(given).__name__ for given in (query, key, value))
        raise InputError(f"query, key and value must all be torch tensors or all be NumPy arrays, not {kinds}.")
    query, key, value = as_tensor("query", query), as_tensor("key", key), as_tensor("value", value)
    return Tensors(
        query,
        key,
        value,
        None if mask is None else as_tensor("mask", mask),
        None if slopes is None else _constant_slopes(as_tensor("alibi_slopes", slopes)),
        seed=dropout.draw_seed(query.device) if options.dropout_p else None,
    )


def _constant_slopes(slopes: Tensor) -> Tensor:
    if slopes.requires_grad and torch.is_grad_enabled():
        raise InputError("alibi_slopes cannot be learned. Detach it, or pass the bias as an additive mask.")
    return slopes.float()


def _starts(name: str, starts: Tensor, tokens: Tensor) -> Tensor:
    check_rank(name, starts, ("sequences + 1",))
    if starts.dtype != torch.int32 or not len(starts):
        raise InputError(f"{name} must be int32 and start with 0, but is {starts.dtype} with {len(starts)} items.")
    if starts.device.type == "cpu" and not torch.compiler.is_compiling():  # on a GPU, a kernel checks them
        spans(name, starts, tokens.shape[2])
    return starts.to(tokens.device).contiguous()


def with_starts(tensors: Tensors, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensors:
    """A packed call."""
    query_starts = _starts("cu_seqlens_q", cu_seqlens_q, tensors.query)
    key_starts = _starts("cu_seqlens_k", cu_seqlens_k, tensors.key)
    if len(query_starts) != len(key_starts):
        raise InputError(f"cu_seqlens_q has {len(query_starts)} items, and cu_seqlens_k must have as many.")
    query, key, value, mask, slopes, _, _, seed = tensors
    return Tensors(query, key, value, mask, slopes, query_starts, key_starts, seed)
