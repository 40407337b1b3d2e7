"""Print the int8 Hopper kernel's machine code, with and without its yields.

A process of its own: the tests' Triton is in interpreter mode.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton

from aule_kernels.backends.triton.approximate import int8
from aule_kernels.backends.triton.hopper.plan import make_plan
from aule_kernels.backends.triton.mode import Mode
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.core.problem import Options, Tensors, describe

INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+([^;]+);\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/")


def disassembled(cubin):
    """Each instruction, and whether the warp's next one follows it at once."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-hex", path], text=True)
    return [
        (text.replace(".reuse", ""), int(word, 16) >> 41 & 0x1F == 0x11) for text, word in INSTRUCTION.findall(listing)
    ]


card, query = Card("sm90", processors=132), torch.empty(1, 12, 4096, 128, dtype=torch.bfloat16, device="meta")
problem = int8.quantised(describe(Tensors(query, query, query), Options(), False))
program = make_plan(problem, card, Mode(int8=True)).main
print(json.dumps([disassembled(program.compile(card).asm["cubin"]), disassembled(program.cubin(card))]))
