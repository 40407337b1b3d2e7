"""The switch "Use Aule for every workflow". A patch node overrides it for the object that the node returns."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management
import comfy.sd

import aule_kernels as aule
from comfyui_aule import runs, toggles
from comfyui_aule.nodes.vae import rerouting_layers
from comfyui_aule.nodes.widgets import EXACT
from comfyui_aule.takeover import model
from comfyui_aule.takeover.coverage import Coverage

OWNER = runs.Owner('The setting "Use Aule for every workflow"')

# It covers models whose steps it cannot see.
_COVERAGE = Coverage(aule.Host(cancel=comfy.model_management.throw_exception_if_processing_interrupted, **EXACT), OWNER)


def is_on() -> bool:
    return toggles.is_on("Aule.EveryWorkflow", "AULE_EVERY_WORKFLOW")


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
