"""The attention calls of real diffusion models."""

import dataclasses
import json
from importlib import resources

import torch

from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Tensors


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    dtype: str
    mask: str | None = None

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_dim

    def for_cpu(self) -> "Workload":
        """In fp32, and small enough to time in a few seconds."""
        limit = 4096
        sizes = (min(self.heads, 2), min(self.queries, limit), min(self.keys, limit))
        return Workload(self.name, self.batch, *sizes, self.head_dim, "float32", self.mask)

    def tensors(self, device: torch.device, sharpness: float = 1) -> Tensors:
        """Unit-normal transposed views, as models pass them. Real queries are about 8 times as sharp."""
        generator = torch.Generator(device).manual_seed(0)
        query, key, value = (
            torch.randn(self.batch, length, self.heads, self.head_dim, generator=generator, device=device)
            .to(getattr(torch, self.dtype))
            .transpose(1, 2)
            for length in (self.queries, self.keys, self.keys)
        )
        mask = None
        if self.mask == "key_padding":
            mask = torch.ones(self.batch, 1, 1, self.keys, dtype=torch.bool, device=device)
            mask[-1, :, :, 20:128] = False
        return Tensors(query * sharpness, key, value, mask)


def standard() -> dict[str, Workload]:
    entries = json.loads(resources.files("aule_kernels.bench").joinpath("workloads.json").read_text())["workloads"]
    return {entry["name"]: Workload(**entry) for entry in entries}


def parse(text: str) -> Workload:
    """A standard workload's name, or batch,heads,queries,keys,head_dim,dtype."""
    known = standard()
    if (name := text.strip().lower()) in known:
        return known[name]
    *sizes, dtype = (part.strip() for part in name.split(","))
    dtype = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(dtype, dtype)
    counts = [int(size) for size in sizes if size.isdecimal() and int(size)]
    if len(counts) == len(sizes) == 5 and dtype in ("float16", "bfloat16", "float32"):
        batch, heads, queries, keys, head_dim = counts
        return Workload(",".join([*sizes, dtype]), batch, heads, queries, keys, head_dim, dtype)
    raise InputError(
        f"Unknown workload {text!r}. Name one of {', '.join(known)}, "
        "or give batch,heads,queries,keys,head_dim,dtype, such as 1,24,4608,4608,128,bfloat16."
    )
