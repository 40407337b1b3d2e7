"""Where a denoiser is in its run, so that approximations can leave the first steps exact."""

import inspect
import logging
import weakref
from typing import Any

import torch
from torch import nn

from aule_kernels.core.errors import say_once
from aule_kernels.core.scope import configured, current_scope, set_exact
from aule_kernels.core.settings import Layer, resolve
from aule_kernels.integrations.diffusers import diffusers_private

_STATE = "_aule_steps"
TRAINING_STEPS = 1000
TIMESTEP_ROUNDING = 2**-7  # that of bf16


def _position(scheduler: Any, timestep: Any) -> int:
    """Models are given their timestep in many forms, some reversed, so the scheduler's own count comes first."""
    for name in ("step_index", "begin_index"):  # the first is None until a step is done
        if (index := getattr(scheduler, name, None)) is not None:
            return int(index)
    schedule, value = scheduler.timesteps.float().cpu(), float(torch.as_tensor(timestep).max())
    places = []
    for form in (value, value * TRAINING_STEPS):
        distances = (schedule - form).abs()
        places += [int(distances.argmin())] * bool(distances.min() <= abs(form) * TIMESTEP_ROUNDING)
    return min(places, default=0)  # 1.0 can be the first step or the last, and an early one stays exact


class _StepWatcher:
    """Hooks around a model's forward pass. They read the timestep only while approximations are on."""

    def __init__(self, model: nn.Module, position: int, layer: Layer, pipe: object) -> None:
        self.position, self.layer = position, layer
        self.pipe = None if pipe is None else weakref.ref(pipe)
        settings = resolve(layer)
        self.breaks_graphs = bool(settings.approximations) and settings.approximate_range != (0, 1)
        self.handles = (
            model.register_forward_pre_hook(self.before, with_kwargs=True),
            model.register_forward_hook(self.after, always_call=True),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pipe": None}  # a copy of the model is not part of the pipeline

    def progress(self, timestep: Any) -> float:
        scheduler = getattr(self.pipe and self.pipe(), "scheduler", None)
        if (schedule := getattr(scheduler, "timesteps", None)) is not None:
            return _position(scheduler, timestep) / len(schedule)
        timestep = torch.as_tensor(timestep)
        value = float(timestep.max())
        if timestep.is_floating_point() and value <= 1:  # Flux and others divide it first
            value *= TRAINING_STEPS
        return min(max(1 - value / TRAINING_STEPS, 0), 1)

    def _begin(self, timestep: Any) -> None:
        set_exact(False)
        scope = current_scope()
        if timestep is not None and scope.settings(self.layer).approximations:
            set_exact(scope.is_exact_at(self.progress(timestep), self.layer))

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        timestep = args[self.position] if self.position < len(args) else kwargs.get("timestep")
        if not torch.compiler.is_compiling():
            self._begin(timestep)
        elif self.breaks_graphs or configured.limits_approximations:
            torch.compiler.disable(self._begin)(timestep)

    def after(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            set_exact(False)
        elif self.breaks_graphs or configured.limits_approximations:
            torch.compiler.disable(set_exact)(False)


def watch_steps(model: nn.Module, layer: Layer, pipe: object = None) -> bool:
    """False unless it is a diffusers model that takes a timestep."""
    names = list(inspect.signature(type(model).forward).parameters)[1:] if hasattr(type(model), "config_name") else []
    if "timestep" in names and getattr(vars(model).get(_STATE), "layer", None) != layer:
        forget_steps(model)
        vars(model)[_STATE] = _StepWatcher(model, names.index("timestep"), layer, pipe)
    return "timestep" in names


def watch_calling_model(layer: Layer) -> None:
    """A processor is shown only its own layer, so its model is found among the callers."""
    models = (caller for caller in diffusers_private.callers() if isinstance(caller, nn.Module))
    if not any(watch_steps(model, layer) for model in models) and resolve(layer).approximations:
        remedy = "For approximate_range to hold, call aule_kernels.enable(pipe) instead."
        say_once(
            logging.WARNING, f"AuleProcessor found no model with a timestep, so every step is approximate. {remedy}"
        )


def forget_steps(model: nn.Module) -> None:
    if (watcher := vars(model).pop(_STATE, None)) is not None:
        for handle in watcher.handles:
            handle.remove()
