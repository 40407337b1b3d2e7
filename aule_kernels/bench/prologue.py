"""The pass that normalises and rotates, against a copy of the same tensor."""

import functools
from collections.abc import Callable

import torch

import aule_kernels as aule
from aule_kernels.bench import timing
from aule_kernels.bench.training import Comparison
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.prologue import NotFused, Recipe, Stream
from aule_kernels.dispatch import prologue

# Tokens and heads of 128, and the recipe.
CASES = {"flux": (4608, 24, Recipe(1e-6, per_column=True)), "wan": (32760, 12, Recipe(1e-6, across_heads=True))}


@torch.no_grad()
def _against_copy(name: str, device: torch.device) -> Comparison:
    tokens, heads, recipe = CASES[name]
    with aule.configure() as settings:
        if device.type != "cuda" or not prologue.may_fuse(device, settings):
            raise UnsupportedError("Only Triton on a GPU has this pass.")
    rows = torch.randn(1, tokens, heads, 128, dtype=torch.bfloat16, device=device)
    cos, sin = torch.randn(2, 1, tokens, 1, 128, device=device)[..., :: 1 if recipe.per_column else 2]
    stream = Stream(rows, rows.new_ones(128 * (heads if recipe.across_heads else 1)), None, cos, sin)
    runners: dict[str, timing.Runner] = {
        "aule": functools.partial(prologue.fused_prologue, [stream], [recipe], torch.empty_like(rows)),
        "copy": rows.clone,
    }
    try:
        times = timing.race_on_gpu(runners, device)
    except NotFused as refusal:
        raise UnsupportedError(str(refusal)) from None
    return Comparison(name, "triton/prologue", "a copy", times["aule"], times["copy"], times["copy"] / times["aule"])


def cases(device: torch.device) -> dict[str, Callable[[], Comparison]]:
    return {name: functools.partial(_against_copy, name, device) for name in CASES}
