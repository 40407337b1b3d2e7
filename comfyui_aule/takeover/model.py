"""The wrappers that cover a denoiser while it samples."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from comfy.patcher_extension import WrappersMP

from comfyui_aule import runs
from comfyui_aule.takeover.census import Census
from comfyui_aule.takeover.coverage import Coverage, rerouting
from comfyui_aule.takeover.memory import reserving_less
from comfyui_aule.takeover.override import KEY, Override
from comfyui_aule.takeover.progress import progress_of

WRAPPER_KEY = "aule"

# For each network, and each kind of step: None after the first such step, and then its census.
_censuses: weakref.WeakKeyDictionary[Any, dict[Hashable, Counter[str] | None]] = weakref.WeakKeyDictionary()


def _is_compiled(model: Any, options: dict[str, Any]) -> bool:
    # Of a denoiser's classes, only torch.compile's wrapper is torch's own.
    wrapped = type(model.diffusion_model).__module__.startswith("torch.")
    return wrapped or any("compile" in str(key) for key in options["wrappers"].get(WrappersMP.APPLY_MODEL, {}))


def _kind_of_step(options: dict[str, Any]) -> Hashable:
    """Other nodes' patches decide which layers run, and some act on the negative prompt alone."""
    replaced = ((name, *blocks) for name, blocks in options.get("patches_replace", {}).items())
    return *options.get("cond_or_uncond", ()), *options.get("patches", ()), *replaced


class ModelPatch:
    def __init__(self, coverage: Coverage, widgets: dict[str, Any], measures: bool = True) -> None:
        """With `measures`, it times its own gain and takes a census, which would skew a benchmark."""
        self.coverage, self.widgets, self.measures = coverage, widgets, measures

    def __deepcopy__(self, memo: object) -> "ModelPatch":
        return self  # the multi-GPU split copies a model's wrappers

    def add_to(self, patcher: Any) -> None:
        remove_from(patcher)
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, WRAPPER_KEY, self.around_model)
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, self.around_sampling)

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        options = guider.model_options["transformer_options"]  # this run's own copy, with every node's changes
        options[KEY] = override = Override(self.coverage, options.get(KEY))
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(runs.ensure_open())
            stack.enter_context(rerouting)  # once, or a compiled model would meet new functions in every step
            if override.other is None:
                stack.enter_context(reserving_less(self.coverage.host, guider.model_patcher))
            result = executor(*args, **kwargs)
            use = run.uses.get(self.coverage.owner)
            if use and not use.backends:
                why = "its calls went round Aule" if run.bypassed else "it made no attention calls"
                kind = type(guider.model_patcher.model).__name__
                run.warn(f"{self.coverage.owner} did nothing for this model ({kind}): {why}.")
            return result

    def around_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        return runs.in_its_context(self._apply, executor, *args, **kwargs)

    def _apply(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        options = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, dict) and "wrappers" in arg)
        # Reading a sigma waits for the GPU.
        progress = progress_of(options, model.model_sampling) if self.coverage.host.settings.approximations else None
        if _is_compiled(model, options):
            with self.coverage.entered(progress):
                return executor(*args, **kwargs)

        # The first step has the races, which a census would skew.
        known, kind = _censuses.setdefault(model.diffusion_model, {}), _kind_of_step(options)
        census = Census() if self.measures and kind in known and known[kind] is None else None
        with self.coverage.entered(progress, timed=self.measures and not census), census or contextlib.nullcontext():
            result = executor(*args, **kwargs)
        if census:
            known[kind] = census.found
            runs.current().bypassed.update(census.found)  # for the first step
        runs.current().bypassed.update(known.setdefault(kind, None))
        return result


def patch_of(patcher: Any) -> ModelPatch | None:
    wrappers = patcher.get_wrappers(WrappersMP.APPLY_MODEL, WRAPPER_KEY)
    return wrappers[0].__self__ if wrappers else None


def remove_from(patcher: Any) -> None:
    for kind in (WrappersMP.APPLY_MODEL, WrappersMP.OUTER_SAMPLE):
        patcher.remove_wrappers_with_key(kind, WRAPPER_KEY)
