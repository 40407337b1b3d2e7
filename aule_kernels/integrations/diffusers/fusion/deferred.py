"""Norms that are put off until the attention call, and the pass that then does them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aule_kernels.core.prologue import NotFused, Recipe, Stream
from aule_kernels.dispatch.prologue import fused_prologue
from aule_kernels.integrations.diffusers.fusion.families import Family, Tables, is_written_in
from aule_kernels.platform import torch_private

NORM_NAMES = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
_IS_CENTRED = {"RMSNorm": False, "LayerNorm": True, "FP32LayerNorm": True}


class _Part(NamedTuple):
    rows: Tensor
    norm: Any = None
    across_heads: bool = False


class Deferred:
    """Stands for normalised queries or keys. It can be split into heads or joined. Anything else raises."""

    def __init__(self, parts: Sequence[_Part], joined_on: int | None = None) -> None:
        self.parts, self.joined_on, self.dtype = parts, joined_on, parts[0].rows.dtype

    @classmethod
    def of(cls, given: "Deferred | Tensor") -> "Deferred":
        return given if isinstance(given, Deferred) else cls([_Part(given)])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Deferred":
        ((rows, norm, _),) = self.parts
        if rows.ndim != 3 or dim not in (2, -1):
            raise NotFused("its processor reshapes queries or keys in a way that Aule does not know")
        return Deferred([_Part(rows.unflatten(2, sizes), norm, across_heads=True)])

    def to(self, dtype: torch.dtype) -> "Deferred":
        if dtype != self.dtype:
            raise NotFused("its processor converts queries or keys")
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.type_as and isinstance(args[0], Tensor):
            return args[0].to(args[1].dtype)
        if func is torch.cat and all(cls.of(each).joined_on is None for each in args[0]):
            return cls([cls.of(each).parts[0] for each in args[0]], args[1] if args[1:] else kwargs["dim"])
        raise NotFused(f"its processor passes queries or keys to {getattr(func, '__name__', func)}")


def _defer(norm: nn.Module, rows: Tensor) -> Deferred:
    if len(getattr(norm, "normalized_shape", None) or norm.dim) != 1:  # type: ignore[arg-type]
        raise NotFused("a norm spans several dimensions")
    return Deferred([_Part(rows, norm)])


class DeferringLayer:
    """An attention layer, but for its norms."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self.has_norms = layer, False
        for name, norm in layer.named_children():
            if name in NORM_NAMES:
                forward = type(norm).forward
                is_stock = is_written_in("torch", forward) or is_written_in("diffusers", forward)
                if type(norm).__name__ not in _IS_CENTRED or not is_stock:
                    raise NotFused(f"{name} is a {type(norm).__name__} that Aule does not know")
                if "forward" in vars(norm) or torch_private.may_have_forward_hooks(norm):
                    raise NotFused(f"{name} has a hook")
                setattr(self, name, functools.partial(_defer, norm))
                self.has_norms = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _tables_by_stream(tables: list[Tables], lengths: list[int], ends_early: bool) -> Iterator[Tables | tuple[()]]:
    covered = [cos.shape[1] for cos, _ in tables]
    if covered == lengths:
        yield from tables
        return
    if len(tables) != 1 or covered[0] > sum(lengths) or (covered[0] < sum(lengths) and not ends_early):
        raise NotFused("the rotary tables do not fit the tokens")
    (cos, sin), start = tables[0], 0
    for length in lengths:
        yield (cos[:, start : start + length], sin[:, start : start + length]) if start < covered[0] else ()
        start += length


def finish(given: Deferred | Tensor, token_dim: int, family: Family, rotary: Any) -> Tensor:
    """The queries or keys that the processor would have made. Their tokens lie along `token_dim`, 1 or 2."""
    if isinstance(given, Tensor) and rotary is None:
        return given
    deferred = Deferred.of(given)
    parts = (
        deferred.parts if token_dim == 1 else [part._replace(rows=part.rows.transpose(1, 2)) for part in deferred.parts]
    )
    if deferred.joined_on not in (None, token_dim) or any(part.rows.ndim != 4 for part in parts):
        raise NotFused("its processor joins queries or keys in a way that Aule does not know")
    lengths = [part.rows.shape[1] for part in parts]
    all_tables = (
        [()] * len(parts)
        if rotary is None
        else _tables_by_stream(family.read(rotary, parts[0].rows.shape[2]), lengths, family.ends_early)
    )
    streams, recipes = [], []
    for (rows, norm, across_heads), tables in zip(parts, all_tables, strict=True):
        streams.append(Stream(rows, getattr(norm, "weight", None), getattr(norm, "bias", None), *tables))
        if norm is None:
            recipes.append(Recipe(per_column=family.per_column))
        elif norm.eps is None:
            raise NotFused("a norm leaves its eps to torch")
        else:
            recipes.append(Recipe(norm.eps, _IS_CENTRED[type(norm).__name__], across_heads, True, family.per_column))
    joint = fused_prologue(streams, recipes)
    return joint if token_dim == 1 else joint.transpose(1, 2)
