"""An attention call: its tensors, its options, and the checked description that back ends plan from.

On the way from a public function to its op, records are unpacked and built anew: an older torch's compiler cannot trace
a slice, property or `_replace` of one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.errors import InputError

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALF_DTYPES = (torch.float16, torch.bfloat16)
UNBOUNDED = -1
# Positions are 32-bit in the kernels, and a position plus a window must fit as well.
MAX_LENGTH = 2**28
MAX_HEAD_DIM = 2**16

Strides = tuple[int, ...]


class Tensors(NamedTuple):
    """Query, key and value are (batch, heads, length, head_dim).

    A packed call has batch 1, and sequence i spans starts[i] to starts[i + 1] of the length.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    slopes: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    seed: Tensor | None = None


class Options(NamedTuple):
    causal: bool = False
    scale: float | None = None
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    bottom_right: bool = False
    return_lse: bool = False


class Mask(NamedTuple):
    dtype: torch.dtype
    strides: Strides  # over (batch, heads, queries, keys); 0 where it broadcasts
    aligned: bool
    needs_grad: bool

    @property
    def additive(self) -> bool:
        return self.dtype != torch.bool


class Problem(NamedTuple):
    """Everything about a call but its data. A back end honours every field, or refuses.

    Query i sits at position p = i, or p = i + keys - queries if `bottom_right`. It sees the keys j
    with p - left <= j <= p + right. A scaled score goes through the softcap, then gains
    -slope * |p - j| and the mask.
    """

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    query_strides: Strides
    key_strides: Strides
    value_strides: Strides
    aligned: bool  # query, key and value all start on a 16-byte boundary
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float
    deterministic: bool
    mask: Mask | None
    slope_strides: Strides | None  # over (batch or sequence, heads)
    sequences: int | None  # how many are packed together
    needs_lse: bool
    needs_grad: bool
    stands_for_keys: int = 0  # of a longer call, whose kernel this one is to time or judge

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // max(self.kv_heads, 1)

    @property
    def empty(self) -> bool:
        return 0 in (self.batch, self.heads, self.queries, self.keys, self.value_dim, self.sequences)

    @property
    def banded(self) -> bool:
        return (self.left, self.right) != (UNBOUNDED, UNBOUNDED)

    @property
    def causal(self) -> bool:
        return (self.left, self.right) == (UNBOUNDED, 0)

    @property
    def shift(self) -> int:
        """The position of query 0."""
        return self.keys - self.queries if self.bottom_right else 0

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries, self.value_dim

    @property
    def out_strides(self) -> Strides:
        return strides_like(self.query_strides, self.out_shape)

    @property
    def extras(self) -> list[str]:
        """The features beyond masks and causality, which the simpler kernels refuse."""
        used = []
        if self.left != UNBOUNDED or self.right > 0:
            used.append("a sliding window")
        if self.softcap > 0:
            used.append("softcap")
        if self.slope_strides is not None:
            used.append("ALiBi")
        if self.dropout_p > 0:
            used.append("dropout")
        if self.sequences is not None:
            used.append("packed sequences")
        return used

    def __str__(self) -> str:
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        notes = ["causal"] * self.causal + ["masked"] * (self.mask is not None) + self.extras
        size = f"batch {self.batch}, {heads} heads of {self.head_dim}, {self.queries} x {self.keys}"
        return ", ".join([size, dtype_name(self.dtype), *notes])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def strides_like(given: Strides, shape: tuple[int, ...]) -> Strides:
    """Dense strides for `shape`, in the order of `given`, so that a model's merge of the heads is free."""
    _, heads, length, width = shape
    if given[1] < given[2]:
        return length * heads * width, width, heads * width, 1
    return heads * length * width, length * width, width, 1


def dense_like(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(shape, strides_like(tensor.stride(), shape))


def laid_out_like(result: Tensor, given: Tensor) -> Tensor:
    """A compiled graph is planned around the fake kernel's strides, whichever back end runs."""
    if result.stride() == strides_like(given.stride(), result.shape):
        return result
    return dense_like(given, result.shape).copy_(result)


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and (
        tensors.query.requires_grad
        or tensors.key.requires_grad
        or tensors.value.requires_grad
        or (tensors.mask is not None and tensors.mask.requires_grad)
    )


def _broadcast_strides(tensor: Tensor, shape: tuple[int, ...]) -> Strides:
    own = tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (0,) * (len(shape) - tensor.ndim) + own


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {meaning} = {shape}.")


def _check_operand(
    name: str, shape: torch.Size, dtype: torch.dtype, query_shape: torch.Size, query_dtype: torch.dtype
) -> None:
    if len(shape) != 4:
        raise InputError(f"{name} must be (batch, heads, length, head_dim), but has shape {tuple(shape)}.")
    if dtype not in DTYPES:
        raise InputError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype}.")
    if dtype != query_dtype:
        raise InputError(f"{name} is {dtype}, but must match query's {query_dtype}.")
    if shape[0] != query_shape[0]:
        raise InputError(f"{name} has batch {shape[0]}, but must match query's {query_shape[0]}.")
    if shape[2] > MAX_LENGTH:
        raise InputError(f"{name} has length {shape[2]}, above the limit of {MAX_LENGTH}.")
    if shape[3] > MAX_HEAD_DIM:
        raise InputError(f"{name} has head_dim {shape[3]}, above the limit of {MAX_HEAD_DIM}.")


def _check_tensors(tensors: Tensors) -> None:
    query, key, value, mask, slopes, query_starts, _, _ = tensors
    # Text generation comes here for every token, so each attribute is read once.
    query_shape, key_shape, value_shape, dtype, device = query.shape, key.shape, value.shape, query.dtype, query.device
    _check_operand("query", query_shape, dtype, query_shape, dtype)
    _check_operand("key", key_shape, key.dtype, query_shape, dtype)
    _check_operand("value", value_shape, value.dtype, query_shape, dtype)
    for index, given in enumerate(tensors):
        if index and given is not None and given.device != device:
            raise InputError(f"{tensors._fields[index]} is on {given.device}, but must be on query's device, {device}.")

    batch, heads, queries, head_dim = query_shape
    _, kv_heads, keys, key_dim = key_shape
    _, value_heads, values, _ = value_shape
    if head_dim == 0:
        raise InputError("query has head_dim 0, but it must be at least 1.")
    if key_dim != head_dim:
        raise InputError(f"key has head_dim {key_dim}, but must match query's {head_dim}.")
    if value_heads != kv_heads:
        raise InputError(f"value has {value_heads} heads, but must match key's {kv_heads}.")
    if values != keys:
        raise InputError(f"value has length {values}, but must match key's {keys}.")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise InputError(
            f"query has {heads} heads, which must be a multiple of key's {kv_heads}. "
            "The layout is (batch, heads, length, head_dim)."
        )
    if mask is not None:
        if mask.dtype not in (torch.bool, *DTYPES):
            raise InputError(f"mask must be bool or floating point, not {mask.dtype}.")
        _check_broadcast("mask", mask, (batch, heads, queries, keys), "(batch, heads, queries, keys)")
    if slopes is not None:
        entries = batch if query_starts is None else query_starts.shape[0] - 1
        _check_broadcast("alibi_slopes", slopes, (entries, heads), "(batch, heads)")


def _check_options(options: Options) -> None:
    if options.scale is not None and not math.isfinite(options.scale):
        raise InputError(f"scale must be finite, not {options.scale}.")
    if not 0 <= options.softcap < math.inf:
        raise InputError(f"softcap must be finite and 0 or more, not {options.softcap}.")
    if not 0 <= options.dropout_p <= 1:
        raise InputError(f"dropout_p must be between 0 and 1, not {options.dropout_p}.")
    if min(window := (options.window_left, options.window_right)) < UNBOUNDED:
        raise InputError(f"window_size is {window}, but each side must be 0 or more, or -1 for no bound.")


def check_call(tensors: Tensors, options: Options) -> None:
    _check_tensors(tensors)
    _check_options(options)


def describe(tensors: Tensors, options: Options, training: bool) -> Problem:
    check_call(tensors, options)
    query, key, value, mask, slopes, query_starts, _, _ = tensors
    batch, heads, queries, head_dim = query.shape
    _, kv_heads, keys, value_dim = value.shape
    sequences = None if query_starts is None else query_starts.shape[0] - 1

    def bound(side: int) -> int:
        return UNBOUNDED if side >= queries + keys else side

    return Problem(
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        keys=keys,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=query.dtype,
        device=query.device,
        query_strides=query.stride(),
        key_strides=key.stride(),
        value_strides=value.stride(),
        aligned=(query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16 == 0,
        scale=head_dim**-0.5 if options.scale is None else options.scale,
        left=bound(options.window_left),
        right=0 if options.causal else bound(options.window_right),
        bottom_right=options.bottom_right,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        deterministic=options.deterministic or (training and torch.are_deterministic_algorithms_enabled()),
        mask=None
        if mask is None
        else Mask(
            mask.dtype,
            _broadcast_strides(mask, (batch, heads, queries, keys)),
            aligned=mask.data_ptr() % 16 == 0,
            needs_grad=training and mask.requires_grad,
        ),
        slope_strides=None if slopes is None else _broadcast_strides(slopes, (batch, heads)),
        sequences=sequences,
        needs_lse=options.return_lse,
        needs_grad=training,
    )
