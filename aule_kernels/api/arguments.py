"""From the arguments that users pass to the records that the dispatcher takes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aule_kernels.api.arrays import as_tensor
from aule_kernels.core import dropout
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Options, Tensors


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None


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
