"""Time real models' attention calls, or their whole steps, against torch."""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import aule_kernels as aule
from aule_kernels.backends.triton.runtime.card import is_paced
from aule_kernels.bench import (
    activations,
    calls,
    choice,
    decoding,
    models,
    prediction,
    prologue,
    quality,
    resident,
    training,
    variants,
    workloads,
)
from aule_kernels.bench.denoisers import MODELS
from aule_kernels.cli.devices import describe_device, pick_device
from aule_kernels.core.errors import InputError, UnsupportedError, is_out_of_memory
from aule_kernels.core.settings import unquoted
from aule_kernels.dispatch.trials import compiling

Jobs = dict[str, Callable[[], Any]]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g}"


_CALL_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Workload": lambda row: row.workload,
    "Kernel": lambda row: row.kernel,
    "Aule ms": lambda row: _milliseconds(row.seconds),
    "torch ms": lambda row: _milliseconds(row.torch_seconds),
    "Ratio": lambda row: f"{row.ratio:.2f}x",
    "Eager": lambda row: f"{row.torch_eager_seconds / row.eager_seconds:.2f}x" if row.eager_seconds else "",
    "TFLOP/s": lambda row: f"{row.tflops:.3g}",
    "Error": lambda row: f"{row.error:.0e}",
}
_PACED_COLUMNS: dict[str, Callable[[Any], str]] = {
    **{title: _CALL_COLUMNS[title] for title in ("Workload", "Kernel", "Aule ms")},
    "Predicted TOP/s": lambda row: f"{row.predicted_tops:.0f}" if row.predicted_tops else "",
    "Of the ceiling": lambda row: f"{row.share_of_ceiling:.0%}" if row.share_of_ceiling else "",
    "Error": _CALL_COLUMNS["Error"],
}
_STEP_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Model": lambda row: row.model,
    "Mode": lambda row: row.mode,
    "Aule ms": lambda row: _milliseconds(row.seconds),
    "Stock ms": lambda row: _milliseconds(row.stock_seconds),
    "Ratio": lambda row: f"{row.ratio:.2f}x",
    "Unfused": lambda row: f"{row.unfused_ratio:.2f}x" if row.unfused_ratio else "",
    "First peak": lambda row: f"{row.first_peak:.3f}x" if row.first_peak else "",
    "Calls": lambda row: ", ".join(f"{name} {n} ({n / sum(row.calls.values()):.0%})" for name, n in row.calls.items()),
    "Difference": lambda row: f"{row.difference:.0e}",
}
_TRAINING_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Case": lambda row: row.case,
    "Kernel": lambda row: row.kernel,
    "Peer": lambda row: row.peer,
    "Aule ms": lambda row: _milliseconds(row.seconds),
    "Peer ms": lambda row: _milliseconds(row.peer_seconds),
    "Ratio": lambda row: f"{row.ratio:.2f}x",
}
_AUTO_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Workload": lambda row: row.workload,
    "auto chose": lambda row: row.kernel,
    "auto ms": lambda row: _milliseconds(row.seconds),
    "Best alone": lambda row: row.best,
    "Best ms": lambda row: _milliseconds(row.best_seconds),
    "Speed": lambda row: f"{row.ratio:.2f}x",
    "First call s": lambda row: f"{row.first_seconds:.2f}",
}
_QUALITY_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Precision": lambda row: row.precision,
    "Sparsity": lambda row: f"max_error {row.max_error:g}" if row.max_error else f"{row.sparsity:g}",
    **{title: _CALL_COLUMNS[title] for title in ("Kernel", "Aule ms", "torch ms", "Ratio")},
    "Mean error": lambda row: f"{row.error:.4f}",
    "Worst layer": lambda row: f"{row.worst_error:.4f}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="workloads or models; or batch,heads,queries,keys,head_dim,dtype"
    )
    parser.add_argument("--backend", metavar="B", help="run on this back end alone, with fallback=False")
    parser.add_argument("--device", help="a torch device; by default, the best")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--sharpness", type=float, default=1, metavar="X", help="multiply the queries by X")
    parser.add_argument("--peer", choices=calls.PEERS, default="default", help="which of torch's kernels to race")
    suites = parser.add_mutually_exclusive_group()
    suites.add_argument("--auto", action="store_true", help="time auto's choice against each back end alone")
    suites.add_argument("--variants", action="store_true", help="time each Triton kernel that would race for a call")
    suites.add_argument("--training", action="store_true", help="time gradients, packed sequences and windows")
    suites.add_argument("--decoding", action="store_true", help="time decoding from a paged KV cache")
    suites.add_argument("--prologue", action="store_true", help="time the fused norm and RoPE against a copy")
    suites.add_argument("--quality", action="store_true", help="error against speed for int8 and sparsity")
    suites.add_argument("--shaders", action="store_true", help="time the Vulkan shaders, with data on the device")
    suites.add_argument("--models", action="store_true", help=f"time whole steps of {', '.join(MODELS)}")
    parser.add_argument("--mode", choices=("eager", "compiled"), help="with --models, only this mode")
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--clip", type=_path, metavar="FILE", help="with --quality, judge on this video")
    sources.add_argument("--load", type=_path, metavar="FILE", help="with --quality, judge on saved activations")
    parser.add_argument("--save", type=_path, metavar="FILE", help="with --quality, save the activations")


def _path(text: str) -> Path:
    return Path(unquoted(text)).expanduser()


def _quality_jobs(options: argparse.Namespace, device: torch.device) -> Jobs:
    if options.save and options.save.exists():
        raise InputError(f"{options.save} exists already. Name a new file for --save, or read this one with --load.")
    if options.load:
        layers = activations.load(options.load)
    else:
        layers = activations.of_clip(options.clip, device) if options.clip else activations.of_photograph(device)
    if options.save:
        activations.save(layers, options.save)
    return dict(quality.cases(layers, device, options.backend and aule.Settings(backend=options.backend).backend))


def _call_jobs(options: argparse.Namespace, device: torch.device) -> Jobs:
    standard = workloads.standard()
    chosen = [workloads.parse(name) for name in options.names or standard]
    chosen = [each.for_cpu() if device.type == "cpu" and each.name in standard else each for each in chosen]
    if options.auto:
        return {each.name: functools.partial(choice.measure, each, device) for each in chosen}
    measure = variants.measure if options.variants else calls.measure
    return {each.name: functools.partial(measure, each, device, options.sharpness, options.peer) for each in chosen}


def _step_jobs(options: argparse.Namespace, device: torch.device) -> Jobs:
    # On a CPU the others take minutes a step, and Flux takes 48 GB.
    names = [name.strip().lower() for name in options.names] or (["sd15"] if device.type == "cpu" else MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        raise InputError(f"Unknown model {unknown[0]!r}. The models are {', '.join(MODELS)}.")
    modes = [options.mode] if options.mode else ["eager", "compiled"]
    return {f"{name} {mode}": functools.partial(models.measure, name, mode, device) for name in names for mode in modes}


def _run_jobs(jobs: Jobs) -> tuple[list[Any], dict[str, str]]:
    """One that fails does not cost the results of the others."""
    rows: list[Any] = []
    failures = {}
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=len(jobs))
        for done, (name, job) in enumerate(jobs.items()):
            progress.update(task, description=name, completed=done, refresh=True)
            try:
                result = job()
                rows += result if isinstance(result, list) else [result]
            except Exception as error:
                if not (isinstance(error, UnsupportedError) or is_out_of_memory(error)):
                    raise
                failures[name] = " ".join(str(error).split())
    return rows, failures


def _comparisons(options: argparse.Namespace) -> ModuleType | None:
    """The suite that was asked for, if it is a list of cases that each have a peer of their own."""
    suites = {"training": training, "decoding": decoding, "prologue": prologue}
    return next((suite for flag, suite in suites.items() if getattr(options, flag)), None)


def _suite(options: argparse.Namespace, device: torch.device) -> tuple[Jobs, dict[str, Callable[[Any], str]]]:
    if options.mode and not options.models:
        raise InputError("--mode goes with --models.")
    if (options.clip or options.load or options.save) and not options.quality:
        raise InputError("--clip, --load and --save go with --quality.")
    is_fixed_list = _comparisons(options) or options.quality
    if (is_fixed_list or options.models or options.shaders or options.auto) and (
        options.sharpness != 1 or options.peer != "default"
    ):
        raise InputError("--sharpness and --peer apply only to the benchmark of single calls.")
    if is_fixed_list and options.names:
        raise InputError(
            "--training, --decoding, --prologue and --quality run a fixed list of cases, and take no names."
        )
    if options.variants and options.backend not in (None, "triton"):
        raise InputError("--variants times the triton back end, and takes no other.")
    if options.auto:
        if options.backend:
            raise InputError("--auto runs every back end, and takes no --backend.")
        return _call_jobs(options, device), _AUTO_COLUMNS
    if options.quality:
        return _quality_jobs(options, device), _QUALITY_COLUMNS
    if options.shaders:
        if options.backend or options.device:
            raise InputError("--shaders takes no --backend or --device. AULE_VULKAN_DEVICE chooses the GPU.")
        chosen = map(workloads.parse, options.names or ["sd15_self", "sdxl_hi", "sdxl_cross", "flux"])
        shaders = itertools.product(chosen, [True, False])
        jobs: Jobs = {
            f"{each.name}, matrix={on}": functools.partial(resident.measure, each, on) for each, on in shaders
        }
        return jobs, {title: _CALL_COLUMNS[title] for title in ("Workload", "Kernel", "Aule ms", "TFLOP/s", "Error")}
    if suite := _comparisons(options):
        return dict(suite.cases(device)), _TRAINING_COLUMNS
    if options.models:
        return _step_jobs(options, device), _STEP_COLUMNS
    return _call_jobs(options, device), _PACED_COLUMNS if is_paced() else _CALL_COLUMNS


def run(options: argparse.Namespace) -> int:
    device = pick_device(options.device)
    jobs, columns = _suite(options, device)
    with (
        aule.configure(**({"backend": options.backend, "fallback": False} if options.backend else {})),
        compiling.patiently(),
    ):
        rows, failures = _run_jobs(jobs)
    # A mean makes sense only over like rows.
    has_mean = rows and not (
        is_paced() or options.shaders or _comparisons(options) or options.quality or options.variants
    )
    mean = statistics.geometric_mean(row.ratio for row in rows) if has_mean else None
    where = "; ".join(aule.get_backend_info()["vulkan"]["devices"]) if options.shaders else describe_device(device)
    if options.json:
        setup = {"device": where, "torch": torch.__version__, "geometric_mean": mean}
        print(json.dumps({**setup, "results": list(map(dataclasses.asdict, rows)), "failures": failures}, indent=2))
        return 1 if failures else 0

    columns = {title: cell for title, cell in columns.items() if any(map(cell, rows))}
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(cell(row) for cell in columns.values()))
    print(f"{where}, torch {torch.__version__}." + " A ratio above 1 means that Aule is faster." * ("Ratio" in columns))
    if "Predicted TOP/s" in columns:
        print(prediction.CAVEAT)
    elif device.type == "cpu" and options.quality:
        print("On the CPU, the times are for one head in fp32.")
    elif device.type == "cpu" and not options.models and any("," not in name for name in jobs):
        print("On the CPU, the named workloads are cut to fp32, 2 heads and 4,096 tokens.")
    if rows:
        Console(width=max(Console().width, 160 if options.variants else 110)).print(table)
    if mean:
        print(f"Geometric mean: {mean:.2f}x")
    for name, failure in failures.items():
        print(f"{name}: {failure}")
    return 1 if failures else 0
