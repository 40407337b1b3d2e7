"""The node that moves a VAE's attention onto Aule."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import aule_kernels as aule
from comfyui_aule import adapter, runs
from comfyui_aule.nodes.widgets import EXACT, PatchNode, last_widgets, make_coverage, settings_widgets
from comfyui_aule.takeover.coverage import Coverage, rerouted

_ENTRY_POINTS = ("decode", "decode_tiled", "encode", "encode_tiled")
_ATTENTION_ATTRIBUTES = ("optimized_attention", "optimized_vae_attention")
_VAE_FUNCTIONS = ("normal_attention", "pytorch_attention", "xformers_attention")


@contextlib.contextmanager
def rerouting_layers(vae: Any) -> Iterator[None]:
    """A VAE's layers hold attention functions of their own. They are shared, so they are ours only during a call."""
    with contextlib.ExitStack() as undo:
        for layer in vae.first_stage_model.modules() if vae.first_stage_model is not None else ():
            for name in _ATTENTION_ATTRIBUTES:
                stock: Any = vars(layer).get(name)
                if getattr(stock, "__name__", "") in _VAE_FUNCTIONS and not hasattr(stock, "aule_stock"):
                    undo.callback(setattr, layer, name, stock)
                    setattr(layer, name, rerouted(stock, adapter.vae_attention))
        yield


def _on_aule(method: Callable[..., Any], coverage: Coverage) -> Callable[..., Any]:
    def covered(vae: Any, *args: Any, **kwargs: Any) -> Any:
        with runs.ensure_open() as run:
            # Not timed: what it replaces may need the very memory that the patch is there to save.
            with rerouting_layers(vae), coverage.entered(timed=False) as use:
                result = method(vae, *args, **kwargs)
            if not use.backends:
                run.warn(f"{coverage.owner} did nothing: this VAE made no attention calls. You can remove it.")
            return result

    return covered


class AuleVAEPatch(PatchNode):
    TITLE = "Aule VAE Patch"
    DESCRIPTION = "Runs this VAE's attention on Aule, in memory that grows with the picture and not with its square."
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The same VAE, with its attention on Aule.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE", {"tooltip": "The VAE to patch."})},
            "optional": settings_widgets() | last_widgets(),
        }

    def patch(self, vae: Any, **settings: Any) -> tuple[Any]:
        coverage = make_coverage(self.TITLE, settings | EXACT)
        if vae is None:
            raise aule.AuleError(f"{coverage.owner} got no VAE: this checkpoint has none. Connect a Load VAE node.")
        stock = getattr(vae, "aule_stock_class", type(vae))
        methods = {name: _on_aule(getattr(stock, name), coverage) for name in _ENTRY_POINTS}
        clone = copy.copy(vae)
        clone.__class__ = type(stock.__name__, (stock,), {"aule_stock_class": stock, **methods})
        return (clone,)
