"""An operation cannot be put off past a write to what it reads."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aule_kernels.integrations.diffusers.fusion.trace import Function, tensors_among

_WRITES = re.compile(r".*[^_]_|__i[a-z]+__|__setitem__|__set__|data_ptr")
_REGISTERED = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)


@functools.lru_cache(4096)
def _may_write(function: Function) -> bool:
    """Another library's operation may, whatever its name."""
    return bool(_WRITES.fullmatch(getattr(function, "__name__", ""))) or isinstance(function, _REGISTERED)


def memory_of(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None


def shares_memory(tensors: Iterable[Tensor], leaves: Iterable[Tensor]) -> bool:
    return not set(map(memory_of, leaves)).isdisjoint(map(memory_of, tensors))


def overwriting(function: Function, args: Any, kwargs: dict[str, Any], leaves: Iterable[Tensor]) -> str:
    """Why this call must wait for all that reads `leaves`, if it must."""
    writes = _may_write(function) or "out" in kwargs or kwargs.get("inplace")
    if writes and shares_memory(tensors_among((*args, *kwargs.values())), leaves):
        return f"it may overwrite what its norm or rotation reads ({getattr(function, '__name__', function)})"
    return ""
