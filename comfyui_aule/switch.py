"""The switch "Use Aule for every workflow". A patch node overrides it for the object that the node returns."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths

import aule_kernels as aule
from comfyui_aule import model, runs
from comfyui_aule.coverage import Coverage
from comfyui_aule.vae import rerouting_layers

SETTING, VARIABLE = "Aule.EveryWorkflow", "AULE_EVERY_WORKFLOW"
OWNER = runs.Owner('The setting "Use Aule for every workflow"')

# Exact, whatever the environment says: it covers models whose steps it cannot see.
_COVERAGE = Coverage(
    aule.Host(cancel=comfy.model_management.throw_exception_if_processing_interrupted, precision="exact", sparsity=0),
    OWNER,
)


def is_on() -> bool:
    if (typed := os.environ.get(VARIABLE, "")).strip("\"' "):
        try:  # as Aule reads any of its toggles
            return aule.Settings(fallback=typed).fallback  # type: ignore[arg-type]
        except aule.AuleError:
            raise aule.AuleError(f"{VARIABLE} is {typed!r}, but it must be on or off.") from None
    with contextlib.suppress(OSError, ValueError):  # ComfyUI's settings panel has written nothing yet
        settings = json.loads(Path(folder_paths.get_user_directory(), "default/comfy.settings.json").read_bytes())
        return settings.get(SETTING) is True
    return False


@contextlib.contextmanager
def covering(inputs: Sequence[Any], denoisers: Sequence[Any]) -> Iterator[None]:
    """Around one node. `denoisers` are the models that it samples with."""
    if not denoisers and any(isinstance(each, comfy.sd.CLIP) for each in inputs):
        yield  # a text encoder's few small calls would never repay a compile
        return
    with contextlib.ExitStack() as stack:
        vaes = [each for each in inputs if isinstance(each, comfy.sd.VAE)]
        for vae in vaes:
            stack.enter_context(rerouting_layers(vae))
        for patcher in denoisers:
            if model.patch_of(patcher) is None:
                stack.callback(model.remove_from, patcher)
                model.ModelPatch(_COVERAGE, {}).add_to(patcher)
        stack.enter_context(_COVERAGE.entered(timed=not vaes))
        yield
