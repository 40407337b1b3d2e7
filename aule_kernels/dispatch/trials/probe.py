"""A small, hard call that runs the same compiled code as a real one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.problem import UNBOUNDED, Options, Problem, Strides, Tensors, dtype_name

BATCH, HEADS, KV_HEADS = 2, 2, 1
CLUSTERS = 4


def _spacing(shape: tuple[int, ...], strides: Strides, dtype: torch.dtype) -> str:
    """What a compiler is told about a tensor's rows."""
    if strides[3] != 1:
        return "strided"
    steps = (stride * dtype.itemsize for size, stride in zip(shape, strides, strict=False) if size > 1)
    return "ragged" if any(step % 16 for step in steps) else "dense"


def _laid_out(values: Tensor, spacing: str, aligned: bool, device: torch.device) -> Tensor:
    """As a view into a buffer of NaN, so that a read outside the tensor shows."""
    batch, heads, length, width = values.shape
    start, step = int(not aligned), 1 + (spacing == "strided")
    pitch = (width * step // 16 + 2) * 16 + (spacing == "ragged")
    buffer = values.new_full((batch, length + 8, heads, pitch), math.nan if values.is_floating_point() else True)
    inside = (slice(None), slice(length), slice(None), slice(start, start + width * step, step))
    buffer[inside] = values.transpose(1, 2)
    return buffer.to(device)[inside].transpose(1, 2)


class Probe(NamedTuple):
    """Everything that a kernel is compiled for."""

    dtype: str
    head_dim: int
    value_dim: int
    queries: int
    keys: int
    spacing: str = "dense dense dense"  # of query, key and value
    aligned: bool = True
    mask: str = ""  # its dtype
    mask_rows: bool = False
    mask_spacing: str = "dense"
    mask_aligned: bool = True
    causal: bool = False
    left: bool = False
    right: bool = False
    bottom_right: bool = False
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    packed: bool = False
    lse: bool = False
    gradients: bool = False
    int8: bool = False
    sparse: bool = False
    deterministic: bool = False
    gentle: bool = False  # plain tensors that any working kernel gets nearly right

    @classmethod
    def of(cls, problem: Problem, lengths: tuple[int, int], approximations: tuple[str, ...]) -> "Probe":
        per_query, per_key = problem.out_shape[:3], (problem.batch, problem.kv_heads, problem.keys)
        layouts = ((per_query, problem.query_strides), (per_key, problem.key_strides), (per_key, problem.value_strides))
        probe = cls(
            dtype_name(problem.dtype),
            problem.head_dim,
            problem.value_dim,
            *lengths,
            spacing=" ".join(_spacing(shape, strides, problem.dtype) for shape, strides in layouts),
            aligned=problem.aligned,
            causal=problem.causal,
            left=problem.left != UNBOUNDED,
            right=problem.right != UNBOUNDED and not problem.causal,
            bottom_right=problem.bottom_right,
            softcap=problem.softcap > 0,
            alibi=problem.slope_strides is not None,
            dropout=problem.dropout_p > 0,
            packed=problem.sequences is not None,
            lse=problem.needs_lse,
            gradients=problem.needs_grad,
            int8="int8" in approximations,
            sparse="sparse" in approximations,
            deterministic=problem.needs_grad and problem.deterministic,
        )
        if (mask := problem.mask) is None:
            return probe
        return probe._replace(
            mask=dtype_name(mask.dtype),
            mask_rows=mask.strides[2] != 0,
            mask_spacing=_spacing(per_query, mask.strides, mask.dtype),
            mask_aligned=mask.aligned,
        )

    def made_gentle(self) -> "Probe":
        """With only what torch picks a kernel by."""
        shape = (self.dtype, self.head_dim, self.value_dim, self.queries, self.keys)
        return Probe(*shape, mask=self.mask, mask_rows=self.mask_rows, causal=self.causal, gentle=True)

    def __str__(self) -> str:
        given = {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
        return ", ".join(name if value is True else f"{name} {value}" for name, value in given.items())

    @property
    def options(self) -> Options:
        return Options(
            causal=self.causal,
            window_left=90 if self.left else UNBOUNDED,
            window_right=9 if self.right else UNBOUNDED,
            softcap=20.0 * self.softcap,
            dropout_p=0.2 * self.dropout,
            deterministic=self.deterministic,
            bottom_right=self.bottom_right,
            return_lse=self.lse,
        )

    def tensors(self, device: torch.device) -> Tensors:
        """The same on every device and in every run. torch's own generator is left alone."""
        generator = torch.Generator().manual_seed(0)
        if self.gentle:
            query, key, value = (each.to(device, getattr(torch, self.dtype)) for each in self._normal(generator))
            return Tensors(query, key, value, self._mask(generator).to(device) if self.mask else None)
        operands = self._clustered(generator) if self.sparse else self._sharp(generator)
        query, key, value = (
            _laid_out(values.to(getattr(torch, self.dtype)), spacing, self.aligned, device)
            for values, spacing in zip(operands, self.spacing.split(), strict=True)
        )

        def integers(*values: int) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        return Tensors(
            query,
            key,
            value,
            _laid_out(self._mask(generator), self.mask_spacing, self.mask_aligned, device) if self.mask else None,
            torch.tensor([0.05, 0.01], dtype=torch.float32, device=device) if self.alibi else None,
            integers(0, 9, 9, self.queries) if self.packed else None,
            integers(0, 20, 25, self.keys) if self.packed else None,
            integers(1234) if self.dropout else None,
        )

    def _normal(self, generator: torch.Generator) -> list[Tensor]:
        batch = 1 if self.packed or self.sparse else BATCH
        per_key = (batch, KV_HEADS, self.keys)
        shapes = ((batch, HEADS, self.queries, self.head_dim), (*per_key, self.head_dim), (*per_key, self.value_dim))
        return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]

    def _sharp(self, generator: torch.Generator) -> list[Tensor]:
        """Flat rows beside sharp ones, and a large last key, which comes when a softmax has settled."""
        query, key, value = self._normal(generator)
        # Sharp rows magnify the error that int8 and 16-bit gradients are allowed.
        for start, sharpness in enumerate((2, 2) if self.int8 or self.gradients else (4, 16, 48)):
            query[:, 0, start::5] *= sharpness  # the other head stays on a kernel's quick path
        key[:, :, -1] *= 2
        query[1:] += 6 * self.int8  # so that the loop with offsets runs too
        return [query, key, value]

    def _clustered(self, generator: torch.Generator) -> list[Tensor]:
        """Each token attends to its own kind, so that rightly grouped sparse attention is all but exact."""
        query, key, value = (noise / 20 for noise in self._normal(generator))
        kinds = torch.randint(CLUSTERS, (self.keys,), generator=generator)
        codes, meanings = (
            torch.randn(CLUSTERS, width, generator=generator, dtype=torch.float32)
            for width in (self.head_dim, self.value_dim)
        )
        codes = torch.nn.functional.normalize(codes - codes.mean(0), dim=1) * 4 * self.head_dim**0.25
        return [query + codes[kinds], key + codes[kinds], value + meanings[kinds]]

    def _mask(self, generator: torch.Generator) -> Tensor:
        """Mixed tiles, hidden ones, clear ones, and rows that see no key."""
        shape = (1 if self.packed or self.sparse else BATCH, 1, self.queries if self.mask_rows else 1, self.keys)
        bias = torch.randn(shape, generator=generator, dtype=torch.float32)
        bias[bias < -0.5] = -math.inf
        bias[..., 128:256], bias[..., 256:384], bias[:, :, 3::50] = -math.inf, 0, -math.inf
        return bias > -math.inf if self.mask == "bool" else bias.to(getattr(torch, self.mask))
