"""Print what a thread block of the portable kernel takes on Hopper: for packed sequences, and for training.

A process of its own: the tests' Triton is in interpreter mode.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton

from aule_kernels.backends.triton.portable import plan
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.core.problem import Options, Tensors, describe

card = Card("sm90", processors=132)


def resources(problem):
    compiled = plan.forward_program(problem, card, plan.choose_tile("forward", problem, card)).compile(card)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    return {"registers": registers, "spilled": spilled, "threads": threads, "shared": shared}


tokens = torch.empty(1, 4096, 8, 64, dtype=torch.float16, device="meta").transpose(1, 2)
starts = torch.empty(9, dtype=torch.int32, device="meta")
packed = Tensors(tokens, tokens, tokens, query_starts=starts, key_starts=starts)
problems = describe(packed, Options(bottom_right=True), False), describe(Tensors(*packed[:3]), Options(), True)
print(json.dumps([resources(problem) for problem in problems]))
