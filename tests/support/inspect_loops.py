"""Compile the forward kernels for a consumer card that is not here, and print what their loops hold.

python inspect_loops.py ARCH [--full]. A process of its own: the tests' Triton is in interpreter mode.
"""

import itertools
import json
import sys
from unittest import mock

import torch
from assembly import ceilings, scratch_in_loops

import aule_kernels as aule
from aule_kernels.backends.triton import PORTABLE, kernels
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.launch import check_parameters
from aule_kernels.core.problem import Options, Tensors, describe

card, full = Card(sys.argv[1], processors=128), "--full" in sys.argv
BF16, FP16 = torch.bfloat16, torch.float16
EXACT, INT8 = aule.Settings(), aule.Settings(precision="int8")


def problem(dtype, head_dim, kind="plain"):
    keys = 77 if kind == "cross" else 4096
    query, key = (torch.empty(2, n, 8, head_dim, dtype=dtype, device="meta").transpose(1, 2) for n in (4096, keys))
    masks = {
        "bias": torch.empty(4096, keys, dtype=dtype, device="meta"),
        "padding": torch.empty(2, 1, 1, keys, dtype=torch.bool, device="meta"),
    }
    return describe(Tensors(query, key, key, masks.get(kind)), Options(causal=kind == "causal"), False)


def calls():
    """Flux first."""
    yield from ((problem(BF16, 128), settings) for settings in (EXACT, INT8))
    yield problem(FP16, 40), EXACT
    yield from (
        (problem(BF16, 128), aule.Settings(precision=each, sparsity=0.8)) for each in ("int8", "exact")[: 1 + full]
    )
    if card.is_amd:
        yield from ((problem(dtype, width), EXACT) for dtype, width in ((FP16, 64), (BF16, 512)))
    if full:
        widths = (40, 64, 80, 128, 160, 256, 512) if card.is_amd else (64, 128)
        kinds = itertools.product(widths, ("plain", "padding", "bias", "causal", "cross")[: 5 if card.is_amd else 3])
        yield from ((problem(dtype, *kind), EXACT) for kind, dtype in zip(kinds, itertools.cycle((FP16, BF16))))
        yield from ((problem(BF16, 128, kind), INT8) for kind in ("padding", "bias"))


def programs():
    for call, settings in calls():
        names = set()
        for kernel in PORTABLE.rivals(call, settings):
            name = "+".join((kernel.name, *kernel.approximation(call, settings).applied))
            if (settings is EXACT or "+" in name) and ((full and not call.mask) or name not in names):
                names.add(name)
                yield name, call, kernel.programs(call, settings)[0]


def facts(name, call, program):
    compiled, config = program.compile(card), program.arguments["C"].value
    found = {"name": name, "call": str(call), "head_dim": call.head_dim, "shared": compiled.metadata.shared}
    if card.is_amd:
        code = compiled.asm["amdgcn"]
        return found | {
            "scratch": scratch_in_loops(code),
            "buffer_loads": "buffer_load" in code,
            "matrices": "v_wmma" in code,
        }
    check_parameters(compiled, program.ordered)
    useful_flops = 4 * config.rows * config.keys * call.head_dim / program.options["num_warps"]
    return found | {"ceilings": ceilings(compiled.asm["ptx"], useful_flops)}


with mock.patch.object(kernels, "card_of", lambda device: card):
    print(json.dumps([facts(*each) for each in programs()]))
