"""Which of a diffusers model's calls the fast modes may approximate.

On the CPU the calls stay exact, and the report counts those that would not have. A run's pattern has a letter for
each step: e if it was exact as asked, A if it was not, and ? if its place was unknown.
"""

import contextlib
import copy
import weakref

import diffusers
import pytest
import torch
from support import pipelines
from support.families import FAMILIES, run
from support.switches import both_ways

import aule_kernels as aule
from aule_kernels.core.steps import NO_DENOISER, NO_LOOP, REPLAYED
from aule_kernels.dispatch import hot_path

pytestmark = pytest.mark.filterwarnings("ignore")

INT8 = {"backend": "cpu", "precision": "int8", "approximate_range": (0.2, 0.8)}
TEN_STEPS = "eeAAAAAAAe"


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def letter(reasons):
    letters = {"A" if "not used" in reason else "?" if reason == NO_LOOP.reason else "" for reason in reasons}
    return "".join(sorted(letters)) or "e"


def pattern_of(pipe, inputs, model=None):
    """With guidance off, a step is one call of the denoiser."""
    model, letters = model or getattr(pipe, "transformer", None) or pipe.unet, []
    with aule.record() as report:

        def note(*_):
            letters.append(
                letter(reason for reason, count in report.fallbacks.items() if count > before.get(reason, 0))
            )
            before.update(report.fallbacks)

        before = {}
        with model.register_forward_hook(note):
            pipe(**inputs)
    return "".join(letters)


def by_hand(model, inputs, timesteps, scheduler):
    """A loop of the user's own, which tells the model nothing of the step."""
    letters, sample = "", torch.zeros(1, 3, 8, 8)
    for timestep in timesteps:
        with aule.record() as report:
            run(model, inputs)
        letters += letter(report.fallbacks)
        scheduler.step(sample + 1, timestep, sample)
    return letters


def started(scheduler):
    scheduler.set_timesteps(10)
    return scheduler.timesteps, scheduler


@pytest.mark.parametrize("name", [*pipelines.PIPELINES, "MiniMaxH3"])
def test_every_pipeline_keeps_to_the_range(name):
    pipe, inputs = pipelines.build(name)
    aule.enable(pipe, **INT8)
    want = TEN_STEPS[1:] if "strength" in inputs else TEN_STEPS  # which skips the first step
    assert pattern_of(pipe, inputs) == want


def schedulers():
    """Every one that steps as a pipeline's loop expects."""
    for name in dir(diffusers.schedulers):
        if name.endswith("Scheduler") and not name.startswith("Flax"):
            with contextlib.suppress(Exception):
                (timesteps, scheduler), sample = started(getattr(diffusers, name)()), torch.zeros(1, 3, 8, 8)
                for timestep in timesteps:
                    scheduler.step(sample + 1, timestep, sample)
                yield name


class OneCall(torch.nn.Module):
    def forward(self, return_dict):
        return [torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8))]


def test_every_scheduler_places_its_steps():
    names, misplaced, model = list(schedulers()), {}, aule.enable(OneCall(), **INT8)
    assert len(names) > 25 and {"EDMEulerScheduler", "MiniMaxH3Scheduler", "PNDMScheduler"} <= set(names)
    for name in names:
        scheduler = getattr(diffusers, name)()
        for _ in range(2):  # a second picture starts afresh
            letters, steps = by_hand(model, {}, *started(scheduler)), len(scheduler.timesteps)
            if letters != "".join("eA"[0.2 <= step / steps <= 0.8] for step in range(steps)):
                misplaced[name] = letters
    assert misplaced == {}


@both_ways
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.sampled("False-*", "True-enable")
def test_a_model_alone_follows_the_loop_that_calls_it(switch, compiled):
    model, inputs = FAMILIES["flux"]()
    switch(model, **INT8)
    torch.compiler.reset()
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert by_hand(model, inputs, *started(diffusers.DDIMScheduler())) == TEN_STEPS


@pytest.mark.parametrize("way", ["install", "back end", "configure", "environment"])
def test_every_other_way_in_keeps_to_the_range(way, monkeypatch):
    pipe, inputs = pipelines.build("Wan")
    with contextlib.ExitStack() as stack:
        if way == "install":
            stack.callback(aule.uninstall)
            aule.install(**INT8)
        elif way == "back end":
            aule.register_diffusers(**INT8)
            stack.enter_context(diffusers.attention_backend("aule"))
        else:
            aule.enable(pipe)
        if way == "configure":
            stack.enter_context(aule.configure(**INT8))
        for name, value in INT8.items() if way == "environment" else ():
            monkeypatch.setenv(f"AULE_{name.upper()}", str(value))
        assert pattern_of(pipe, inputs) == TEN_STEPS


def test_a_second_pipeline_and_a_copy_have_their_own_steps():
    first, inputs = pipelines.build("Wan")
    assert pattern_of(aule.enable(first, **INT8), inputs) == TEN_STEPS
    second = diffusers.WanPipeline.from_pipe(first, scheduler=diffusers.UniPCMultistepScheduler())
    assert pattern_of(second, inputs) == pattern_of(copy.deepcopy(first), inputs) == TEN_STEPS


@pytest.mark.parametrize("stopped_at", [0, 5])
def test_an_interrupt_leaves_nothing_behind(stopped_at):
    pipe, inputs = pipelines.build("Wan")
    aule.enable(pipe, **INT8)

    def stop(*_):
        if (pipe.scheduler.step_index or 0) == stopped_at:
            raise KeyboardInterrupt

    with pipe.transformer.proj_out.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
        pipe(**inputs)
    with aule.configure(**INT8), aule.record() as report:
        aule.flash_attention(*torch.ones(3, 1, 1, 4, 8))
    assert (letter(report.fallbacks), pattern_of(pipe, inputs)) == ("A", TEN_STEPS)


def test_an_unknown_step_is_exact_and_says_why(caplog):
    model = aule.enable(OneCall(), **INT8)
    timesteps, counting = started(diffusers.EulerDiscreteScheduler())
    assert by_hand(model, {}, timesteps.tolist(), counting) == "?" + TEN_STEPS[1:]
    timesteps, silent = started(diffusers.DDIMScheduler())
    assert by_hand(model, {}, timesteps.tolist(), silent) == "?" * 10
    assert caplog.messages.count(f"Aule: {NO_LOOP.reason}") == 1
    with aule.configure(approximate_range=(0, 1)):
        assert by_hand(model, {}, timesteps.tolist(), silent) == "A" * 10


def test_a_captured_graph_is_exact_unless_every_step_is_in_range(monkeypatch):
    monkeypatch.setattr(hot_path, "is_capturing", lambda _: True)
    model = aule.enable(OneCall(), **INT8)
    with aule.record() as report:
        assert by_hand(model, {}, *started(diffusers.DDIMScheduler())) == "e" * 10
    assert report.fallbacks == {REPLAYED.reason: 10}
    with aule.configure(approximate_range=(0, 1)):
        assert by_hand(model, {}, *started(diffusers.DDIMScheduler())) == "A" * 10


@pytest.mark.parametrize("way", ["pipeline", "model", "processor", "install", "compiled"])
def test_a_vae_is_exact_even_inside_the_loop(way):
    (vae, inputs), settings = FAMILIES["vae_kl"](), INT8 | {"approximate_range": (0, 1)}
    pipe = diffusers.LDMSuperResolutionPipeline(vae, FAMILIES["unet2d"]()[0], diffusers.DDIMScheduler())
    with contextlib.ExitStack() as stack:
        if way == "install":
            stack.callback(aule.uninstall)
            aule.install(**settings)
        elif way == "processor":
            vae.set_attn_processor(aule.AuleProcessor(**settings))
        else:
            aule.enable(vae if way == "model" else pipe, **settings)
        vae = torch.compile(vae, backend="eager") if way == "compiled" else vae
        with aule.record() as report:
            by_hand(vae, inputs, *started(pipe.scheduler))
    assert report.fallbacks == {NO_DENOISER.reason: 20}


def test_reading_the_loop_keeps_none_of_its_tensors_alive():
    model, scheduler = aule.enable(OneCall(), **INT8), started(diffusers.DDIMScheduler())[1]

    def loop():
        for _timestep in scheduler.timesteps[5:6]:
            latents = torch.ones(9)
            with aule.record() as report:
                model(False)
        watched = weakref.ref(latents)
        del latents
        return letter(report.fallbacks), watched()

    assert loop() == ("A", None)
