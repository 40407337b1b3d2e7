"""Which of a diffusers model's steps the fast modes may approximate."""

import contextlib

import diffusers
import pytest
import torch
from support.families import FAMILIES, run
from support.switches import both_ways

import aule_kernels as aule
from aule_kernels.core import scope


@both_ways
@pytest.mark.parametrize(("family", "early", "late"), [("unet", 900, 500), ("flux", 0.9, 0.5)])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.sampled("False-*", "True-flux-*")
def test_approximations_leave_early_steps_exact(switch, family, early, late, compiled):
    """On the CPU the calls stay exact, and the report counts those that would not have."""
    model, inputs = FAMILIES[family]()
    switch(model, precision="int8", backend="cpu")
    torch.compiler.reset()
    model = torch.compile(model, backend="eager") if compiled else model
    for timestep in (early, late, early):
        with torch.no_grad(), aule.record() as report:
            run(model, inputs | {"timestep": torch.tensor([timestep] * 2)})
        assert sum(report.fallbacks.values()) == report.calls["cpu"] * (timestep == late)
    assert not scope.current_scope().exact


def test_a_pipeline_counts_its_own_steps():
    scheduler = diffusers.DDIMScheduler()
    pipe = diffusers.DDIMPipeline(FAMILIES["unet2d"]()[0], scheduler)
    aule.enable(pipe, backend="cpu", sparsity=0.5, approximate_range=(0.3, 0.6))
    with aule.record() as report:
        pipe(num_inference_steps=10)
    assert sum(report.fallbacks.values()) * 10 == report.calls["cpu"] * 4


def schedulers():
    """Every one that steps as a pipeline's loop expects."""
    for name in dir(diffusers.schedulers):
        if name.endswith("Scheduler") and not name.startswith("Flax"):
            with contextlib.suppress(Exception):
                scheduler, sample = getattr(diffusers, name)(), torch.zeros(1, 3, 8, 8)
                scheduler.set_timesteps(10)
                for timestep in scheduler.timesteps:
                    scheduler.step(sample + 1, timestep, sample)
                yield name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "form", [lambda t: t, lambda t: t / 1000, lambda t: 1 - t / 1000], ids=["as is", "unit", "reversed"]
)
def test_every_scheduler_places_its_steps(form):
    names, misplaced = list(schedulers()), {}
    assert len(names) > 25 and {"EDMEulerScheduler", "FlowMatchEulerDiscreteScheduler", "PNDMScheduler"} <= set(names)
    model, sample = FAMILIES["unet2d"]()[0], torch.zeros(1, 3, 8, 8)
    for name in names:
        pipe = aule.enable(diffusers.DDPMPipeline(model, getattr(diffusers, name)()), precision="int8")
        watcher = vars(model)["_aule_steps"]
        if form(1000) == 0 and not hasattr(pipe.scheduler, "step_index"):
            continue  # only flow models reverse their time, and their schedulers count steps
        for _ in range(2):  # a second picture starts afresh
            pipe.scheduler.set_timesteps(10)
            timesteps, places = pipe.scheduler.timesteps, []
            for timestep in timesteps:
                places.append(round(watcher.progress(form(timestep)) * len(timesteps)))
                pipe.scheduler.step(sample + 1, timestep, sample)
            # With no count to ask, two calls at one timestep share the place of the first.
            counted = getattr(pipe.scheduler, "step_index", None) is not None
            want = [
                index if counted else timesteps.tolist().index(each) for index, each in enumerate(timesteps.tolist())
            ]
            if places != want:
                misplaced[name] = places
    assert misplaced == {}


def test_a_compiled_model_keeps_to_the_range_under_configure():
    model, inputs = FAMILIES["unet"]()
    torch.compiler.reset()
    compiled = torch.compile(aule.enable(model, backend="cpu"), backend="eager")
    with torch.no_grad():
        run(compiled, inputs)
        for timestep in (990, 500):
            with aule.configure(precision="int8"), aule.record() as report:
                run(compiled, inputs | {"timestep": torch.tensor([timestep] * 2)})
            assert ("int8" in str(report)) == (timestep == 500)
