"""Whole denoising steps: real architectures at their real sizes, with random weights."""

import copy
import dataclasses
import functools
import itertools
from typing import Any

import torch

import aule_kernels as aule
from aule_kernels.bench import timing
from aule_kernels.bench.denoisers import MODELS, Built
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.platform import torch_private


@dataclasses.dataclass(frozen=True)
class StepMeasurement:
    model: str
    mode: str
    seconds: float
    stock_seconds: float
    ratio: float
    calls: dict[str, int]
    difference: float  # relative L2, from stock
    first_peak: float | None  # the first step's peak memory above the weights, over stock's
    unfused_ratio: float | None = None  # with fuse=False, where anything was fused


def _build(name: str, device: torch.device) -> Built:
    try:
        import diffusers
    except ImportError:
        raise UnsupportedError("--models needs diffusers: `pip install diffusers`.") from None
    build, dtype = MODELS[name]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32 if device.type == "cpu" else dtype)
    torch.manual_seed(0)
    try:
        with device:
            model, inputs = build(diffusers)
    finally:
        torch.set_default_dtype(usual)
    return model.eval(), inputs


def _compile_blocks(model: Any) -> None:
    try:
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    except ValueError:  # SD3 does not name its blocks
        for block in model.transformer_blocks:
            block.compile(fullgraph=True, dynamic=False)


def _prediction(result: Any) -> torch.Tensor:
    """Z-Image gives a list of pictures."""
    return (torch.stack(result[0]) if isinstance(result[0], list) else result[0]).float()


def _first_step(run: timing.Runner, device: torch.device) -> tuple[torch.Tensor, int]:
    """Its prediction, and on a GPU the most memory that it added."""
    if device.type != "cuda":
        return _prediction(run()), 0
    torch.cuda.reset_peak_memory_stats(device)
    before, result = torch.cuda.memory_allocated(device), run()
    peak = torch.cuda.max_memory_allocated(device) - before
    return _prediction(result), peak


def measure(name: str, mode: str, device: torch.device) -> StepMeasurement:
    """`mode` "compiled" compiles each repeated block, as diffusers recommends."""
    built, inputs = _build(name, device)
    weights = {id(tensor): tensor for tensor in itertools.chain(built.parameters(), built.buffers())}

    def runner(on_aule: bool, **settings: object) -> timing.Runner:
        """All are copies, because Python runs a copy of a model up to 1% slower than its original."""
        model: Any = copy.deepcopy(built, dict(weights))
        if on_aule:
            aule.enable(model, **settings)
        if mode == "compiled":
            _compile_blocks(model)
        return functools.partial(model, **inputs, return_dict=False)

    torch.compiler.reset()
    runners = {"aule": runner(on_aule=True), "stock": runner(on_aule=False)}
    with torch.no_grad(), torch_private.allow_recompiles(32):
        with aule.record() as report:
            torch.ones(64, 64, device=device) @ torch.ones(
                64, 64, device=device
            )  # cuBLAS keeps a workspace from here on
            (ours, peak), (theirs, stock_peak) = (_first_step(run, device) for run in runners.values())
        difference = float((ours - theirs).norm() / theirs.norm())
        with aule.configure() as settings:  # random weights give approximations no structure to use
            allowed = 1 if settings.approximations else 0.05
        if not difference < allowed:
            raise UnsupportedError(f"Wrong result: the step differs from stock by {difference:.1e}.")
        if report.fused:
            runners["unfused"] = runner(on_aule=True, fuse=False)
        slowest = max(timing.race(runners, device, rounds=1).values())
        times = timing.race(runners, device, rounds=max(3, min(101, round(4 / slowest))))
    ratios = {label: times["stock"] / seconds for label, seconds in times.items()}
    first_peak = peak / stock_peak if stock_peak else None
    return StepMeasurement(
        name,
        mode,
        times["aule"],
        times["stock"],
        ratios["aule"],
        report.calls,
        difference,
        first_peak,
        ratios.get("unfused"),
    )
