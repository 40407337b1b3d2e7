"""Reading the loops of a compiled kernel."""

import re
from collections import Counter

# Dense rates of an RTX 4090, from NVIDIA's figures, in TFLOP/s or TOP/s: by the sum's type and the operands'.
RTX_4090 = {("f32", "f16"): 165.2, ("f32", "bf16"): 165.2, ("f16", "f16"): 330.3, ("s32", "s8"): 660.6}
_MMA = re.compile(r"mma\.sync\.aligned\.m(\d+)n(\d+)k(\d+)\.row\.col(?:\.satfinite)?\.(\w+)\.(\w+)")


def _blocks(assembly):
    return re.split(r"\n(?=\$L__BB\w+:|\.LBB\w+:|(?://|;) %bb\.)", assembly)


def _heading(block):
    """Where LLVM says which loop a block is in."""
    return "\n".join(block.splitlines()[:4])


def inner_loops(assembly):
    loops = {}
    for block in _blocks(assembly):
        heading = _heading(block)
        if "This Inner Loop Header" in heading:
            header = re.search(r"BB\w+", heading)[0]
            loops[header] = loops.get(header, "") + block
        elif found := re.search(r"in Loop: Header=(BB\w+)", heading):
            loops[found[1]] = loops.get(found[1], "") + block
    return [text for text in loops.values() if "This Inner Loop Header" in text]


def scratch_in_loops(amdgcn):
    """Spills and reloads, in any loop."""
    blocks = (block for block in _blocks(amdgcn) if re.search("in Loop|Loop Header", _heading(block)))
    return sum(len(re.findall(r"\bscratch_(?:load|store)", block)) for block in blocks)


def ceilings(ptx, useful_flops):
    """For each pipelined loop, its speed on an RTX 4090 if only its matrix instructions took time.

    `useful_flops` is one warp's share of a tile's two products, so padding and extra products count against it.
    """
    found = []
    for loop in inner_loops(ptx):
        counts = Counter(_MMA.findall(loop))
        if counts and "cp.async" in loop:
            time = sum(
                2 * int(m) * int(n) * int(k) * count / RTX_4090[sums, operands]
                for (m, n, k, sums, operands), count in counts.items()
            )
            found.append(round(useful_flops / time))
    return found
