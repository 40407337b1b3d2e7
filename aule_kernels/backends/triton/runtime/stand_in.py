"""Running another card's code on the one that is present, and at that card's pace.

A GeForce's matrix units are up to five times slower than Hopper's. So in a paced stand-in, each matrix instruction is
followed by idle ones, which add zero to the same sums, until it has taken a GeForce's cycles.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from aule_kernels.backends.triton.runtime import cuda_driver, launch
from aule_kernels.backends.triton.runtime.arguments import Pointer
from aule_kernels.backends.triton.runtime.card import GEFORCE_CYCLES, KIB, Card, Pace

RESERVED_SHARED = KIB  # by the driver, for each thread block
MOST_BLOCKS = 8  # beyond this, shared memory is not what limits them
_MMA = re.compile(
    r"(mma\.sync\.aligned\.m16n8k(?:16|32)\.row\.col(?:\.satfinite)?\.(f32|f16|s32)\.\S+)"
    r"\s+(\{.*?\}),\s*(\{.*?\}),\s*\{.*?\},\s*\{.*?\};",
    re.DOTALL,
)

_TIMED = {
    "f32": "k16.row.col.f32.f16.f16.f32",
    "f16": "k16.row.col.f16.f16.f16.f16",
    "s32": "k32.row.col.s32.s8.s8.s32",
}
_TIMED_WARPS, _SCHEDULERS, _CHAINS, _STEPS, _TURNS = 16, 4, 8, 64, 50_000
_TIMER = """.version 8.0
.target sm_80
.address_size 64
.visible .entry time(.param .u64 Times) {{
    .reg .b32 a, turn, sum<32>; .reg .u64 times, cycle<2>, nanosecond<2>; .reg .pred again;
    ld.param.u64 times, [Times]; mov.b32 a, %laneid; mov.b32 turn, 0; {starts}
    bar.sync 0; mov.u64 cycle0, %clock64; mov.u64 nanosecond0, %globaltimer;
    LOOP: {products} add.s32 turn, turn, 1; setp.lt.s32 again, turn, {turns}; @again bra LOOP;
    bar.sync 0; mov.u64 cycle1, %clock64; mov.u64 nanosecond1, %globaltimer;
    sub.u64 cycle1, cycle1, cycle0; sub.u64 nanosecond1, nanosecond1, nanosecond0;
    st.global.v2.u64 [times], {{cycle1, nanosecond1}}; {keeps}
}}"""


def _assembled(ptx: str, arch: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, f"--gpu-name=sm_{arch[2:]}", "--fmad=false", source, "-o", cubin]
        subprocess.run(command, check=True, capture_output=True)
        return cubin.read_bytes()


def timer_ptx(sums: str) -> str:
    """A loop of nothing but matrix instructions, which stores the cycles and the nanoseconds that it took."""
    width = 2 if sums == "f16" else 4
    chains = [", ".join(f"sum{chain * width + i}" for i in range(width)) for chain in range(_CHAINS)]
    products = [
        f"mma.sync.aligned.m16n8{_TIMED[sums]} {{{each}}}, {{a, a, a, a}}, {{a, a}}, {{{each}}};" for each in chains
    ]
    return _TIMER.format(
        starts=" ".join(f"mov.b32 sum{i}, {i};" for i in range(_CHAINS * width)),
        products="\n".join(products * (_STEPS // _CHAINS)),
        turns=_TURNS,
        keeps=" ".join(f"st.volatile.global.b32 [times + 16], sum{i};" for i in range(_CHAINS * width)),
    )


def measure_pace(device: torch.device, arch: str, processors: int) -> Pace:
    times, cycles, clocks = torch.zeros(3, dtype=torch.int64, device=device), [], []
    for sums in GEFORCE_CYCLES:
        function = cuda_driver.load_function(times.device.index, _assembled(timer_ptx(sums), arch), "time", 0)
        grid, arguments = launch.Grid(processors, _TIMED_WARPS), {"Times": Pointer(times.dtype)}
        launch.through_driver(function, grid, times.device.index, arguments)(Times=times)
        took, nanoseconds, _ = times.tolist()
        cycles.append(round(took / (_TURNS * _STEPS * _TIMED_WARPS / _SCHEDULERS), 2))
        clocks.append(took / nanoseconds)
    return Pace(tuple(cycles), max(clocks))


def paced(ptx: str, pace: Pace) -> str:
    own_cycles, owed = dict(zip(GEFORCE_CYCLES, pace.cycles, strict=True)), 0.0

    def padded(found: re.Match[str]) -> str:
        nonlocal owed
        instruction, sums, total, left = found.groups()
        owed += max(GEFORCE_CYCLES[sums] / own_cycles[sums] - 1, 0)
        owed -= (count := round(owed))
        added = re.sub(r"\b_\b", "idle_zero", total)  # a result that is thrown away cannot be read
        idle = f" {instruction} {total}, {left}, {{idle_zero, idle_zero}}, {added};"
        return f"{found[0]} {{ .reg .b32 idle_zero; mov.b32 idle_zero, 0;{idle * count} }}"

    return _MMA.sub(padded, ptx)


def reassembled(compiled: Any, card: Card) -> bytes:
    """A cubin of its PTX for the card that is present. Triton's cache keeps it."""
    cache, ptx = get_cache_manager(compiled.hash), compiled.asm["ptx"]
    name = "-".join(map(str, [card.played_by, *(card.pace.cycles if card.pace else ())])) + ".cubin"
    if not cache.has_file(name):
        cache.put(_assembled(paced(ptx, card.pace) if card.pace else ptx, card.played_by), name)
    return Path(cache.get_file(name)).read_bytes()


def shared_to_ask(needed: int, card: Card) -> int:
    """When paced, so much that no more thread blocks share a multiprocessor than on the card that is played."""
    blocks = (card.shared_memory + RESERVED_SHARED) // (needed + RESERVED_SHARED)
    if card.pace is None or blocks >= MOST_BLOCKS:
        return needed
    present = Card(card.played_by).shared_memory + RESERVED_SHARED
    return max(needed, present // (blocks + 1) + 128 - RESERVED_SHARED)
