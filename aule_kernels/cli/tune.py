"""Search more of Triton's tiles and kernels on this card, and keep the best for later calls. It sends nothing."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import aule_kernels as aule
from aule_kernels.backends.triton.runtime.card import is_paced
from aule_kernels.bench import prediction, variants, workloads
from aule_kernels.bench.calls import Measurement
from aule_kernels.cli.devices import describe_device, pick_device
from aule_kernels.core.errors import InputError, UnsupportedError
from aule_kernels.core.problem import Options, describe
from aule_kernels.core.settings import unquoted
from aule_kernels.dispatch import routing, tuned
from aule_kernels.platform import system

# One for each kind of head: SD 1.5's, SDXL's, SD 3.5's, and that of Flux, Qwen-Image and Wan.
WORKLOADS = ("sd15_self", "sdxl_hi", "sd35", "flux")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="workloads; or batch,heads,queries,keys,head_dim,dtype"
    )
    parser.add_argument("--device", help="a torch device; by default, the best")
    parser.add_argument("--output", metavar="FILE", help="write the card's name and its ratios as JSON, to share")


def _best(rows: list[Measurement]) -> list[Measurement]:
    """The fastest of each kernel, since a setting or a mask can rule out the fastest of all."""
    by_kernel = {row.kernel.split()[0]: row for row in sorted(rows, key=lambda row: row.ratio)}
    return sorted(by_kernel.values(), key=lambda row: -row.ratio)


def _search(workload: workloads.Workload, device: torch.device, progress: Progress) -> list[Measurement]:
    task = progress.add_task(workload.name, total=None)

    def advance(done: int, total: int) -> None:
        progress.update(task, completed=done, total=total + 1)  # the last step is the timing

    with aule.configure(precision="int8", sparsity=0, max_error=0) as settings:
        best = _best(variants.measure(workload, device, wide=True, progress=advance))
    if not best:
        raise UnsupportedError(f"No Triton kernel could run {workload.name}. `aule doctor` may say why.")
    problem = describe(workload.tensors(device), Options(), False)
    tuned.keep(routing.BACKENDS["triton"].identity(settings), problem, (row.kernel for row in best))
    progress.advance(task)
    return best


def _summary(device: torch.device, rows: list[Measurement]) -> dict[str, Any]:
    versions = {
        "torch": torch.__version__,
        "triton": aule.get_backend_info()["triton"]["version"],
        "aule": system.build(),
    }
    results = [
        {"workload": row.workload, "kernel": row.kernel, "ratio": round(row.ratio, 3), "tflops": round(row.tflops, 1)}
        for row in rows
    ]
    return {"card": describe_device(device), "driver": system.driver(device), **versions, "results": results}


def run(options: argparse.Namespace) -> int:
    device, chosen = pick_device(options.device), [workloads.parse(name) for name in options.names or WORKLOADS]
    output = Path(unquoted(options.output)).expanduser() if options.output else None
    if output and (output.is_dir() or not output.parent.is_dir()):  # now, and not after minutes of search
        raise InputError(f"--output is {str(output)!r}, but it must name a file in a folder that exists.")
    errors = Console(stderr=True)
    with Progress(console=errors, disable=not errors.is_terminal) as progress:
        rows = [row for workload in chosen for row in _search(workload, device, progress)]

    figures = ("Predicted TOP/s",) if is_paced() else ("Ratio", "TFLOP/s")
    table = Table("Workload", "Fastest of each kernel", *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        cells = (f"{row.predicted_tops:.0f}",) if row.predicted_tops else (f"{row.ratio:.2f}x", f"{row.tflops:.3g}")
        table.add_row(row.workload, row.kernel, *cells)
    meaning = prediction.CAVEAT if is_paced() else "A ratio above 1 means that Aule is faster than torch."
    print(f"{describe_device(device)}. {meaning}")
    Console(width=max(Console().width, 120)).print(table)
    print("These now join the race for calls with such heads. Restart any program that is using Aule.")
    if output:
        try:
            output.write_text(json.dumps(_summary(device, rows), indent=2))
        except OSError as error:
            raise UnsupportedError(f"{output} cannot be written: {error.strerror}. The findings are cached.") from None
        print(f"Wrote {output}.")
    return 0
