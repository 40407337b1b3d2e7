"""The least kernel, which shows that Triton compiles here and that the driver runs what it makes."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import torch
import triton
import triton.language as tl

from aule_kernels.backends.triton.runtime.arguments import Pointer
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.backends.triton.runtime.program import Program


@triton.jit
def square(Matrix):
    entries = Matrix + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    matrix = tl.load(entries)
    tl.store(entries, tl.dot(matrix, matrix).to(tl.float16))


def run(device: torch.device) -> None:
    matrix = torch.ones(16, 16, dtype=torch.float16, device=device)
    Program(square, 1, {"Matrix": Pointer(torch.float16)}, {"num_warps": 1}).load(card_of(device), device)(
        Matrix=matrix
    )
    if not bool((matrix == 16).all()):
        raise RuntimeError("a test kernel ran, and gave a wrong result")
